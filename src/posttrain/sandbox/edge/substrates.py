"""A host's substrates, each loaded when it is first needed."""

import importlib
from pathlib import Path

from posttrain.sandbox.home import images_path
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.substrates.base import Substrate

_CLASSES = {
    "function": "FunctionSubstrate",
    "container": "ContainerSubstrate",
    "microvm": "MicroVmSubstrate",
    "vm": "VmSubstrate",
}


class Substrates:
    def __init__(self, home: Path) -> None:
        self._folder, self._images = home / "run", ImageStore(images_path(home))
        self._loaded: dict[str, Substrate] = {}

    def __getitem__(self, kind: str) -> Substrate:
        if kind not in self._loaded:
            module = importlib.import_module(f"posttrain.sandbox.substrates.{kind}")
            (self._folder / kind).mkdir(parents=True, exist_ok=True)
            self._loaded[kind] = getattr(module, _CLASSES[kind])(self._folder / kind, self._images)
        return self._loaded[kind]

    async def reap(self) -> None:
        for kind in _CLASSES:
            if (self._folder / kind).exists():
                await self[kind].reap()

    async def close(self) -> None:
        for substrate in self._loaded.values():
            await substrate.close()
