"""The matmul of E4M3 inputs, scaled per row and 128 channels, and an E4M3 weight, scaled per 128 x 128 block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.fp8 import BLOCK, from_mxfp4
from posttrain_kernels.groups import count_slots, find_rows
from posttrain_kernels.launch import launch
from posttrain_kernels.mxfp4_numerics import TILE, code_values, scale_values, unpack_codes
from posttrain_kernels.numerics import narrow

# Consecutive programs share this many tiles of tokens, so that both operands are found in the L2 cache.
_GROUP = tl.constexpr(8)


@triton.jit
def _sum_blocks(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    real_tokens: tl.tensor,
    real_outputs: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The pointers are to the starts of rows."""
    total = tl.zeros([inputs.shape[0], BLOCK], tl.float32)
    for step in range(triton.cdiv(WIDTH, BLOCK)):
        at = tl.arange(0, BLOCK) + step * BLOCK
        x = tl.load(inputs[:, None] + at[None, :], mask=real_tokens[:, None] & (at < WIDTH)[None, :], other=0.0)
        w = tl.load(weight[None, :] + at[:, None], mask=real_outputs[None, :] & (at < WIDTH)[:, None], other=0.0)
        factors = tl.load(input_scales + step, mask=real_tokens, other=0.0)
        # FP8 tensor cores sum with fewer bits than fp32, so each block's sum starts from zero.
        total += tl.dot(x, w) * (factors * tl.load(weight_scales + step))[:, None]
    return total


@triton.jit
def _sum_tiles(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    codes: tl.tensor,
    tile_scales: tl.tensor,
    real_tokens: tl.tensor,
    real_outputs: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The same from the MXFP4 codes, with each tile's own scale."""
    total = tl.zeros([inputs.shape[0], BLOCK], tl.float32)
    for tile in range(WIDTH // TILE):
        at, pairs = tl.arange(0, TILE) + tile * TILE, tl.arange(0, TILE // 2) + tile * (TILE // 2)
        x = tl.load(inputs[:, None] + at[None, :], mask=real_tokens[:, None], other=0.0)
        w = code_values(unpack_codes(tl.load(codes[:, None] + pairs[None, :], mask=real_outputs[:, None], other=0)))
        factors = tl.load(input_scales + tile // (BLOCK // TILE), mask=real_tokens, other=0.0)
        scales = scale_values(tl.load(tile_scales + tile, mask=real_outputs, other=0))
        total += tl.dot(x.to(tl.float16), tl.trans(w.to(tl.float16))) * factors[:, None] * scales[None, :]
    return total


@triton.jit(do_not_specialize=["rows", "slots"])
def _fp8_matmul_kernel(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    offsets: tl.tensor,
    lossy: tl.tensor,
    out: tl.tensor,
    rows: int,
    slots: int,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    PANELS: tl.constexpr = triton.cdiv(HEIGHT, BLOCK)
    STEPS: tl.constexpr = triton.cdiv(WIDTH, BLOCK)
    if lossy is not None:  # noqa: SIM102, only the first condition is known to the compiler
        if tl.load(lossy) != PACKED:
            return
    band, place = tl.program_id(0) // (_GROUP * PANELS) * _GROUP, tl.program_id(0) % (_GROUP * PANELS)
    members = tl.minimum(slots - band, _GROUP)
    slot, panel = band + place % members, place // members
    if offsets is None:
        expert, first, end = tl.full([], 0, tl.int32), slot * TOKENS, rows
    else:
        expert, first, end = find_rows(offsets, slot, rows, EXPERTS, TOKENS)
    if first >= end:
        return

    tokens, outputs = (tl.arange(0, TOKENS) + first).to(tl.int64), tl.arange(0, BLOCK) + panel * BLOCK
    real_tokens, real_outputs = tokens < end, outputs < HEIGHT
    out += tokens[:, None] * HEIGHT + outputs[None, :]
    inside = real_tokens[:, None] & real_outputs[None, :]
    if expert == EXPERTS:
        tl.store(out, narrow(tl.zeros([TOKENS, BLOCK], tl.float32), out.dtype.element_ty), mask=inside)
        return

    weight_rows = expert.to(tl.int64) * HEIGHT + outputs
    x, factors = inputs + tokens * WIDTH, input_scales + tokens * STEPS
    if PACKED:
        w, scales = weight + weight_rows * (WIDTH // 2), weight_scales + weight_rows * (WIDTH // TILE)
        total = _sum_tiles(x, factors, w, scales, real_tokens, real_outputs, WIDTH)
    else:
        w, scales = weight + weight_rows * WIDTH, weight_scales + (expert * PANELS + panel) * STEPS
        total = _sum_blocks(x, factors, w, scales, real_tokens, real_outputs, WIDTH)
    tl.store(out, narrow(total, out.dtype.element_ty), mask=inside)


def is_supported(device: torch.device) -> bool:
    """Ada and later GPUs multiply E4M3, and so does the interpreter."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def multiply(
    inputs: Tensor,
    input_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    out: Tensor,
    offsets: Tensor | None = None,
    lossy: Tensor | None = None,
) -> None:
    """`out[M, N] = inputs[M, K] @ weight[N, K].T`, or by expert for a weight [E, N, K]. All are contiguous.

    Both operands are float8_e4m3fn, or the weight is MXFP4 codes with their scales. `offsets` [E] has the row at which
    each expert ends. With the flag `lossy`, an MXFP4 weight is multiplied only if it is set, and an E4M3 one if not.
    """
    (rows, width), height, experts = inputs.shape, weight.shape[-2], weight.shape[:-2].numel()
    is_packed = weight.dtype == torch.uint8
    tokens, warps = (64, 8) if is_packed else (64, 4) if rows <= 64 * experts else (128, 8)
    slots = count_slots(rows, None if offsets is None else experts, tokens)
    launch(
        _fp8_matmul_kernel,
        (slots * triton.cdiv(height, BLOCK.value),),
        out.device,
        *(inputs, input_scales, weight, weight_scales, offsets, lossy, out, rows, slots),
        *(experts, height, width, tokens, is_packed),
        num_warps=warps,
        num_stages=3,
    )


def multiply_mxfp4(
    inputs: Tensor, input_scales: Tensor, codes: Tensor, scales: Tensor, out: Tensor, offsets: Tensor | None
) -> None:
    """In E4M3, unless that would round a weight. Only the device knows which, so both are launched and one works."""
    *experts, height, width = shape = *codes.shape[:-1], inputs.shape[1]
    blocks = input_scales.new_empty((*experts, triton.cdiv(height, BLOCK.value), triton.cdiv(width, BLOCK.value)))
    data, lossy = codes.new_empty(shape), codes.new_zeros((), dtype=torch.int32)
    from_mxfp4(codes, scales, data, blocks, lossy)
    multiply(inputs, input_scales, data.view(torch.float8_e4m3fn), blocks, out, offsets, lossy)
    multiply(inputs, input_scales, codes, scales, out, offsets, lossy)
