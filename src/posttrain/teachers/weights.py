"""Brings parts of teachers from storage to the device, ahead of their use."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.models.skeleton import Part
from posttrain.prefetch import Load, Prefetcher
from posttrain.teachers.counters import Counters


class TeacherError(OSError):
    """A teacher's weights could not be read."""


def loading_bytes(part: Part) -> int:
    """The most that a part takes while it loads: its stored bytes, and what is built from them."""
    return part.checkpoint.span(part.sources) + part.nbytes


class PartStream:
    """Loads `(teacher, part)` pairs in order.

    With a process group, each rank reads one share of a part and `take` gathers them, so all ranks must take the same
    parts. With `staged`, parts wait on the host until they are taken.
    """

    def __init__(
        self,
        parts: Sequence[tuple[str, Part]],
        device: torch.device,
        budget: float,
        counters: Counters,
        *,
        depth: int,
        group: dist.ProcessGroup | None = None,
        staged: bool = False,
    ) -> None:
        self._device, self._counters, self._group, self._staged = device, counters, group, staged
        self._rank, self._ranks = (0, 1) if group is None else (group.rank(), group.size())
        self._upcoming = iter(parts)
        loads = [Load(loading_bytes(part), partial(self._load, name, part)) for name, part in parts]
        self._prefetcher = Prefetcher(loads, device, budget, depth)

    def take(self) -> list[Tensor]:
        """The next part's tensors. They count against the budget until `release`."""
        _, part = next(self._upcoming)
        waited = self._prefetcher.waited_seconds
        tensors, bytes_read = self._prefetcher.take()
        self._counters.waited_seconds += self._prefetcher.waited_seconds - waited
        self._counters.bytes_read += bytes_read
        if isinstance(tensors, Tensor):
            tensors = part.build(self._gather(tensors.to(self._device, non_blocking=True)))
        self._prefetcher.release(loading_bytes(part) - part.nbytes)
        return tensors

    def release(self, part: Part) -> None:
        self._prefetcher.release(part.nbytes)

    def close(self) -> None:
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, teacher: str, part: Part) -> tuple[Tensor | list[Tensor], int]:
        try:
            data, bytes_read = part.checkpoint.read(part.sources, self._rank, self._ranks, self._device.type == "cuda")
            if not self._staged:
                data = data.to(self._device, non_blocking=True)
            # Collectives stay on the caller's thread, where their order is the same on every rank.
            return data if self._staged or self._ranks > 1 else part.build(data), bytes_read
        except Exception as error:
            raise TeacherError(f"cannot read teacher {teacher!r}: {error}") from error

    def _gather(self, share: Tensor) -> Tensor:
        if self._ranks == 1 or not len(share):
            return share
        whole = share.new_empty(self._ranks * len(share))
        dist.all_gather(list(whole.chunk(self._ranks)), share, group=self._group)
        return whole
