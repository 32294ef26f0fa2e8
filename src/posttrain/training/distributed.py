"""This process's place among those that torchrun started, or alone, and how the ranks keep together."""

import json
import os
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.training.config import Stopped

# Ranks wait for one another through whole rollouts.
_TIMEOUT = timedelta(hours=4)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    distributed: bool = False  # there is a process group, if only of one rank, and the student is sharded over it

    @property
    def is_main(self) -> bool:
        """Whether this rank writes what the ranks have in common."""
        return self.rank == 0

    @property
    def group(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.size > 1 else None

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, value: int) -> int:
        return int(self._reduce([value], dist.ReduceOp.MAX)[0])

    def min(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MIN)

    def gather(self, items: Sequence[Any]) -> list[Any]:
        """All ranks' items, rank after rank, as JSON gives them back."""
        own = bytearray(json.dumps(items).encode())
        if not self.distributed:
            return json.loads(own)
        padded = torch.frombuffer(own.ljust(self.max(len(own))), dtype=torch.uint8).to(self.device)
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded)
        return [item for part in parts for item in json.loads(part.cpu().numpy().tobytes())]

    def barrier(self) -> None:
        self.max(0)

    @contextmanager
    def barrier_after(self) -> Iterator[None]:
        """Around work that uses no collective. All ranks wait at its end, and if it fails on one, all raise."""
        try:
            yield
        except (OSError, ValueError):
            self.max(self.rank + 1)
            raise
        if failed := self.max(0):
            raise OSError(f"rank {self.rank} stops because rank {failed - 1} failed")

    def on_main(self, function: Callable[..., object], *arguments: Any) -> None:
        """The main rank makes the call, and the others wait for it."""
        with self.barrier_after():
            if self.is_main:
                function(*arguments)

    def agrees(self, text: str) -> bool:
        """Whether all ranks pass the same."""
        checksum = zlib.crc32(text.encode())
        return self.max(checksum) == -self.max(-checksum)

    def _reduce(self, values: Sequence[float], operation: dist.ReduceOp.RedOpType) -> list[float]:
        if not self.distributed:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"device must be such as cpu, cuda or cuda:1, got {name!r}") from error
    if device.type == "cuda":
        if device.index is not None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            raise ValueError(f"ranks cannot share {device}; with device cuda, each takes its own")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def planned_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else max(1, int(os.environ.get("WORLD_SIZE", 1)))


def launched_as_rank() -> bool:
    return dist.is_initialized() or planned_ranks() > 1 or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def join_world(device_name: str | None) -> Iterator[World]:
    """Uses the caller's process group if there is one, and otherwise starts one under torchrun."""
    device = choose_device(device_name)
    if device.type == "cuda":
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # or the gaps that training leaves could split the KV cache's room
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.cuda.set_device(device)
    starts = launched_as_rank() and not dist.is_initialized()
    if starts:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield World(dist.get_rank() if dist.is_initialized() else 0, planned_ranks(), device, dist.is_initialized())
    if starts:  # not after an error, when the other ranks may never arrive
        dist.destroy_process_group()


def first_value(key: str, own: str) -> str:
    """The value of the first rank to get here, since midnight or a time zone may lie between two. No rank waits."""
    if dist.is_initialized() and dist.group.WORLD is not None:
        store = dist.group.WORLD.get_group_store()
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's, before the ranks have joined
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    else:
        return own
    return store.compare_set(key, "", own).decode()


def full_tensor(tensor: Tensor) -> Tensor:
    """If the tensor is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class StopSignal:
    """Turns SIGTERM into a stop at the next point where the ranks can agree on one."""

    def __init__(self, world: World) -> None:
        self._world, self._requested = world, False
        self._interrupt: Callable[[], None] | None = None
        self._listens = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._listens:
            self._previous = signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listens:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def check(self) -> None:
        """Raise Stopped on every rank if any has had the signal. All ranks call it together."""
        if self._world.max(self._requested):
            raise Stopped

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Call `interrupt` as soon as the signal has come, for work that is too long to wait for."""
        self._interrupt = interrupt
        try:
            if self._requested:
                interrupt()
            yield
        finally:
            self._interrupt = None

    def _on_signal(self, *_: object) -> None:
        self._requested = True
        if self._interrupt is not None:
            self._interrupt()
