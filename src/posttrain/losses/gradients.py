"""Gradients of a head's inputs: summed chunk by chunk in the forward pass, and only scaled in the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posttrain import products


class HeadGradients:
    """Sums for `hidden` [N, H], `weight` [V, H] and `bias` [V], in fp32 or wider; empty where not needed.

    The true gradients are these times `factor`, which lets 16-bit products work on values of a safe size.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, vocab_size: int, needed: Sequence[bool], factor: Tensor) -> None:
        self.factor = factor
        self._needs_hidden, self._needs_weight, self._needs_bias = needed
        self._head = weight[:vocab_size]
        self._untouched = True
        self.hidden = factor.new_zeros(hidden.shape if self._needs_hidden else (0,))
        self.weight = products.allocate(weight.shape if self._needs_weight else (0,), factor.dtype, factor.device)
        self.bias = factor.new_zeros(len(weight) if self._needs_bias else 0)

    def add(self, tokens: Tensor, hidden: Tensor, grad: Tensor, grad_scale: Tensor) -> None:
        """Take in a chunk: its token numbers [n], hidden states [n, H] and logit gradient `grad * grad_scale`."""
        vocab_size = len(self._head)
        grad_scale = grad_scale.unsqueeze(1)
        if self._needs_hidden:
            rows = products.input_gradient(grad, self._head, self.hidden.dtype)
            self.hidden.index_copy_(0, tokens, rows.mul_(grad_scale))
        if self._needs_weight:
            scaled = (hidden * grad_scale).to(grad.dtype)
            products.add_weight_gradient(self.weight[:vocab_size], grad, scaled, overwrite=self._untouched)
        if self._needs_bias:
            total = self.bias[:vocab_size].unsqueeze(1)
            products.add_weight_gradient(total, grad, grad_scale.to(grad.dtype), overwrite=False)
        self._untouched = False

    def finish(self) -> None:
        """Clear the rows that no chunk wrote."""
        self.weight[0 if self._untouched else len(self._head) :].zero_()


class KnownGradients(torch.autograd.Function):
    """Makes `loss` differentiable, given the gradients of hidden, weight and bias, and then their factor."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Tensor, known: list[Tensor]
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
    result = products.allocate(gradient.shape, dtype, gradient.device)
    # On CPU a narrowing multiply goes through a wide temporary, which pieces keep small.
    rows = products.TILE_ROWS if gradient.is_cpu else max(len(gradient), 1)
    for piece, out in zip(gradient.split(rows), result.split(rows), strict=True):
        torch.mul(piece, scale, out=out)
    return result
