"""Where samples lie in a packed row, in which a prefix that they have in common appears only once."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain.data.packing import Integers, runs_within
from posttrain.prefetch import to_device

# Each sample attends to a copy of its keys and values. The copies that exist at one time may be this many rows long.
_MOST_COPIED = 2


class Run:
    """Samples that attend in one go. Each one's queries are the last of its keys' positions."""

    def __init__(self, queries: list[int], paths: Sequence[Integers], copies: bool, device: torch.device) -> None:
        self.queries, self.keys = queries, [len(path) for path in paths]
        self.places = to_device(torch.from_numpy(np.concatenate(paths)), device) if copies else None
        bounds = torch.tensor([[0, *accumulate(sizes)] for sizes in (self.queries, self.keys)], dtype=torch.int32)
        self.bounds = to_device(bounds, device)


class Segments:
    """The samples of a row. Not a dataclass or a tuple, which FSDP and its like would take apart and rebuild.

    Sample i takes its first `shared[i]` positions from sample i - 1, and only the rest of it is in the row.
    `paths[i]` has the place in the row of each of its positions.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, shared: Sequence[int] | None = None) -> None:
        shared = shared or [0] * len(lengths)
        own = [np.arange(start, end) for start, end in zip(shared, lengths, strict=True)]
        self.positions = to_device(torch.from_numpy(np.concatenate(own)), device)
        self.paths: list[Integers] = []
        path, self.tokens = np.zeros(0, np.int64), 0
        for start, positions in zip(shared, own, strict=True):
            path = np.concatenate([path[:start], positions + (self.tokens - start)])
            self.paths.append(path)
            self.tokens += len(positions)
        queries = [len(positions) for positions in own if len(positions)]
        paths = [path for path, positions in zip(self.paths, own, strict=True) if len(positions)]
        copies = sum(map(len, paths)) > self.tokens
        self.runs = [
            Run([queries[index] for index in run], [paths[index] for index in run], copies, device)
            for run in runs_within([len(path) for path in paths], _MOST_COPIED * self.tokens)
        ]
        self.was_seen = False  # set once the model has been given these boundaries in place of a mask


def take_rows(tensor: Tensor, places: Tensor) -> Tensor:
    """`tensor[places]`. The gradients of a row that is taken many times add up in at least fp32."""
    if tensor.dtype.itemsize < 4 and tensor.requires_grad:
        return _TakeRows.apply(tensor, places)
    return tensor.index_select(0, places)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Tensor) -> Tensor:
        ctx.shape, ctx.places = tensor.shape, places
        return tensor.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.places, grad.float()).to(grad.dtype), None
