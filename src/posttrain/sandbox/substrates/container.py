"""Sandboxes that are runc containers: read-only EROFS layers under overlayfs, with a disk of their own for changes."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from posttrain.disk import sync_path
from posttrain.sandbox.errors import IsolationUnavailable, SandboxLost
from posttrain.sandbox.guest.agent import linux
from posttrain.sandbox.guest.instance import GuestInstance
from posttrain.sandbox.images import Image, ImageStore
from posttrain.sandbox.images.upper import Entry, upper_entries
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.substrates.base import Substrate
from posttrain.sandbox.substrates.mounts import copy_sparse
from posttrain.sandbox.substrates.runc import Box, Runc

SNAPSHOT_FORMAT = 1
T = TypeVar("T")


class Container(GuestInstance):
    def __init__(self, spec: Spec, image: Image, substrate: "ContainerSubstrate", box: Box) -> None:
        super().__init__(spec)
        self.image, self._images, self._runc, self._box = image, substrate.images, substrate.runc, box
        self._host_work = asyncio.Lock()  # so that it is not removed while its disk is read

    async def snapshot(self, folder: Path) -> None:
        """Of its files. Processes, the persistent shell among them, are not saved."""

        def save() -> None:
            linux.call("syncfs", self._box.disk)
            copy_sparse(self._box.disk_file, folder / "disk.img")

        await self._while_paused(save)
        layers = [layer.digest for layer in self.image.layers]
        image = {"name": self.image.name, "layers": layers, "env": dict(self.image.env), "workdir": self.image.workdir}
        (folder / "container.json").write_text(json.dumps({"format": SNAPSHOT_FORMAT, "image": image}))
        for path in (folder / "disk.img", folder / "container.json", folder):
            await asyncio.to_thread(sync_path, path)

    async def commit(self, name: str) -> Image:
        return await self._while_paused(lambda: self._images.commit(self._changes(), self.image, name))

    async def memory_bytes(self) -> int:
        self.client.check()
        return int(self._runc.memory_file(self._box).read_text())

    async def destroy(self) -> None:
        self.disconnect()
        async with self._host_work:
            await _finishing(lambda: self._runc.remove(self._box))

    def _changes(self) -> Iterator[Entry]:
        room = self.spec.limits.disk_bytes
        for info, content in upper_entries(f"/proc/self/fd/{self._box.disk}/upper"):
            if (room := room - info.size) < 0:  # a layer stores a sparse file at its full size
                raise ValueError(f"with /{info.name}, the changed files are larger than the sandbox's disk")
            yield info, content

    async def _while_paused(self, work: Callable[[], T]) -> T:
        def paused() -> T:
            with self._runc.paused(self._box):
                return work()

        async with self._host_work, self.quiet():
            return await _finishing(paused)


class ContainerSubstrate(Substrate):
    def __init__(self, folder: Path, images: ImageStore) -> None:
        super().__init__(folder, images)
        self.runc = Runc(folder, images)

    async def start(self, spec: Spec, snapshot: Path | None = None) -> Container:
        if snapshot is None:
            return await self.launch(spec, await self.image(spec))
        return await self.launch(spec, self._image_of(snapshot), disk=snapshot / "disk.img")

    async def reap(self) -> None:
        await _finishing(self.runc.reap)

    async def image(self, spec: Spec) -> Image:
        return await asyncio.to_thread(self.images.get, spec.image)

    async def launch(self, spec: Spec, image: Image, calls: str | None = None, disk: Path | None = None) -> Container:
        made: list[Container] = []

        def launch() -> Box:
            box = self.runc.launch(image, spec.limits, calls, disk)
            made.append(Container(spec, image, self, box))
            return box

        try:
            box = await _finishing(launch)
            try:
                await made[0].connect(*await asyncio.open_unix_connection(sock=box.channel), image.env, image.workdir)
            except SandboxLost as error:
                raise IsolationUnavailable(f"a container's agent did not start: {box.last_words() or error}") from None
        except BaseException:
            for container in made:
                await container.destroy()
            raise
        return made[0]

    def _image_of(self, snapshot: Path) -> Image:
        try:
            record = json.loads((snapshot / "container.json").read_bytes())
        except FileNotFoundError:
            raise ValueError(f"{snapshot} holds no snapshot of a container") from None
        if record["format"] != SNAPSHOT_FORMAT:
            raise ValueError(f"{snapshot} has format {record['format']}, and this version reads {SNAPSHOT_FORMAT}")
        return Image(**{**record["image"], "layers": tuple(map(self.images.layer, record["image"]["layers"]))})


async def _finishing(work: Callable[[], T]) -> T:
    """In a thread. A thread cannot be stopped, so a cancellation waits for it and cleans up after it."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await future
        raise
