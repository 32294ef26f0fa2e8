"""fp32 matmuls through oneDNN, where that beats MKL, which torch would use. Both are inside torch."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from posttrain.internals import onednn_linear, onednn_reorder
from posttrain.memory import allocate

_CAPABILITIES = torch.cpu.get_capabilities()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CAPABILITIES["architecture"] == "x86_64"
HAS_BF16 = bool(_CAPABILITIES.get("avx512_bf16") or _CAPABILITIES.get("amx_bf16"))

# oneDNN wins only where it uses AVX-512 and MKL does not. Processors with AVX512-BF16 but no AMX are those (Zen 4 and
# 5), and there it is twice as fast. MKL is faster with AVX2 alone (Zen 3) and with the older AVX-512 (Ice Lake).
PREFERS_ONEDNN = HAS_ONEDNN and HAS_BF16 and not _CAPABILITIES.get("amx_bf16")

# Logits that a thread works on at a time. Those processors' third-level cache is fast enough to work in.
CACHED_VALUES = 400_000 if PREFERS_ONEDNN else 100_000

# With this many tokens, MKL takes up to twice as long on a plain weight as a reordered one takes.
_FEW_TOKENS = range(4, 65)
# Where MKL uses AVX-512, narrow panels in one batched matmul beat oneDNN's own layout.
_PANEL_WIDTHS = (48, 32) if _CAPABILITIES.get("avx512_f") and not PREFERS_ONEDNN else ()

# oneDNN adds up to 1024 terms in one run, which more than doubles the error of a KL gradient near agreement.
_LONGEST_SUM = 288

# Below this many multiplications, the calls that feed oneDNN take longer than it saves.
_LEAST_WORK = 1 << 21


def is_cpu_fp32(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def uses_onednn(operand: Tensor) -> bool:
    return PREFERS_ONEDNN and is_cpu_fp32(operand) and operand.numel() > 0


def is_worth_onednn(operand: Tensor, other_size: int) -> bool:
    return operand.numel() * other_size >= _LEAST_WORK and uses_onednn(operand)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without autograd, on any device. `weight` may come from `reorder`."""
    if weight.ndim == 3:
        panels = torch.bmm(inputs.reshape(-1, inputs.shape[-1]).expand(len(weight), -1, -1), weight)
        outputs = panels.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
        return outputs if bias is None else outputs.add_(bias)
    if weight.is_mkldnn or uses_onednn(inputs):
        return onednn_linear(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


def gains_from_reordering(inputs: Tensor) -> bool:
    return uses_onednn(inputs) or inputs.numel() // inputs.shape[-1] in _FEW_TOKENS


def reorder(weight: Tensor) -> Tensor:
    """The rearranged copy that a library would make in every call, which with few tokens is most of the work."""
    for width in _PANEL_WIDTHS:
        if len(weight) % width == 0:
            panels = weight.detach().unflatten(0, (-1, width)).mT
            return allocate(panels.shape, weight.dtype, weight.device).copy_(panels)
    return onednn_reorder(weight.contiguous(), 8)


def project(inputs: Tensor, tiles: Iterable[tuple[slice, Tensor]], out: Tensor) -> None:
    """`out[:, rows] = inputs @ tile.T` for each tile of a weight, in short sums."""
    run = math.ceil(inputs.shape[1] / math.ceil(inputs.shape[1] / _LONGEST_SUM) / 32) * 32
    pieces = [piece.contiguous() for piece in inputs.split(run, dim=1)]
    for rows, tile in tiles:
        parts = (linear(piece, part.contiguous()) for piece, part in zip(pieces, tile.split(run, dim=1), strict=True))
        total = next(parts)
        for _ in pieces[2:]:
            total += next(parts)
        torch.add(total, next(parts, 0), out=out[:, rows])


def weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """`grad.T @ inputs`, where `inputs` come from `to_mkldnn`. Only the shape of `weight` is read."""
    return torch.mkldnn_linear_backward_weights(grad.contiguous().to_mkldnn(), inputs, weight, False)[0]
