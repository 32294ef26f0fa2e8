"""The Walsh-Hadamard rotation, which spreads outliers over a vector before it is rounded."""

from typing import Any

import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant.mxfp4 import check_float

MAX_WIDTH = 4096
# Values in a block of the torch path, for each thread. Two fp32 copies should stay in a core's L2 cache.
BLOCK_VALUES = 1 << 16


def hadamard(x: Tensor) -> Tensor:
    """`x @ H / sqrt(n)` along the last axis, where H is Sylvester's matrix. It is its own inverse.

    The sums are made in fp32 and in a fixed order, so a vector gives the same bits in any batch and on any device.
    """
    check_float("x", x)
    width = x.shape[-1] if x.ndim else 0
    if not 0 < width <= MAX_WIDTH or width & (width - 1):
        raise ValueError(f"the last axis must be a power of two up to {MAX_WIDTH}, got shape {list(x.shape)}")
    return _hadamard_op(x)


@torch.library.custom_op("posttrain::hadamard", mutates_args=())
def _hadamard_op(x: Tensor) -> Tensor:
    out = allocate(tuple(x.shape), x.dtype, x.device)
    if not x.numel():
        return out
    rows, out_rows = x.contiguous().view(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    if use_triton(x.device):
        from posttrain_kernels import indexer

        indexer.hadamard(rows, out_rows)
    else:
        _rotate_blocks(rows, out_rows)
    return out


def _rotate_blocks(x: Tensor, out: Tensor) -> None:
    """Blocks are transposed, so that every butterfly adds long runs of neighbouring values."""
    width = x.shape[1]
    height = min(len(x), BLOCK_VALUES * torch.get_num_threads() // width) if x.is_cpu else len(x)
    buffers = x.new_empty((2, width, height), dtype=torch.float32).unbind()
    stages = [
        [buffers[(stage + side) % 2].view(-1, 2, height << stage).unbind(1) for side in (0, 1)]
        for stage in range(width.bit_length() - 1)
    ]
    for start in range(0, len(x), height):
        # The last block overlaps the one before it, so that the same views serve.
        first = min(start, len(x) - height)
        buffers[0].copy_(x[first : first + height].T)
        for (low, high), (sums, differences) in stages:
            torch.add(low, high, out=sums)
            torch.sub(low, high, out=differences)
        out[first : first + height].copy_(buffers[len(stages) % 2].mul_(width**-0.5).T)


@_hadamard_op.register_fake
def _rotated_shape(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _rotate_back(ctx: Any, grad: Tensor) -> Tensor:
    return _hadamard_op(grad)


_hadamard_op.register_autograd(_rotate_back)
