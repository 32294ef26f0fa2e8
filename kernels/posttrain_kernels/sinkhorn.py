"""Sinkhorn's rounds on a small matrix for each token, in registers.

Matrices are contiguous fp32 [n, n, tokens]. Step i divides by the sums along axis i % 2, which are `divisors[i]`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch

_VALUES_PER_PROGRAM = 1024


@triton.jit
def _places(tokens: int, N: tl.constexpr, SIDE: tl.constexpr, TOKENS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Offsets and masks: of this program's matrices [SIDE, SIDE, TOKENS], and of one step's divisors [SIDE, TOKENS]."""
    token, line = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, SIDE).to(tl.int64)
    sums, is_sum = line[:, None] * tokens + token[None, :], (line < N)[:, None] & (token < tokens)[None, :]
    cells = line[:, None, None] * N * tokens + sums[None, :, :]
    return cells, (line < N)[:, None, None] & is_sum[None, :, :], sums, is_sum


@triton.jit
def _normalise_kernel(
    matrices: tl.tensor,
    divisors: tl.tensor,
    tokens: int,
    steps: int,
    eps: float,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    cells, is_cell, sums, is_sum = _places(tokens, N, SIDE, TOKENS)
    values = tl.load(matrices + cells, is_cell, 0.0)
    for step in range(steps):
        if step % 2 == 0:
            divisor = tl.where(is_sum, tl.sum(values, 0) + eps, 1.0)
            values /= divisor[None, :, :]
        else:
            divisor = tl.where(is_sum, tl.sum(values, 1) + eps, 1.0)
            values /= divisor[:, None, :]
        tl.store(divisors + sums + tl.cast(step, tl.int64) * N * tokens, divisor, is_sum)
    tl.store(matrices + cells, values, is_cell)


@triton.jit
def _gradient_kernel(
    grad: tl.tensor,
    matrices: tl.tensor,
    divisors: tl.tensor,
    tokens: int,
    steps: int,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    cells, is_cell, sums, is_sum = _places(tokens, N, SIDE, TOKENS)
    values, upstream = tl.load(matrices + cells, is_cell, 0.0), tl.load(grad + cells, is_cell, 0.0)
    for step in range(steps - 1, -1, -1):
        divisor = tl.load(divisors + sums + tl.cast(step, tl.int64) * N * tokens, is_sum, 1.0)
        if step % 2 == 0:
            upstream = (upstream - tl.sum(upstream * values, 0)[None, :, :]) / divisor[None, :, :]
            values *= divisor[None, :, :]
        else:
            upstream = (upstream - tl.sum(upstream * values, 1)[:, None, :]) / divisor[:, None, :]
            values *= divisor[:, None, :]
    tl.store(grad + cells, upstream, is_cell)


def normalise(matrices: Tensor, divisors: Tensor, eps: float) -> None:
    """In place. It fills `divisors` [steps, n, tokens]."""
    grid, sizes = _plan(matrices.shape)
    launch(_normalise_kernel, grid, matrices.device, matrices, divisors, matrices.shape[2], len(divisors), eps, **sizes)


def pass_gradient(grad: Tensor, matrices: Tensor, divisors: Tensor) -> None:
    """In place, from the gradient of the normalised `matrices` to that of what they were made from."""
    grid, sizes = _plan(grad.shape)
    launch(_gradient_kernel, grid, grad.device, grad, matrices, divisors, grad.shape[2], len(divisors), **sizes)


def _plan(shape: torch.Size) -> tuple[tuple[int], dict[str, int]]:
    side = triton.next_power_of_2(shape[0])
    tokens = max(1, _VALUES_PER_PROGRAM // side**2)
    return (triton.cdiv(shape[2], tokens),), {"N": shape[0], "SIDE": side, "TOKENS": tokens}
