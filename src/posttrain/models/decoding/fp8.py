"""Sampling in FP8: rows of E4M3 with a scale each, for the KV cache and for copies of the linear layers.

Every scale comes from its own row, so nothing is calibrated and nothing is clipped.
"""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posttrain.addresses import Arena
from posttrain.backend import use_triton
from posttrain.internals import forward_hooks
from posttrain.patching import Forward, computes_as_its_class
from posttrain_kernels.mxfp4_format import E4M3_CARRY

_E4M3 = torch.float8_e4m3fn
_MATMUL_MULTIPLE = 16
# Small layers whose rounding would cost much: routers, adapters and the head.
_KEPT_NAMES = re.compile(r"(^|\.)(gate|router|lora_\w+|lm_head)(\.|$)")


def round_rows(source: Tensor, data: Tensor, scales: Tensor, slots: Tensor | None = None) -> None:
    """Write `source` [tokens, heads, size] to the bytes `data` and fp32 `scales` [.., heads, 1], at `slots` if given.

    A scale is the least power of two that clips nothing, or NaN for a row that is not finite.
    """
    if use_triton(source.device):
        from posttrain_kernels.decode import round_to_e4m3

        round_to_e4m3(source, data, scales, slots)
        return
    source, places = source.float(), slice(len(source)) if slots is None else slots
    peak = source.abs().amax(2, keepdim=True)
    exponent = ((peak.view(torch.int32) + (E4M3_CARRY - (8 << 23))) >> 23).clamp_min(1)
    scales[places] = own = (exponent << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    data[places] = (source / own).to(_E4M3).view(torch.uint8)


def widen_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(_E4M3).float().mul_(scales).to(dtype)


def roundable_linears(model: Any) -> list[nn.Linear]:
    """Raises ValueError if there are none."""
    head = model.get_output_embeddings()
    layers = [
        layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer is not head and not _KEPT_NAMES.search(name)
        if computes_as_its_class(layer) and not forward_hooks(layer)[0]  # a hook may replace the weight
        if not (layer.in_features % _MATMUL_MULTIPLE or layer.out_features % _MATMUL_MULTIPLE)
    ]
    if not layers:
        raise ValueError(
            f"FP8 weights need plain linear layers whose sizes are multiples of {_MATMUL_MULTIPLE}, "
            f"and {type(model).__name__} has none"
        )
    return layers


def fp8_forwards(model: Any, arena: Arena) -> list[tuple[nn.Module, Forward]]:
    """For `FastForwards`, and good for as long as the weights stay as they are."""
    layers = roundable_linears(model)
    specs = [((layer.out_features, layer.in_features), torch.uint8) for layer in layers]
    tensors = arena.allocate(specs + [((layer.out_features, 1), torch.float32) for layer in layers])
    forwards: list[tuple[nn.Module, Forward]] = []
    for layer, data, scales in zip(layers, tensors, tensors[len(layers) :], strict=False):
        round_rows(layer.weight.detach()[:, None], data[:, None], scales[:, None])
        forwards.append((layer, partial(_linear, data, scales, layer.bias)))
    return forwards


def has_fp8_matmul(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _linear(weight: Tensor, weight_scales: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    data, scales = rows.new_empty(rows.shape, dtype=torch.uint8), rows.new_empty((len(rows), 1), dtype=torch.float32)
    round_rows(rows[:, None], data[:, None], scales[:, None])
    if input.dtype == torch.bfloat16 and has_fp8_matmul(input.device):
        by_row = F.ScalingType.RowWise
        operands = data.view(_E4M3), weight.view(_E4M3).T, scales, by_row, weight_scales.view(1, -1), by_row
        output = F.scaled_mm(*operands, bias=bias if bias is None else bias.to(input.dtype))
    else:  # the same products in a wider dtype
        output = F.linear(widen_rows(data, scales, input.dtype), widen_rows(weight, weight_scales, input.dtype), bias)
    return output.view(*input.shape[:-1], len(weight))
