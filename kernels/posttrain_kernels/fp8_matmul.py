"""The product of E4M3 inputs, scaled per row and 128 channels, and an E4M3 weight, scaled per 128 x 128 block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.fp8 import BLOCK
from posttrain_kernels.launch import launch
from posttrain_kernels.numerics import narrow

# Consecutive programs share this many tiles of tokens, so that both operands are found in the L2 cache.
_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def _fp8_matmul_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    rows: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    PANELS: tl.constexpr = triton.cdiv(HEIGHT, BLOCK)
    STEPS: tl.constexpr = triton.cdiv(WIDTH, BLOCK)
    first, place = tl.program_id(0) // (_GROUP * PANELS) * _GROUP, tl.program_id(0) % (_GROUP * PANELS)
    members = tl.minimum(tl.cdiv(rows, TOKENS) - first, _GROUP)
    panel = place // members
    tokens = (tl.arange(0, TOKENS) + (first + place % members) * TOKENS).to(tl.int64)
    outputs = (tl.arange(0, BLOCK) + panel * BLOCK).to(tl.int64)
    real_tokens, real_outputs = (tokens < rows)[:, None], (outputs < HEIGHT)[None, :]

    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for step in range(STEPS):
        at = tl.arange(0, BLOCK) + step * BLOCK
        x = tl.load(inputs + tokens[:, None] * WIDTH + at[None, :], mask=real_tokens & (at < WIDTH)[None, :], other=0.0)
        w = tl.load(
            weight + outputs[None, :] * WIDTH + at[:, None], mask=real_outputs & (at < WIDTH)[:, None], other=0.0
        )
        factors = tl.load(input_scales + tokens * STEPS + step, mask=tokens < rows, other=0.0)
        # FP8 tensor cores sum with fewer bits than fp32, so each block's sum starts from zero.
        total += tl.dot(x, w) * (factors * tl.load(weight_scales + panel * STEPS + step))[:, None]
    out += tokens[:, None] * HEIGHT + outputs[None, :]
    tl.store(out, narrow(total, out.dtype.element_ty), mask=real_tokens & real_outputs)


def is_supported(device: torch.device) -> bool:
    """Ada and later GPUs multiply E4M3, and so does the interpreter."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def multiply(inputs: Tensor, input_scales: Tensor, weight: Tensor, weight_scales: Tensor, out: Tensor) -> None:
    """`out[M, N] = inputs[M, K] @ weight[N, K].T`. All are contiguous, and both operands are float8_e4m3fn."""
    rows, (height, width) = len(inputs), weight.shape
    tokens, warps = (64, 4) if rows <= 64 else (128, 8)
    launch(
        _fp8_matmul_kernel,
        (triton.cdiv(rows, tokens) * len(weight_scales),),
        out.device,
        *(inputs, input_scales, weight, weight_scales, out, rows, height, width, tokens),
        num_warps=warps,
        num_stages=3,
    )
