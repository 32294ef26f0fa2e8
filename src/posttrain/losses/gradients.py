"""Gradients of a head's inputs: summed chunk by chunk in the forward pass, and only scaled in the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posttrain import products
from posttrain.losses.head import HeadRows, first_rows
from posttrain.memory import allocate

# With the heaviest token at this weight, the kernels' row scales keep fp16 hidden states mid-range.
_FP16_TOP_WEIGHT = 512.0


class HeadGradients:
    """Sums for `hidden` [N, H], `weight` [V, H] and `bias` [V], in fp32 or wider; empty where not needed.

    The true gradients are these times `factor`, which lets 16-bit products work on values of a safe size.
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
        """`row_weight / factor`. For fp16 products `factor` first grows to suit, which takes a pass over the sums."""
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
            return products.input_gradient(grad, self._head, self.hidden.dtype)
        total = self.hidden.new_zeros((len(grad), self._head.shape[1]))
        for columns, _, tile in head_rows.tiles(self._head):
            total += products.input_gradient(grad[:, columns], tile, total.dtype)
        return total

    def _accumulate(self, total: Tensor, grad: Tensor, inputs: Tensor, head_rows: HeadRows | None) -> None:
        total = first_rows(total, self._head.shape[0])
        if head_rows is None:
            products.add_weight_gradient(total, grad, inputs, overwrite=self._untouched)
            return
        if self._untouched:
            total.zero_()
        for columns, ids, tile in head_rows.tiles(total):
            products.add_weight_gradient(tile, grad[:, columns], inputs, overwrite=False)
            total.index_copy_(0, ids, tile)


class KnownGradients(torch.autograd.Function):
    """Makes `loss` differentiable, given the gradients of hidden, weight and bias, and then their factor."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Tensor, known: Sequence[Tensor]
    ) -> Tensor:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ctx.dtypes = [tensor.dtype if needed and tensor is not None else None for tensor, needed in inputs]
        ctx.save_for_backward(*known)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, factor = ctx.saved_tensors
        return *scale_saved_gradients(gradients, ctx.dtypes, grad_loss * factor), None, None


def scale_saved_gradients(
    gradients: Sequence[Tensor], dtypes: Sequence[torch.dtype | None], scale: Tensor
) -> list[Tensor | None]:
    """Each gradient times `scale`, rounded once to its dtype; None where the dtype is None."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fused losses have no second derivative; call backward without create_graph=True")
    return [
        None if dtype is None else _scale(each, dtype, scale) for each, dtype in zip(gradients, dtypes, strict=True)
    ]


def _scale(gradient: Tensor, dtype: torch.dtype, scale: Tensor) -> Tensor:
    if type(gradient) is not Tensor:  # torch.compile is tracing, and plans the memory itself
        return (gradient * scale).to(dtype)
    if dtype == gradient.dtype and not torch._C._autograd._get_current_graph_task_keep_graph():
        # No backward pass can follow, so the head's gradient need not exist twice.
        return gradient if scale.is_cpu and scale == 1 else gradient.mul_(scale)
    result = allocate(gradient.shape, dtype, gradient.device)
    # On CPU a narrowing multiply goes through a wide temporary, which pieces keep small.
    rows = products.TILE_ROWS if gradient.is_cpu else max(len(gradient), 1)
    for piece, out in zip(gradient.split(rows), result.split(rows), strict=True):
        torch.mul(piece, scale, out=out)
    return result
