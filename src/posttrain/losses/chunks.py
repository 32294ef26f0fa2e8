"""The chunk loop of every fused loss, the same on every device. Nothing in it waits for the device."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain import matmul
from posttrain.backend import use_triton
from posttrain.losses.head import Head, HeadRows, first_rows
from posttrain.losses.workspace import TILED_ROWS, Spans, carve, chunk_height, default_budget, logit_buffers, plan_spans
from posttrain.memory import allocate
from posttrain_kernels.logits import BANNED, Logits

# With the heaviest token at this weight, the kernels' row scales keep fp16 hidden states mid-range.
_FP16_TOP_WEIGHT = 512.0


def result_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (hidden.dtype, weight.dtype) else torch.float32


def autocast_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


def split_evenly(tokens: np.ndarray, max_rows: int) -> list[np.ndarray]:
    """But chunks that fill a GPU's tiles stay full, and the last one takes what is left."""
    if max_rows % TILED_ROWS == 0 and len(tokens) > max_rows:
        return np.split(tokens, range(max_rows, len(tokens), max_rows))
    count = -(-len(tokens) // max_rows)
    return np.array_split(tokens, count) if count > 1 else [tokens] * count


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class Projection:
    """One model's way from its hidden states [N, H] to its logits."""

    hidden: Tensor
    head: Head  # already rounded to `autocast`
    vocab_size: int  # of this rank's shard, if the head is sharded
    temperature: float
    autocast: torch.dtype | None = None

    @property
    def uses_triton(self) -> bool:
        return use_triton(self.hidden.device) and result_dtype(self.hidden, self.head.weight) == torch.float32

    @property
    def gain(self) -> float:
        """The row steps give gradients for the matmul's result times this."""
        return self.head.scale / self.temperature

    @property
    def operand_dtype(self) -> torch.dtype:
        """That of the matmuls. A narrower head is widened tile by tile."""
        return torch.promote_types(autocast_dtype(self.hidden, self.autocast), self.head.weight.dtype)

    def operand(self, tokens: Tensor) -> Tensor:
        rows = self.hidden.index_select(0, tokens)
        return (rows if self.autocast is None else rows.to(autocast_dtype(rows, self.autocast))).to(self.operand_dtype)

    def finite_bias(self, dtype: torch.dtype) -> Tensor | None:
        bias = self.head.bias
        return None if bias is None else bias[: self.vocab_size].to(dtype).clamp(min=BANNED).contiguous()

    def project(self, operand: Tensor, out: Tensor) -> Logits:
        matmul.project(operand, first_rows(self.head.weight, self.vocab_size), out)
        return Logits(out, self.finite_bias(out.dtype), self.head.scale, self.head.softcap, self.temperature)


class ChunkSpace(NamedTuple):
    tokens: Tensor  # [n], indices into the batch
    hidden: Tensor  # [n, H], in the dtype of the matmuls
    logits: list[Tensor]  # each [n, V], not yet filled
    grad: Tensor | None  # [n, V] for the logits' gradient; in torch's row steps it takes the place of logits[0]

    def part(self, rows: slice) -> "ChunkSpace":
        grad = None if self.grad is None else self.grad[rows]
        return ChunkSpace(self.tokens[rows], self.hidden[rows], [buffer[rows] for buffer in self.logits], grad)


class ChunkLoop:
    """Lends each chunk of the student's tokens the workspace, and owns the gradients that the chunks add to.

    A row needs `buffers` rows of logits, and room for hidden states of `width`. A caller that says how many `tokens` it
    has must give each chunk's gradient to `add`. The kernels' bf16 gradients are then kept for several chunks, since
    each matmul for the head's gradient reads and writes all of it.
    """

    def __init__(
        self,
        student: Projection,
        needs_grad: Sequence[bool],
        workspace_bytes: int | None,
        buffers: int,
        width: int,
        tokens: int = 0,
    ) -> None:
        hidden, weight = student.hidden, student.head.weight
        self.student, self.device, self.dtype = student, hidden.device, result_dtype(hidden, weight)
        self.triton = student.uses_triton
        self.trains = any(needs_grad)
        # The kernels write the gradient to a buffer of its own, in the dtype that the next matmuls take.
        own_grad = [student.operand_dtype] if self.triton and self.trains else []
        self._buffers, self._dtypes = buffers, [self.dtype] * buffers + own_grad
        self.height = chunk_height(workspace_bytes, student.vocab_size, width, self._dtypes, self.device)
        self.gradients = HeadGradients(
            hidden, weight, student.vocab_size, needs_grad, self.dtype, fp16=torch.float16 in own_grad
        )
        self._spans: Spans | None = None
        self._kept: list[tuple[Tensor, Tensor]] = []
        if own_grad == [torch.bfloat16] and tokens > self.height:
            budget = workspace_bytes or default_budget(self.device)
            self._spans = plan_spans(budget, tokens, student.vocab_size, width, buffers, self.gradients.weight.nbytes)
            self.height = self._spans.height

    def visit(self, chunks: Sequence[Tensor]) -> Iterator[ChunkSpace]:
        """Each of `chunks` holds at most `height` token numbers. Its space is reused for the next."""
        if not chunks:
            return
        if self._spans is not None:
            yield from self._visit_spans(chunks, *self._spans)
            return
        tallest = max(tokens.shape[0] for tokens in chunks)
        with logit_buffers(tallest, self.student.vocab_size, self._dtypes, self.device) as whole:
            for tokens in chunks:
                parts = [first_rows(buffer, tokens.shape[0]) for buffer in whole]
                grad = parts[-1 if self.triton else 0] if self.trains else None
                yield ChunkSpace(tokens, self.student.operand(tokens), parts[: self._buffers], grad)

    def add(self, space: ChunkSpace, grad_scale: Tensor) -> None:
        """`gradients` have all chunks once `visit` has ended."""
        assert space.grad is not None
        if self._spans is None:
            self.gradients.add(space.tokens, space.hidden, space.grad, grad_scale)
        else:
            self._kept.append((space.tokens, grad_scale))

    def _visit_spans(self, chunks: Sequence[Tensor], height: int, span: int, borrows: bool) -> Iterator[ChunkSpace]:
        vocab_size, dtypes = self.student.vocab_size, self._dtypes[: self._buffers]
        lent = nullcontext(carve(self.gradients.weight, height, vocab_size, dtypes)) if borrows else None
        with (
            lent or logit_buffers(height, vocab_size, dtypes, self.device) as whole,
            logit_buffers(span, vocab_size, [torch.bfloat16], self.device) as (grad,),
        ):
            used = 0
            for tokens in chunks:
                if used + len(tokens) > span:
                    self._add_kept(grad[:used])
                    used = 0
                parts = [first_rows(buffer, len(tokens)) for buffer in whole]
                yield ChunkSpace(tokens, self.student.operand(tokens), parts, grad[used : used + len(tokens)])
                used += len(tokens)
            self._add_kept(grad[:used])

    def _add_kept(self, grad: Tensor) -> None:
        tokens, grad_scale = map(torch.cat, zip(*self._kept, strict=True))
        self._kept.clear()
        self.gradients.add(tokens, self.student.operand(tokens), grad, grad_scale)


class HeadGradients:
    """Sums for `hidden` [N, H], `weight` [V, H] and `bias` [V], in fp32 or wider; empty where not needed.

    The true gradients are these times `factor`, which lets 16-bit matmuls work on values of a safe size.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, vocab_size: int, needed: Sequence[bool], dtype: torch.dtype, *, fp16: bool
    ) -> None:
        self._needs_hidden, self._needs_weight, self._needs_bias = needed
        self._head, self._fp16 = first_rows(weight, vocab_size), fp16
        self._untouched = True
        self.factor = hidden.new_ones((), dtype=dtype)
        self.hidden = self.factor.new_zeros(hidden.shape if self._needs_hidden else (0,))
        self.weight = allocate(weight.shape if self._needs_weight else (0,), dtype, hidden.device)
        self.bias = self.factor.new_zeros(weight.shape[0] if self._needs_bias else 0)

    def fit(self, row_weight: Tensor) -> Tensor:
        """`row_weight / factor`. For fp16 matmuls `factor` first grows to suit, which takes a pass over the sums."""
        if not self._fp16 or not len(row_weight):
            return row_weight
        factor = row_weight.abs().nan_to_num_(0.0, 0.0).max().clamp(min=1e-20) / _FP16_TOP_WEIGHT
        if not self._untouched:
            factor = torch.maximum(factor, self.factor)
            for total in (self.hidden, self.weight, self.bias):
                total.mul_(self.factor / factor)
        self.factor = factor
        return row_weight / factor

    def add(
        self, tokens: Tensor, hidden: Tensor, grad: Tensor, grad_scale: Tensor, head_rows: HeadRows | None = None
    ) -> None:
        """Take in a chunk: its token numbers [n], hidden states [n, H] and logit gradient `grad * grad_scale`.

        The columns of `grad` are the whole vocabulary, or else `head_rows`.
        """
        grad_scale = grad_scale.unsqueeze(1)
        if self._needs_hidden:
            self.hidden.index_copy_(0, tokens, self._input_gradient(grad, head_rows).mul_(grad_scale))
        if self._needs_weight:
            self._accumulate(self.weight, grad, (hidden * grad_scale).to(grad.dtype), head_rows)
        if self._needs_bias:
            self._accumulate(self.bias.unsqueeze(1), grad, grad_scale.to(grad.dtype), head_rows)
        self._untouched = False

    def clear(self) -> None:
        self.hidden.zero_()
        self._untouched = True

    def finish(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The three sums, with the rows that no chunk wrote cleared, and their factor."""
        written = 0 if self._untouched else self._head.shape[0]
        for total in (self.weight, self.bias):
            if written < total.shape[0]:
                total[written:].zero_()
        return self.hidden, self.weight, self.bias, self.factor

    def _input_gradient(self, grad: Tensor, head_rows: HeadRows | None) -> Tensor:
        if head_rows is None:
            return matmul.input_gradient(grad, self._head, self.hidden.dtype)
        total = self.hidden.new_zeros((len(grad), self._head.shape[1]))
        for columns, _, tile in head_rows.tiles(self._head):
            total += matmul.input_gradient(grad[:, columns], tile, total.dtype)
        return total

    def _accumulate(self, total: Tensor, grad: Tensor, inputs: Tensor, head_rows: HeadRows | None) -> None:
        total = first_rows(total, self._head.shape[0])
        if head_rows is None:
            matmul.add_weight_gradient(total, grad, inputs, overwrite=self._untouched)
            return
        if self._untouched:
            total.zero_()
        for columns, ids, tile in head_rows.tiles(total):
            matmul.add_weight_gradient(tile, grad[:, columns], inputs, overwrite=False)
            total.index_copy_(0, ids, tile)
