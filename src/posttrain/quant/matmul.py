"""Matmuls with packed MXFP4 weights, for inference. The dense weight never exists as a whole."""

from typing import Any

import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.matmul import without_autocast
from posttrain.memory import allocate
from posttrain.quant import panels
from posttrain.quant.mxfp4 import MXFP4Tensor, check_float
from posttrain_kernels.mxfp4_format import TILE


def packed_linear(inputs: Tensor, weight: MXFP4Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for `inputs` [..., in], `weight` [out, in] and `bias` [out], summed in fp32 and rounded once."""
    _check_weight(weight, "out, in")
    inputs = checked_inputs(inputs, weight.shape[-1], weight.device)
    _check_bias(bias, weight)
    flat = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1])
    out = _packed_matmul_op(flat, weight.codes[None], weight.scales[None], None, None if bias is None else bias[None])
    return out.view(*inputs.shape[:-1], out.shape[1])


def packed_grouped_linear(inputs: Tensor, weight: MXFP4Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """`packed_linear` by expert, for `inputs` [M, in] sorted by expert, `weight` [E, out, in] and `bias` [E, out].

    `offsets` [E] holds the row at which each expert's inputs end. Rows past the last offset come out as zeros.
    The Triton path never reads `offsets` on the host, and so cannot refuse bad ones; it stays within the tensors.
    """
    _check_weight(weight, "E, out, in")
    inputs = checked_inputs(inputs, weight.shape[-1], weight.device)
    _check_bias(bias, weight)
    if inputs.ndim != 2:
        raise ValueError(f"inputs must have shape [M, in], got {list(inputs.shape)}")
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError("offsets must be an int32 or int64 tensor")
    _check_place("offsets", offsets, weight.shape[:1], weight.device)
    return _packed_matmul_op(inputs, weight.codes, weight.scales, offsets, bias)


def checked_inputs(inputs: Tensor, width: int, device: torch.device) -> Tensor:
    """The inputs of a linear layer, cast as autocast would for `F.linear`."""
    check_float("inputs", inputs)
    _check_place("inputs", inputs, (*inputs.shape[:-1], width), device)
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return inputs.to(torch.get_autocast_dtype(device.type))
    return inputs


def _check_weight(weight: MXFP4Tensor, axes: str) -> None:
    if not isinstance(weight, MXFP4Tensor):
        raise ValueError(f"weight must be an MXFP4Tensor, such as quantize(layer.weight), got {type(weight).__name__}")
    if weight.codes.ndim != len(axes.split()) or weight.dim != -1:
        raise ValueError(
            f"weight must have shape [{axes}] with tiles along the last axis, "
            f"got {list(weight.shape)} with tiles along dim {weight.dim}"
        )


def _check_bias(bias: Tensor | None, weight: MXFP4Tensor) -> None:
    if bias is not None:
        check_float("bias", bias)
        _check_place("bias", bias, weight.shape[:-1], weight.device)


def _check_place(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)} to match the weight, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the weight, got {tensor.device}")


def packed_matmul(inputs: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None) -> Tensor:
    """Without `offsets` there is one expert, which takes every row."""
    shape = (len(inputs), codes.shape[1])
    if 0 in shape or not len(codes):
        return inputs.new_zeros(shape)
    if not inputs.shape[1]:
        # An empty sum is one tile of zeros, which leaves the bias.
        inputs, codes, scales = (
            part.new_zeros((*part.shape[:-1], size)) for part, size in ((inputs, TILE), (codes, TILE // 2), (scales, 1))
        )
    out = allocate(shape, inputs.dtype, inputs.device)
    if use_triton(inputs.device):
        from posttrain_kernels import mxfp4_matmul

        mxfp4_matmul.multiply(inputs, codes, scales, offsets, bias, out)
    else:
        with without_autocast(inputs.device):
            panels.multiply(inputs, codes, scales, offsets, bias, out)
    return out


_packed_matmul_op = torch.library.custom_op("posttrain::packed_matmul", packed_matmul, mutates_args=())


@_packed_matmul_op.register_fake
def _output_shape(inputs: Tensor, codes: Tensor, *_: Tensor | None) -> Tensor:
    return inputs.new_empty((inputs.shape[0], codes.shape[1]))


def _refuse_backward(ctx: Any, grad: Tensor) -> None:
    raise ValueError("packed MXFP4 weights are for inference and have no backward pass; train with enable_qat instead")


_packed_matmul_op.register_autograd(_refuse_backward)
