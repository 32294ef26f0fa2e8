"""Products with MXFP4 weights that are decoded in registers, for one matrix or for experts.

The kernel forms weight @ inputs.T, so the weights are the operand that tensor cores take from registers, and a few
tokens cost only a narrow tile. Codes are read as 32-bit words. Nibbles p and p + 4 of a word become two bf16 values
in one register by two masks and a multiplication. They belong to plane p, which meets every fourth input channel in a
product of its own, so no decoded value is moved again. The launcher sorts the inputs' channels by plane.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.groups import count_slots, find_rows
from posttrain_kernels.launch import launch
from posttrain_kernels.mxfp4_numerics import TILE, narrow_exact, scale_values, widen
from posttrain_kernels.numerics import narrow

_PLANES = tl.constexpr(4)
_CODES_PER_WORD = tl.constexpr(8)
# A code placed in bf16's sign and lowest exponent bits reads as its value / 2^126.
_BF16_GAIN = tl.constexpr(2.0**126)


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


# The first that holds an expert's tokens is used. The first is bound by memory, the last by the tensor cores.
_TILINGS = (Tiling(16, 64, 256, 4, 4), Tiling(64, 128, 128, 8, 3), Tiling(128, 128, 128, 8, 3))
# Before 3.9, Triton gives each plane its own sums in tensor memory, where four for 128 tokens do not fit.
_TENSOR_MEMORY_TILINGS = (_TILINGS[0], Tiling(64, 128, 256, 8, 2))
_FP32_TILING = Tiling(16, 64, 128, 4, 2)
# Where the first tiling would start fewer programs than this, narrower ones spread over more multiprocessors.
_FEW_PROGRAMS = 256
_NARROW_TILING = Tiling(16, 32, 256, 2, 5)


@triton.jit
def _load_step(rows: tl.tensor, real: tl.tensor, step: int, STEP: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """The step-th STEP elements of each row that `rows` points to, with zeros where there are none."""
    columns = tl.arange(0, STEP) + step * STEP
    return tl.load(rows[:, None] + columns[None, :], mask=real[:, None] & (columns < LENGTH)[None, :], other=0)


@triton.jit
def _decode_plane(words: tl.tensor, scales: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Nibbles PLANE and PLANE + 4 of `words` [N, W] times `scales` [N, 2 * W], in the dtype of `scales`."""
    nibbles = (words >> (PLANE // 2 * 8)) & (0x000F000F << (PLANE % 2 * 4))
    # The product copies the nibble to bits 12-15, for its sign, and to bits 6-9, for its magnitude.
    pairs = (nibbles * (0x1040 >> (PLANE % 2 * 4))) & 0x81C081C0
    halves = tl.reshape(tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)), scales.shape)
    small = halves.to(tl.bfloat16, bitcast=True)
    if scales.dtype == tl.float32:
        small = widen(small)
    return small * tl.full([1, 1], _BF16_GAIN, scales.dtype) * scales


@triton.jit(do_not_specialize=["rows"])
def _packed_matmul_kernel(
    planes: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`planes` is [rows, 4, WIDTH / 4], `words` [EXPERTS, HEIGHT, WIDTH / 8] and `out` [rows, HEIGHT]."""
    PANELS: tl.constexpr = triton.cdiv(HEIGHT, OUTPUTS)
    STEPS: tl.constexpr = triton.cdiv(WIDTH, DEPTH)
    slot, panel = tl.program_id(0) // PANELS, tl.program_id(0) % PANELS
    if offsets is None:
        expert, first, end = tl.full([], 0, tl.int32), slot * TOKENS, rows
    else:
        expert, first, end = find_rows(offsets, slot, rows, EXPERTS, TOKENS)
    if first >= end:
        return

    tokens, outputs = tl.arange(0, TOKENS) + first, tl.arange(0, OUTPUTS) + panel * OUTPUTS
    real_tokens, real_outputs = tokens < end, outputs < HEIGHT
    out += tokens.to(tl.int64)[None, :] * HEIGHT + outputs[:, None]
    inside = real_outputs[:, None] & real_tokens[None, :]
    if expert == EXPERTS:
        tl.store(out, narrow(tl.zeros([OUTPUTS, TOKENS], tl.float32), out.dtype.element_ty), mask=inside)
        return

    weight_rows = expert.to(tl.int64) * HEIGHT + outputs
    word_rows, scale_rows = words + weight_rows * (WIDTH // _CODES_PER_WORD), scales + weight_rows * (WIDTH // TILE)
    input_rows = planes + tokens.to(tl.int64) * WIDTH

    total = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for step in range(STEPS):
        codes = _load_step(word_rows, real_outputs, step, DEPTH // _CODES_PER_WORD, WIDTH // _CODES_PER_WORD)
        factors = scale_values(_load_step(scale_rows, real_outputs, step, DEPTH // TILE, WIDTH // TILE))
        if planes.dtype.element_ty == tl.bfloat16:
            factors = narrow_exact(factors, tl.bfloat16)
        factors = tl.broadcast_to(factors[:, :, None], [OUTPUTS, DEPTH // TILE, TILE // _PLANES])
        factors = tl.reshape(factors, [OUTPUTS, DEPTH // _PLANES])
        for plane in tl.static_range(_PLANES):
            x = _load_step(
                input_rows + plane * (WIDTH // _PLANES), real_tokens, step, DEPTH // _PLANES, WIDTH // _PLANES
            )
            weights = _decode_plane(codes, factors, plane).to(x.dtype)
            total = tl.dot(weights, tl.trans(x), total, input_precision="tf32x3")

    if bias is not None:
        total += widen(tl.load(bias + weight_rows, mask=real_outputs, other=0.0))[:, None]
    tl.store(out, narrow(total, out.dtype.element_ty), mask=inside)


def multiply(
    inputs: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    """The grid depends on shapes alone, so nothing waits for the device and a CUDA graph can hold the call."""
    (rows, width), (experts, height, _) = inputs.shape, codes.shape
    tiling = _choose_tiling(rows, experts, height, inputs.dtype, out.device)
    slots = count_slots(rows, None if offsets is None else experts, tiling.tokens)
    planes = inputs.unflatten(1, (-1, _PLANES.value)).transpose(1, 2).contiguous()
    if triton.knobs.runtime.interpret and planes.dtype == torch.bfloat16:
        planes = planes.float()  # the interpreter has no bf16 arithmetic
    offsets, bias = (each if each is None else each.contiguous() for each in (offsets, bias))
    launch(
        _packed_matmul_kernel,
        (slots * triton.cdiv(height, tiling.outputs),),
        out.device,
        *(planes, codes.contiguous().view(torch.uint32), scales.contiguous(), offsets, bias, out, rows),
        *(experts, height, width, tiling.tokens, tiling.outputs, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def has_tensor_memory(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (10, 11)


def _choose_tiling(rows: int, experts: int, height: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    if dtype == torch.float32:
        return _FP32_TILING
    # Routing is uneven, so a tile has room for twice an expert's share.
    tokens = min(rows, 2 * rows / experts)
    tilings = _TENSOR_MEMORY_TILINGS if has_tensor_memory(device) else _TILINGS
    tiling = next((each for each in tilings if tokens <= each.tokens), tilings[-1])
    if tiling is _TILINGS[0] and min(rows, experts) * triton.cdiv(height, tiling.outputs) < _FEW_PROGRAMS:
        return _NARROW_TILING
    return tiling
