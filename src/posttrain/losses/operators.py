"""What the fused losses share as torch operators, which autograd and torch.compile each see as one node.

Such an operator takes hidden, weight and bias first and `needs_grad` last. It returns the loss first, and last the
gradients of those three and the factor that they all lack.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from posttrain.losses.chunks import result_dtype
from posttrain.losses.gradients import scale_saved_gradients
from posttrain.losses.head import Head


def needed_gradients(hidden: Tensor, head: Head) -> list[bool]:
    inputs = hidden, head.weight, head.bias
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]


def active_autocast(device: torch.device) -> torch.dtype | None:
    """Operators do its rounding themselves, so that fp32 masters get gradients that never passed through 16 bits."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def fake_outputs(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Those of an operator that returns two values per token between the loss and the gradients."""
    tokens = hidden.shape[:1]
    wanted = zip((hidden.shape, weight.shape, weight.shape[:1]), rest[-1], strict=True)
    shapes = [(), tokens, tokens, *(shape if needed else (0,) for shape, needed in wanted), ()]
    return tuple(hidden.new_empty(shape, dtype=result_dtype(hidden, weight)) for shape in shapes)


def gradient_dtypes(inputs: tuple[Any, ...]) -> list[torch.dtype | None]:
    return [tensor.dtype if needed else None for tensor, needed in zip(inputs, inputs[-1], strict=False)]


def register_known_gradients(operator: CustomOpDef) -> None:
    operator.register_autograd(_backward, setup_context=_save)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtypes = gradient_dtypes(inputs)
    ctx.constants = [
        [None] * len(each) if isinstance(each, list) and isinstance(each[0], Tensor) else None for each in inputs[3:]
    ]
    ctx.save_for_backward(*output[-4:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor | None, *_: Tensor | None) -> tuple[Any, ...]:
    if grad_loss is None:
        return None, None, None, *ctx.constants
    *gradients, factor = ctx.saved_tensors
    return *scale_saved_gradients(gradients, ctx.dtypes, grad_loss * factor), *ctx.constants
