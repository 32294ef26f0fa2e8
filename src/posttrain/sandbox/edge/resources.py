"""What the edge manages on its host: the substrates, memory for new sandboxes, and orphaned processes."""

import asyncio
import contextlib
import ctypes
import importlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from posttrain.host import available_memory, total_memory
from posttrain.sandbox.errors import NoRoom
from posttrain.sandbox.home import images_path
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import MIB, Spec
from posttrain.sandbox.substrates.base import Instance, Substrate
from posttrain.sandbox.substrates.rootless import is_rootless

_CLASSES = {
    "function": "FunctionSubstrate",
    "container": "ContainerSubstrate",
    "microvm": "MicroVmSubstrate",
    "vm": "VmSubstrate",
}
_UNMOUNT_SECONDS = 1.0
_POLL_SECONDS = 0.05
_LEAST_FREE_DISK = 0.1
_PR_SET_CHILD_SUBREAPER = 36


class Substrates:
    """Each is loaded when it is first needed."""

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
        if self._containers_starting or "container" in live_kinds or self._keeps_unpacked_layers():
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

    def _keeps_unpacked_layers(self) -> bool:
        """Without root, each step of a run would otherwise unpack its images again."""
        with contextlib.suppress(FileNotFoundError):  # the home may have been deleted
            if "container" in self._loaded and is_rootless():
                disk = shutil.disk_usage(self._folder)
                return disk.free > _LEAST_FREE_DISK * disk.total
        return False

    async def _unmounted(self) -> None:
        if self._unmounting is not None and not self._unmounting.done():
            await asyncio.wait([self._unmounting])


@dataclass
class Admission:
    """A sandbox starts if it could grow to its limit now and leave the reserve free, on the host and in the edge's
    cgroup. Most stay far below their limit, so those that run count with what they use, and only those that are
    starting with what they may use."""

    reserve_bytes: int
    patience_seconds: float

    def __post_init__(self) -> None:
        self._starting_bytes = 0
        self._slots = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))  # more at once would only slow each down

    def room(self) -> int:
        return available_memory() - self.reserve_bytes - self._starting_bytes

    @contextlib.asynccontextmanager
    async def admit(self, memory_bytes: int) -> AsyncIterator[None]:
        possible = memory_bytes + self.reserve_bytes <= total_memory()
        deadline = time.monotonic() + self.patience_seconds * possible
        while True:
            async with self._slots:
                if (room := self.room()) >= memory_bytes:
                    self._starting_bytes += memory_bytes
                    try:
                        yield
                    finally:
                        self._starting_bytes -= memory_bytes
                    return
            if room + self._starting_bytes < memory_bytes and time.monotonic() >= deadline:
                raise NoRoom(
                    f"the sandbox may use {memory_bytes // MIB:,} MiB, and this host has {max(room, 0) // MIB:,} MiB "
                    f"free beyond its reserve of {self.reserve_bytes // MIB:,} MiB; "
                    "close some sandboxes, or lower Limits.memory_bytes"
                )
            await asyncio.sleep(_POLL_SECONDS)


def adopt_orphans() -> None:
    """runc leaves a container's first process to the host's init, which in a pod or CI job may never wait for it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def bury_orphans() -> None:
    """Wait for the dead children that lived in a container. Any other has an owner, who is about to collect it."""
    with contextlib.suppress(ChildProcessError, FileNotFoundError, ProcessLookupError):
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if _namespace_depth(dead.si_pid) <= _namespace_depth(os.getpid()):
                return
            os.waitpid(dead.si_pid, os.WNOHANG)


def _namespace_depth(pid: int) -> int:
    return Path(f"/proc/{pid}/status").read_bytes().partition(b"\nNSpid:")[2].partition(b"\n")[0].count(b"\t")
