"""Matrix products whose results never pass through 16 bits, by the fastest library for the device.

cuBLAS multiplies 16-bit operands into fp32 directly. Elsewhere the large operand is widened one tile at a time.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# torch gives fp32 products to MKL, which leaves half of an AMD core idle. oneDNN, also inside torch, does not.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")

# oneDNN adds up to 1024 terms in one run, which more than doubles the error of a KL gradient near agreement.
_LONGEST_SUM = 288

TILE_ROWS = 512


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` in their common dtype, without autograd."""
    if uses_onednn(inputs):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)


def project(inputs: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out[n, V] = inputs[n, H] @ weight[V, H].T`, computed in the dtype of `out`."""
    if _widens_in_product(inputs, out.dtype):
        torch.mm(inputs, weight.T, out_dtype=out.dtype, out=out)
        return
    inputs = inputs.to(out.dtype)
    if not uses_onednn(inputs):
        for rows, tile in _tiles(weight, inputs):
            torch.mm(inputs, tile.T, out=out[:, rows])
        return
    run = math.ceil(inputs.shape[1] / math.ceil(inputs.shape[1] / _LONGEST_SUM) / 32) * 32
    pieces = [piece.contiguous() for piece in inputs.split(run, dim=1)]
    for rows, tile in _tiles(weight, inputs):
        parts = (linear(piece, part.contiguous()) for piece, part in zip(pieces, tile.split(run, dim=1), strict=True))
        total = next(parts)
        for _ in pieces[2:]:
            total += next(parts)
        torch.add(total, next(parts, 0), out=out[:, rows])


def input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad[n, V] @ weight[V, H]`, computed in `dtype`."""
    if _widens_in_product(grad, dtype):
        return torch.mm(grad, weight, out_dtype=dtype)
    total = grad.new_zeros((len(grad), weight.shape[1]), dtype=dtype)
    for rows, tile in _tiles(weight, total):
        total += linear(grad[:, rows].to(dtype), tile.T)
    return total


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor, *, overwrite: bool) -> None:
    """`total[V, H] += grad[n, V].T @ inputs[n, H]`, computed in the dtype of `total`."""
    beta = 0 if overwrite else 1
    if _widens_in_product(grad, total.dtype):
        torch.addmm(total, grad.T, inputs, out_dtype=total.dtype, beta=beta, out=total)
        return
    grad, inputs = grad.to(total.dtype), inputs.to(total.dtype)
    if not uses_onednn(inputs):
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


def _widens_in_product(operand: Tensor, dtype: torch.dtype) -> bool:
    return operand.is_cuda and operand.dtype.itemsize == 2 and dtype == torch.float32


def _tiles(weight: Tensor, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows of `weight` in the dtype of `like`: all at once, unless that takes a copy or oneDNN's own output."""
    whole = weight.dtype == like.dtype and not uses_onednn(like)
    step = len(weight) if whole else TILE_ROWS
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        yield rows, weight[rows].to(like.dtype).contiguous()
