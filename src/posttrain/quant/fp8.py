"""A linear layer that multiplies in FP8: master weight -> MXFP4 -> the same values in E4M3."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posttrain import products
from posttrain.backend import use_triton
from posttrain.quant.fp8_tensor import FP8Tensor, Headroom, HeadroomReport, fp8_headroom, scale_rows
from posttrain.quant.matmul import checked_inputs
from posttrain.quant.mxfp4 import ScaleRule, check_quantizable, quantize
from posttrain_kernels.mxfp4_format import E4M3_CARRY, FP8_BLOCK

__all__ = ["FP8Tensor", "Headroom", "HeadroomReport", "fp8_headroom", "fp8_linear"]

# the product; then the inputs and the weight as E4M3 bytes, each followed by its scales
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def fp8_linear(inputs: Tensor, master_weight: Tensor, scale_rule: ScaleRule = "rceil") -> Tensor:
    """`inputs[..., in] @ master_weight[out, in].T` with both operands in E4M3, in the dtype of `inputs`.

    The weight has exactly the values of `fake_quantize(master_weight)`, or a ValueError names the block that FP8
    cannot hold. Inputs are rounded with one power-of-two scale per token and 128 channels. Backward multiplies by the
    same FP8 operands, which are all that is saved, and passes the gradients straight through both roundings.
    """
    check_quantizable("master_weight", master_weight, -1, scale_rule)
    if master_weight.ndim != 2:
        raise ValueError(f"master_weight must have shape [out, in], got {list(master_weight.shape)}")
    inputs = checked_inputs(inputs, master_weight.shape[1], master_weight.device)
    flat = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1])
    return _fp8_linear_op(flat, master_weight, scale_rule)[0].view(*inputs.shape[:-1], master_weight.shape[0])


def _round_inputs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 [M, K] and the smallest scales [M, ceil(K / 128)] that clip nothing; NaN for a group that is not finite."""
    width = inputs.shape[1]
    groups = F.pad(inputs.float(), (0, -width % FP8_BLOCK)).unflatten(1, (-(-width // FP8_BLOCK), FP8_BLOCK))
    peak = groups.abs().amax(-1)
    exponent = ((peak.view(torch.int32) + (E4M3_CARRY - (8 << 23))) >> 23).clamp_min(1)
    scales = (exponent << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    return (groups / scales[..., None]).flatten(1)[:, :width].contiguous().to(torch.float8_e4m3fn), scales


@torch.library.custom_op("posttrain::fp8_linear", mutates_args=())
def _fp8_linear_op(inputs: Tensor, master_weight: Tensor, rule: str) -> _Outputs:
    weight = quantize(master_weight, -1, rule).to_fp8()  # type: ignore[arg-type]
    weight_bytes = weight.data.view(torch.uint8)
    data, scales = _round_inputs(inputs)
    with torch.autocast(inputs.device.type, enabled=False):
        out = products.linear(scale_rows(data, scales, torch.float32), weight.dequantize()).to(inputs.dtype)
    return out, data.view(torch.uint8), scales, weight_bytes, weight.scales


@_fp8_linear_op.register_fake
def _shapes(inputs: Tensor, master_weight: Tensor, rule: str) -> _Outputs:
    tokens, (rows, width) = inputs.shape[0], master_weight.shape
    down, across = ((size + FP8_BLOCK - 1) // FP8_BLOCK for size in (rows, width))
    return (
        inputs.new_empty((tokens, rows)),
        inputs.new_empty((tokens, width), dtype=torch.uint8),
        inputs.new_empty((tokens, across), dtype=torch.float32),
        inputs.new_empty((rows, width), dtype=torch.uint8),
        inputs.new_empty((down, across), dtype=torch.float32),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    ctx.master_dtype = inputs[1].dtype
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    data, scales, weight_data, weight_scales = ctx.saved_tensors
    # bf16 holds both operands exactly. fp16 lacks the range.
    dtype = torch.bfloat16 if grad.is_cuda and grad.dtype == torch.bfloat16 else torch.float32
    wide, grad_inputs, grad_weight = grad.to(dtype), None, None
    with torch.autocast(grad.device.type, enabled=False):
        if ctx.needs_input_grad[0]:
            weight = FP8Tensor(weight_data.view(torch.float8_e4m3fn), weight_scales)
            grad_inputs = (wide @ weight.dequantize(dtype)).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            inputs = scale_rows(data.view(torch.float8_e4m3fn), scales, dtype)
            total = wide.T @ inputs if dtype == torch.float32 else torch.mm(wide.T, inputs, out_dtype=torch.float32)
            grad_weight = total.to(ctx.master_dtype)
    return grad_inputs, grad_weight, None


_fp8_linear_op.register_autograd(_backward, setup_context=_save)
