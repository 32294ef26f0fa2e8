"""A linear layer that multiplies in FP8: master weight -> MXFP4 -> the same values in E4M3."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from posttrain import matmul
from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant.e4m3 import block_counts, scale_rows
from posttrain.quant.matmul import checked_inputs
from posttrain.quant.mxfp4 import MXFP4Tensor, ScaleRule, check_quantizable, quantize
from posttrain_kernels.mxfp4_format import E4M3_CARRY, FP8_BLOCK

# the result; then the inputs as E4M3 bytes and the weight as MXFP4 codes, each followed by its scales
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def fp8_linear(inputs: Tensor, master_weight: Tensor, scale_rule: ScaleRule = "rceil") -> Tensor:
    """`inputs[..., in] @ master_weight[out, in].T` with both operands in E4M3, in the dtype of `inputs`.

    The weight has exactly the values of `fake_quantize(master_weight)`; if E4M3 cannot hold them, the same products
    are formed in a wider dtype. Inputs are rounded with one power-of-two scale per token and 128 channels. Backward
    multiplies by the same operands, which are saved packed, and passes the gradients straight through both roundings.
    """
    check_quantizable("master_weight", master_weight, -1, scale_rule)
    if master_weight.ndim != 2:
        raise ValueError(f"master_weight must have shape [out, in], got {list(master_weight.shape)}")
    inputs = checked_inputs(inputs, master_weight.shape[1], master_weight.device)
    flat = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1])
    return _fp8_linear_op(flat, master_weight, scale_rule, None)[0].view(*inputs.shape[:-1], master_weight.shape[0])


def fp8_grouped_linear(inputs: Tensor, master_weight: Tensor, ends: Tensor, scale_rule: ScaleRule) -> Tensor:
    """`fp8_linear` by expert, for `inputs` [M, in] sorted by expert and a weight [E, out, in], without a wait.

    The int32 `ends` [E] has the row at which each expert's inputs end, and the last is M.
    """
    inputs = checked_inputs(inputs, master_weight.shape[2], master_weight.device)
    return _fp8_linear_op(inputs, master_weight, scale_rule, ends)[0]


def _round_inputs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 [M, K] and the smallest scales [M, ceil(K / 128)] that clip nothing; NaN for a group that is not finite."""
    rows, width = inputs.shape
    (across,) = block_counts((width,))
    if inputs.numel() and use_triton(inputs.device):
        from posttrain_kernels import fp8

        data = inputs.new_empty((rows, width), dtype=torch.uint8)
        scales = inputs.new_empty((rows, across), dtype=torch.float32)
        fp8.round_rows(inputs.contiguous(), data, scales)
        return data.view(torch.float8_e4m3fn), scales
    groups = F.pad(inputs.float().contiguous(), (0, -width % FP8_BLOCK)).view(rows, across, FP8_BLOCK)
    peak = groups.abs().amax(-1)
    exponent = ((peak.view(torch.int32) + (E4M3_CARRY - (8 << 23))) >> 23).clamp_min(1)
    scales = (exponent << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    return (groups / scales[..., None]).flatten(1)[:, :width].contiguous().to(torch.float8_e4m3fn), scales


def _multiply(data: Tensor, scales: Tensor, weight: MXFP4Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    shape = (len(data), weight.shape[-2])
    if not data.numel() or not weight.codes.numel():
        return data.new_zeros(shape, dtype=dtype)
    if use_triton(data.device):
        from posttrain_kernels import fp8_matmul

        if fp8_matmul.is_supported(data.device):
            out = data.new_empty(shape, dtype=dtype)
            fp8_matmul.multiply_mxfp4(data, scales, weight.codes.contiguous(), weight.scales.contiguous(), out, ends)
            return out
    # bf16 holds both operands exactly, so the emulation sums the same products.
    exact = _operand_dtype(data.device, torch.bfloat16 if ends is None else dtype)
    operands = scale_rows(data, scales, exact), weight.dequantize(exact)
    if ends is not None:
        return F.grouped_mm(operands[0], operands[1].mT, offs=ends).to(dtype)
    out = allocate(shape, torch.float32, data.device)
    matmul.project(*operands, out)
    return out.to(dtype)


def _operand_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """fp16 lacks the range for the operands, and off CUDA 16-bit matmuls are rounded."""
    return dtype if device.type == "cuda" and dtype == torch.bfloat16 else torch.float32


@torch.library.custom_op("posttrain::fp8_linear", mutates_args=())
def _fp8_linear_op(inputs: Tensor, master_weight: Tensor, rule: str, ends: Tensor | None) -> _Outputs:
    weight = quantize(master_weight, -1, cast(ScaleRule, rule))
    data, scales = _round_inputs(inputs)
    with matmul.without_autocast(inputs.device):
        out = _multiply(data, scales, weight, ends, inputs.dtype)
    return out, data.view(torch.uint8), scales, weight.codes, weight.scales


@torch.library.custom_op("posttrain::fp8_linear_backward", mutates_args=())
def _gradients_op(
    grad: Tensor, saved: list[Tensor], ends: Tensor | None, needs_grad: list[bool]
) -> tuple[Tensor, Tensor]:
    """For the inputs and the weight; empty where not needed."""
    data, scales, codes, weight_scales = saved
    grad_inputs, grad_weight = _gradient_shapes(grad, saved, ends, needs_grad)
    if not grad.numel():
        return grad_inputs.zero_(), grad_weight.zero_()
    grad = grad.to(_operand_dtype(grad.device, grad.dtype)).contiguous()
    with matmul.without_autocast(grad.device):
        if grad_inputs.numel():
            weight = MXFP4Tensor(codes, weight_scales).dequantize(grad.dtype)
            if ends is None:
                grad_inputs = matmul.input_gradient(grad, weight, torch.float32)
            else:
                grad_inputs = F.grouped_mm(grad, weight, offs=ends)
        if grad_weight.numel():
            inputs = scale_rows(data.view(torch.float8_e4m3fn), scales, grad.dtype)
            if ends is None:
                matmul.add_weight_gradient(grad_weight, grad, inputs, overwrite=True)
            else:  # some GPUs' kernels do not write the sum of no rows
                is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
                grad_weight = F.grouped_mm(grad.T, inputs, offs=ends).masked_fill_(is_idle[:, None, None], 0)
    return grad_inputs, grad_weight


@_fp8_linear_op.register_fake
def _shapes(inputs: Tensor, master_weight: Tensor, rule: str, ends: Tensor | None) -> _Outputs:
    tokens, weight = inputs.shape[0], quantize(master_weight)
    return (
        inputs.new_empty((tokens, master_weight.shape[-2])),
        inputs.new_empty(inputs.shape, dtype=torch.uint8),
        inputs.new_empty((tokens, block_counts(master_weight.shape)[-1]), dtype=torch.float32),
        weight.codes,
        weight.scales,
    )


@_gradients_op.register_fake
def _gradient_shapes(
    grad: Tensor, saved: list[Tensor], ends: Tensor | None, needs_grad: list[bool]
) -> tuple[Tensor, ...]:
    width = saved[0].shape[1]
    # A grouped matmul's results have its operands' dtype.
    dtype = torch.float32 if ends is None else _operand_dtype(grad.device, grad.dtype)
    wanted = zip((saved[0].shape, (*saved[2].shape[:-1], width)), needs_grad, strict=True)
    return tuple(grad.new_empty(shape if needed else (0,), dtype=dtype) for shape, needed in wanted)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    ctx.dtypes = [tensor.dtype for tensor in inputs[:2]]
    ctx.save_for_backward(*output[1:], inputs[3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    needs_grad = list(ctx.needs_input_grad[:2])
    *saved, ends = ctx.saved_tensors
    gradients = zip(_gradients_op(grad, saved, ends, needs_grad), ctx.dtypes, needs_grad, strict=True)
    return *(gradient.to(dtype) if needed else None for gradient, dtype, needed in gradients), None, None


_fp8_linear_op.register_autograd(_backward, setup_context=_save)
