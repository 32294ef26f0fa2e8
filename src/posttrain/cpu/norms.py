"""RMS norms in fp32 on CPU. Written out in torch operators, one allocates its input's size ten times in a step."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from posttrain.cpu.matmul import is_cpu_fp32
from posttrain.patching import (
    Forward,
    Kind,
    computes_as_its_class,
    patch,
)

# Below this, calls count for more than passes over memory.
_LEAST_VALUES = 1 << 16


def speed_up_norms(model: nn.Module) -> None:
    """Those that prove to compute the usual formula."""
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm") and computes_as_its_class(layer) and (form := _probe(layer)):
            patch(layer, Kind.FASTER, partial(_forward, *form))


def _probe(layer: Any) -> tuple[float, float] | None:
    """The epsilon, and what is added to the weight. The layer's own weight may not be there yet."""
    epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not isinstance(epsilon, float) or list(layer.state_dict()) != ["weight"] or layer.weight.ndim != 1:
        return None
    if not is_cpu_fp32(layer.weight) or len(inspect.signature(layer.forward).parameters) != 1:
        return None
    weight, *rows = torch.randn(4, len(layer.weight), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    values = torch.stack([rows[0] * epsilon**0.5, rows[1] + 1, rows[2] * 1e4])[None]
    own = torch.func.functional_call(layer, {"weight": weight}, values)
    for offset in (0.0, 1.0):
        if own.dtype == values.dtype and torch.allclose(own, _Norm.apply(values, weight + offset, epsilon), 1e-5, 1e-6):
            return epsilon, offset
    return None


def _forward(epsilon: float, offset: float, layer: Any, forward: Forward, values: Tensor) -> Tensor:
    weight = layer.weight
    if not (is_cpu_fp32(values) and is_cpu_fp32(weight)):
        return forward(values)
    weight = weight + offset if offset else weight
    if values.numel() < _LEAST_VALUES:
        return torch.rms_norm(values, weight.shape, weight, epsilon)
    return _Norm.apply(values.contiguous(), weight, epsilon)  # along a strided axis, vector_norm loses a digit


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(values, weight, scale)
        return (values * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        values, weight, scale = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        # A layer norm's one-pass kernel, told that the mean is 0. It subtracts the gradient's mean, which we restore.
        values_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, values, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        with torch.autocast("cpu", enabled=False):
            return values_grad.add_((grad @ weight).unsqueeze(-1).mul_(scale).div_(len(weight))), weight_grad, None
