"""A host's substrates, each loaded when it is first needed."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import Iterator
from pathlib import Path

from posttrain.sandbox.home import images_path
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.substrates.base import Instance, Substrate

_CLASSES = {
    "function": "FunctionSubstrate",
    "container": "ContainerSubstrate",
    "microvm": "MicroVmSubstrate",
    "vm": "VmSubstrate",
}
_UNMOUNT_SECONDS = 1.0


class Substrates:
    def __init__(self, home: Path) -> None:
        self._folder, self._images = home / "run", ImageStore(images_path(home))
        self._loaded: dict[str, Substrate] = {}
        self._containers_starting, self._containers_used = 0, time.monotonic()
        self._unmounting: asyncio.Task[None] | None = None

    def __getitem__(self, kind: str) -> Substrate:
        if kind not in self._loaded:
            module = importlib.import_module(f"posttrain.sandbox.substrates.{kind}")
            (self._folder / kind).mkdir(parents=True, exist_ok=True)
            self._loaded[kind] = getattr(module, _CLASSES[kind])(self._folder / kind, self._images)
        return self._loaded[kind]

    @contextlib.contextmanager
    def hold(self, kind: str) -> Iterator[None]:
        """Around `start`, until the new sandbox counts as live."""
        self._containers_starting += kind == "container"
        try:
            yield
        finally:
            if kind == "container":
                self._containers_starting -= 1
                self._containers_used = time.monotonic()

    async def start(self, spec: Spec, snapshot: Path | None) -> Instance:
        await self._unmounted()
        return await self[spec.substrate].start(spec, snapshot)

    def rest(self, live_kinds: set[str]) -> None:
        """Soon after the last container has gone, unmount the layers that they shared. Function pools stay warm."""
        if self._containers_starting or "container" in live_kinds:
            self._containers_used = time.monotonic()
        elif "container" in self._loaded and time.monotonic() - self._containers_used > _UNMOUNT_SECONDS:
            self._unmounting = asyncio.create_task(self._loaded.pop("container").close())

    async def reap(self) -> None:
        for kind in _CLASSES:
            if (self._folder / kind).exists():
                await self[kind].reap()

    async def close(self) -> None:
        await self._unmounted()
        for substrate in self._loaded.values():
            await substrate.close()

    async def _unmounted(self) -> None:
        if self._unmounting is not None and not self._unmounting.done():
            await asyncio.wait([self._unmounting])
