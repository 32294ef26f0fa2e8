"""Logits over the sampler's support alone.

A chunk multiplies its hidden states by just the head's rows that any of its tokens allows. That is still a dense
matmul, which is fast and gives the same bits every time, and the row steps then see a few columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain import matmul
from posttrain.losses.chunks import ChunkSpace, Projection
from posttrain.losses.head import HeadRows
from posttrain.losses.workspace import padded
from posttrain_kernels.logits import BANNED, Logits

# Shorter chunks share fewer rows of the head, but keep the matmuls less busy.
_CPU_ROWS, _CUDA_ROWS = 128, 1024
# Past this share of the vocabulary, gathering the rows costs more than it saves.
_MOST_GATHERED = 0.5
_CHECKED_AT_ONCE = 1024


class Support(NamedTuple):
    ids: Tensor  # [N, K]
    limited: np.ndarray  # [N] booleans; a row of -1 alone stands for the whole vocabulary
    mean_size: float  # over the tokens that count

    def height(self, most: int, vocab_size: int) -> int:
        """Of a chunk. Tall where even a short one would need most of the head."""
        rows = _CPU_ROWS if self.ids.is_cpu else _CUDA_ROWS
        return min(rows, most) if rows * self.mean_size <= vocab_size else most


def read_support(support: Tensor, token_ids: Tensor, counted: np.ndarray, vocab_size: int) -> Support | None:
    """Checks the rows of the `counted` [N] tokens. None if they limit nothing."""
    pieces = zip(support.split(_CHECKED_AT_ONCE), token_ids.split(_CHECKED_AT_ONCE), strict=True)
    columns = [
        torch.stack([((rows < -1) | (rows >= vocab_size)).any(1), (rows == ids[:, None]).any(1), (rows >= 0).sum(1)])
        for rows, ids in pieces
    ]
    outside, holds_token, sizes = torch.cat(columns, dim=1).cpu().numpy()
    limited = counted & (sizes > 0)
    if (bad := np.flatnonzero(counted & (outside > 0))).size:
        raise ValueError(f"support must hold ids from 0 to {vocab_size - 1}, or -1 as padding; row {bad[0]} does not")
    if (bad := np.flatnonzero(limited & (holds_token == 0))).size:
        raise ValueError(
            f"support lacks the id {int(token_ids[bad[0]])} of token {bad[0]}, so the sampler cannot have drawn it; "
            "are the two shifted alike?"
        )
    return Support(support, limited, np.where(limited, sizes, vocab_size)[counted].mean()) if limited.any() else None


class SupportedChunk:
    """`logits` [n, k] over each token's distinct ids, and `chosen`, its own place among them. Waits for the device."""

    def __init__(self, student: Projection, space: ChunkSpace, support: Tensor, token_ids: Tensor, tile: int) -> None:
        ids = _distinct(support)
        self._padding = ids < 0
        self.chosen = (ids == token_ids.unsqueeze(1)).byte().argmax(1)
        ids = torch.where(self._padding, token_ids.unsqueeze(1), ids)

        present = ids.new_zeros(student.vocab_size, dtype=torch.bool).index_fill_(0, ids.flatten(), True)
        used, buffer = present.nonzero().squeeze(1), space.logits[0]
        self.head_rows: HeadRows | None = None
        if len(used) > _MOST_GATHERED * student.vocab_size:
            self._columns, self._width = ids, student.vocab_size
            student.project(space.hidden, buffer)
        else:
            self._columns, self._width = present.cumsum(0).sub_(1)[ids], len(used)
            self.head_rows = HeadRows(used, tile)
            for columns, _, weight in self.head_rows.tiles(student.head.weight):
                matmul.project(space.hidden, weight, buffer[:, columns])

        # Finished here, because the row steps' softcap would lift the ban on the padding.
        values, bias, cap = buffer.gather(1, self._columns), student.finite_bias(buffer.dtype), student.head.softcap
        values = student.head.finish(values if bias is None else values.add_(bias[ids]))
        self._slope = None if cap is None else 1 - (values / cap).square()
        self.logits = Logits(values.masked_fill_(self._padding, BANNED), temperature=student.temperature)

    def spread(self, write: Callable[[Tensor], Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
        """Have `write` put the gradient in place of `logits`, and move it to the columns of `grad` that were used."""
        values = self.logits.products
        grad_scale = write(values)
        values = (values if self._slope is None else values.mul_(self._slope)).masked_fill_(self._padding, 0)
        return grad[:, : self._width].zero_().scatter_add_(1, self._columns, values.to(grad.dtype)), grad_scale


def _distinct(support: Tensor) -> Tensor:
    """int64 with -1 for repeats, in aligned rows no longer than the longest needs."""
    width = int((support.amax(0) >= 0).nonzero().max()) + 1
    ids = support[:, :width].sort(dim=1).values.long()
    ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], -1)
    return torch.nn.functional.pad(ids, (0, padded(width) - width), value=-1)
