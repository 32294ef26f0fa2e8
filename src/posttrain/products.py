"""Matrix products whose results never pass through 16 bits, by the fastest library for the device.

cuBLAS multiplies 16-bit operands into fp32 directly. Elsewhere the large operand is widened one tile at a time.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from posttrain.memory import allocate

IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities()["architecture"] == "x86_64"

# torch gives fp32 products to MKL, which leaves half of an AMD core idle. oneDNN, also inside torch, does not.
_PREFER_ONEDNN = _HAS_ONEDNN and IS_AMD

# With this many rows, MKL takes up to twice as long on a plain weight as on one cut into narrow panels.
_FEW_ROWS = range(4, 65)
_PANEL_WIDTHS = 48, 32

# oneDNN adds up to 1024 terms in one run, which more than doubles the error of a KL gradient near agreement.
_LONGEST_SUM = 288

# Below this many multiplications, the calls that feed oneDNN take longer than it saves.
_LEAST_ONEDNN_WORK = 1 << 21

TILE_ROWS = 512


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Within it these products keep the dtypes that they are given."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` in their common dtype, without autograd. `weight` may come from `pack_weight`."""
    if weight.ndim == 3:
        panels = torch.bmm(inputs.reshape(-1, inputs.shape[-1]).expand(len(weight), -1, -1), weight)
        outputs = panels.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
        return outputs if bias is None else outputs.add_(bias)
    if weight.is_mkldnn or uses_onednn(inputs):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)


def can_pack(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def gains_from_packing(inputs: Tensor) -> bool:
    return uses_onednn(inputs) or inputs.numel() // inputs.shape[-1] in _FEW_ROWS


def pack_weight(weight: Tensor) -> Tensor:
    """The rearranged copy that a library would make in every call, which with few rows is most of the work."""
    for width in () if _PREFER_ONEDNN else _PANEL_WIDTHS:
        if len(weight) % width == 0:
            panels = weight.detach().unflatten(0, (-1, width)).mT
            return allocate(panels.shape, weight.dtype, weight.device).copy_(panels)
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 8)


def project(inputs: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out[n, V] = inputs[n, H] @ weight[V, H].T`, computed in the dtype of `out`."""
    if _widens_in_product(inputs, out.dtype):
        torch.mm(inputs, weight.T, out_dtype=out.dtype, out=out)
        return
    inputs = inputs.to(out.dtype)
    if not _worth_onednn(inputs, weight.shape[0]):
        if weight.dtype == out.dtype:
            torch.mm(inputs, weight.T, out=out)
            return
        for rows, tile in _tiles(weight, out.dtype):
            torch.mm(inputs, tile.T, out=out[:, rows])
        return
    run = math.ceil(inputs.shape[1] / math.ceil(inputs.shape[1] / _LONGEST_SUM) / 32) * 32
    pieces = [piece.contiguous() for piece in inputs.split(run, dim=1)]
    for rows, tile in _tiles(weight, out.dtype):
        parts = (linear(piece, part.contiguous()) for piece, part in zip(pieces, tile.split(run, dim=1), strict=True))
        total = next(parts)
        for _ in pieces[2:]:
            total += next(parts)
        torch.add(total, next(parts, 0), out=out[:, rows])


def input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad[n, V] @ weight[V, H]`, computed in `dtype`."""
    if _widens_in_product(grad, dtype):
        return torch.mm(grad, weight, out_dtype=dtype)
    if grad.dtype == weight.dtype == dtype and not _worth_onednn(grad, weight.shape[1]):
        return torch.mm(grad, weight)
    total = grad.new_zeros((len(grad), weight.shape[1]), dtype=dtype)
    for rows, tile in _tiles(weight, dtype):
        total += linear(grad[:, rows].to(dtype), tile.T)
    return total


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor, *, overwrite: bool) -> None:
    """`total[V, H] += grad[n, V].T @ inputs[n, H]`, computed in the dtype of `total`."""
    beta = 0 if overwrite else 1
    if _widens_in_product(grad, total.dtype):
        torch.addmm(total, grad.T, inputs, out_dtype=total.dtype, beta=beta, out=total)
        return
    grad, inputs = grad.to(total.dtype), inputs.to(total.dtype)
    if not _worth_onednn(inputs, total.shape[0]):
        total.addmm_(grad.T, inputs, beta=beta)
        return
    inputs = inputs.to_mkldnn()
    for tile, columns in zip(total.split(TILE_ROWS), grad.split(TILE_ROWS, dim=1), strict=True):
        part, _ = torch.mkldnn_linear_backward_weights(columns.contiguous().to_mkldnn(), inputs, tile, False)
        if overwrite:
            tile.copy_(part)
        else:
            tile.add_(part)


def uses_onednn(operand: Tensor) -> bool:
    return _PREFER_ONEDNN and operand.is_cpu and operand.dtype == torch.float32 and operand.numel() > 0


def _worth_onednn(operand: Tensor, other_size: int) -> bool:
    return operand.numel() * other_size >= _LEAST_ONEDNN_WORK and uses_onednn(operand)


def _widens_in_product(operand: Tensor, dtype: torch.dtype) -> bool:
    return operand.is_cuda and operand.dtype.itemsize == 2 and dtype == torch.float32


def _tiles(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(weight), TILE_ROWS):
        rows = slice(start, start + TILE_ROWS)
        yield rows, weight[rows].to(dtype).contiguous()
