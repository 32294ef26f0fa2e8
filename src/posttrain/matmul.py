"""Matmuls whose results never pass through 16 bits, by the fastest library for the device.

cuBLAS multiplies 16-bit operands into fp32 directly. Elsewhere the large operand is widened one tile at a time.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from posttrain.cpu import matmul as cpu

TILE_ROWS = 512


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Within it these matmuls keep the dtypes that they are given."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def project(inputs: Tensor, weight: Tensor, out: Tensor) -> None:
    """`out[n, V] = inputs[n, H] @ weight[V, H].T`, computed in the dtype of `out`."""
    if _cublas_widens(inputs, out.dtype):
        torch.mm(inputs, weight.T, out_dtype=out.dtype, out=out)
        return
    inputs = inputs.to(out.dtype)
    if cpu.is_worth_onednn(inputs, weight.shape[0]):
        cpu.project(inputs, _tiles(weight, out.dtype), out)
    elif weight.dtype == out.dtype:
        torch.mm(inputs, weight.T, out=out)
    else:
        for rows, tile in _tiles(weight, out.dtype):
            torch.mm(inputs, tile.T, out=out[:, rows])


def input_gradient(grad: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad[n, V] @ weight[V, H]`, computed in `dtype`."""
    if _cublas_widens(grad, dtype):
        return torch.mm(grad, weight, out_dtype=dtype)
    if grad.dtype == weight.dtype == dtype and not cpu.is_worth_onednn(grad, weight.shape[1]):
        return torch.mm(grad, weight)
    total = grad.new_zeros((len(grad), weight.shape[1]), dtype=dtype)
    for rows, tile in _tiles(weight, dtype):
        total += cpu.linear(grad[:, rows].to(dtype), tile.T)
    return total


def add_weight_gradient(total: Tensor, grad: Tensor, inputs: Tensor, *, overwrite: bool) -> None:
    """`total[V, H] += grad[n, V].T @ inputs[n, H]`, computed in the dtype of `total`."""
    beta = 0 if overwrite else 1
    if _cublas_widens(grad, total.dtype):
        torch.addmm(total, grad.T, inputs, out_dtype=total.dtype, beta=beta, out=total)
        return
    grad, inputs = grad.to(total.dtype), inputs.to(total.dtype)
    if not cpu.is_worth_onednn(inputs, total.shape[0]):
        total.addmm_(grad.T, inputs, beta=beta)
        return
    inputs = inputs.to_mkldnn()
    for tile, columns in zip(total.split(TILE_ROWS), grad.split(TILE_ROWS, dim=1), strict=True):
        part = cpu.weight_gradient(columns, inputs, tile)
        if overwrite:
            tile.copy_(part)
        else:
            tile.add_(part)


def _cublas_widens(operand: Tensor, dtype: torch.dtype) -> bool:
    return operand.is_cuda and operand.dtype.itemsize == 2 and dtype == torch.float32


def _tiles(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(weight), TILE_ROWS):
        rows = slice(start, start + TILE_ROWS)
        yield rows, weight[rows].to(dtype).contiguous()
