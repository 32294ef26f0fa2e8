"""The chunk loop of every fused loss, the same on every device. Nothing in it waits for the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain import products
from posttrain.backend import use_triton
from posttrain.losses.gradients import HeadGradients
from posttrain.losses.head import Head, first_rows
from posttrain.losses.workspace import chunk_height, logit_buffers
from posttrain_kernels.logits import BANNED, Logits


def result_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (hidden.dtype, weight.dtype) else torch.float32


def autocast_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


def split_evenly(tokens: np.ndarray, max_rows: int) -> list[np.ndarray]:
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
    def operand_dtype(self) -> torch.dtype:
        """That of the products. A narrower head is widened tile by tile."""
        return torch.promote_types(autocast_dtype(self.hidden, self.autocast), self.head.weight.dtype)

    def operand(self, tokens: Tensor) -> Tensor:
        rows = self.hidden.index_select(0, tokens)
        return (rows if self.autocast is None else rows.to(autocast_dtype(rows, self.autocast))).to(self.operand_dtype)

    def finite_bias(self, dtype: torch.dtype) -> Tensor | None:
        bias = self.head.bias
        return None if bias is None else bias[: self.vocab_size].to(dtype).clamp(min=BANNED).contiguous()

    def project(self, operand: Tensor, out: Tensor) -> Logits:
        products.project(operand, first_rows(self.head.weight, self.vocab_size), out)
        return Logits(out, self.finite_bias(out.dtype), self.head.scale, self.head.softcap, self.temperature)


class ChunkSpace(NamedTuple):
    tokens: Tensor  # [n], indices into the batch
    hidden: Tensor  # [n, H], in the dtype of the products
    logits: list[Tensor]  # each [n, V], not yet filled
    grad: Tensor | None  # [n, V] for the logits' gradient; in torch's row steps it takes the place of logits[0]

    def part(self, rows: slice) -> "ChunkSpace":
        grad = None if self.grad is None else self.grad[rows]
        return ChunkSpace(self.tokens[rows], self.hidden[rows], [each[rows] for each in self.logits], grad)


class ChunkLoop:
    """Lends each chunk of the student's tokens the workspace, and owns the gradients that the chunks add to.

    A row needs `buffers` rows of logits, and room for hidden states of `width`.
    """

    def __init__(
        self, student: Projection, needs_grad: Sequence[bool], workspace_bytes: int | None, buffers: int, width: int
    ) -> None:
        hidden, weight = student.hidden, student.head.weight
        self.student, self.device, self.dtype = student, hidden.device, result_dtype(hidden, weight)
        self.triton = use_triton(self.device) and self.dtype == torch.float32
        self.trains = any(needs_grad)
        # The kernels write the gradient to a buffer of its own, in the dtype that the next products take.
        own_grad = [student.operand_dtype] if self.triton and self.trains else []
        self._buffers, self._dtypes = buffers, [self.dtype] * buffers + own_grad
        self.height = chunk_height(workspace_bytes, student.vocab_size, width, self._dtypes, self.device)
        self.gradients = HeadGradients(
            hidden, weight, student.vocab_size, needs_grad, self.dtype, fp16=torch.float16 in own_grad
        )

    def visit(self, chunks: Sequence[Tensor]) -> Iterator[ChunkSpace]:
        """Each of `chunks` holds at most `height` token numbers. Its space is reused for the next."""
        if not chunks:
            return
        tallest = max(tokens.shape[0] for tokens in chunks)
        with logit_buffers(tallest, self.student.vocab_size, self._dtypes, self.device) as whole:
            for tokens in chunks:
                parts = [first_rows(buffer, tokens.shape[0]) for buffer in whole]
                grad = parts[-1 if self.triton else 0] if self.trains else None
                yield ChunkSpace(tokens, self.student.operand(tokens), parts[: self._buffers], grad)
