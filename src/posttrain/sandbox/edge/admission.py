"""Letting sandboxes start only while the host, and the cgroup that the edge runs in, have memory for them."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from posttrain.host import available_memory, total_memory
from posttrain.sandbox.errors import NoRoom
from posttrain.sandbox.spec import MIB

_POLL_SECONDS = 0.05


@dataclass
class Admission:
    """A sandbox starts if it could grow to its limit now and leave the reserve free. Most stay far below their limit,
    so those that run count with what they use, and only those that are starting with what they may use."""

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
