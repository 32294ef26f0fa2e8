"""A model's output layer, some of its rows, and a teacher's view of a batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Head:
    """`logits = softcap(scale * (hidden @ weight.T + bias))`, where `softcap(x) = c * tanh(x / c)`.

    `weight` is [V, H] and `bias` is [V]. A bias of -inf bans its token.
    """

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """All [..., V] logits in plain torch, in the dtype of `hidden`. For a few tokens at a time."""
        bias = None if self.bias is None else self.bias.to(hidden.dtype)
        return self.finish(torch.nn.functional.linear(hidden, self.weight.to(hidden.dtype), bias))

    def finish(self, linear: Tensor) -> Tensor:
        """Apply the scale and the softcap to `hidden @ weight.T + bias`."""
        logits = linear * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """A view costs as much as a small operation, and most calls need none."""
    return tensor if tensor.shape[0] == count else tensor[:count]


@dataclass(frozen=True, eq=False)
class HeadRows:
    """Distinct rows of a head that stand for all of it in a chunk's matmuls."""

    ids: Tensor
    at_once: int

    def tiles(self, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Columns of the chunk's logits, with their ids and a copy of their rows of `weight`."""
        for start in range(0, len(self.ids), self.at_once):
            ids = self.ids[start : start + self.at_once]
            yield slice(start, start + len(ids)), ids, weight.index_select(0, ids)


@dataclass(frozen=True, eq=False)
class Target:
    """One teacher: its last hidden states [N, H_t], its head, and its weight (a number, or [N] per token)."""

    hidden: Tensor
    head: Head
    weight: float | Tensor = 1.0
