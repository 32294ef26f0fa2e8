"""Conversions to and from block-scaled E4M3. They work on bytes, and so run on GPUs without FP8 as well."""

import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels import mxfp4_format
from posttrain_kernels.launch import launch
from posttrain_kernels.mxfp4_numerics import NAN_SCALE, TILE, code_values, scale_values, unpack_codes, widen
from posttrain_kernels.numerics import narrow

BLOCK = tl.constexpr(mxfp4_format.FP8_BLOCK)
_LIFT = tl.constexpr(mxfp4_format.FP8_LIFT)
_NAN = tl.constexpr(mxfp4_format.E4M3_NAN)
_CARRY = tl.constexpr(mxfp4_format.E4M3_CARRY)
_ROUNDER = tl.constexpr(mxfp4_format.ROUNDER)
_ROWS_PER_PROGRAM = 32


@triton.jit
def to_e4m3(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The bytes of fp32 values up to 448, rounded to nearest even, and where that was exact."""
    size = tl.abs(x)
    # The step is an eighth of the size's power of two, or of 2^-6. Beside 2^23 steps, fp32 has no finer digit.
    binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23).to(tl.float32, bitcast=True)
    rounded = size + binade * (_ROUNDER / 8) - binade * (_ROUNDER / 8)
    # fp16 has one more exponent bit, so a value / 2^8 has E4M3's bits in it, subnormals included.
    bits = (rounded * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> 7
    return (bits | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8), rounded == size


@triton.jit
def from_e4m3(data: tl.tensor) -> tl.tensor:
    data = data.to(tl.int32)
    bits = tl.where(data & 0x7F == _NAN, 0x7E00, ((data & 0x80) << 8) | ((data & 0x7F) << 7))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _locate(height: int, width: int, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows in a stack of matrices, which of them exist, and its column of blocks."""
    across, down = tl.cdiv(width, BLOCK), tl.cdiv(height, ROWS)
    band = tl.program_id(0) // across
    rows = tl.arange(0, ROWS) + band % down * ROWS
    return (band // down).to(tl.int64) * height + rows, rows < height, tl.program_id(0) % across


@triton.jit
def _strip(rows: tl.tensor, real: tl.tensor, column: int, width: int, PER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Offsets and mask for a column of blocks, in a tensor with one element for every PER values."""
    columns = tl.arange(0, BLOCK // PER) + column * (BLOCK // PER)
    length = width // TILE * (TILE // PER)  # written so that the compiler sees the alignment
    return rows[:, None] * length + columns[None, :], real[:, None] & (columns < length)[None, :]


@triton.jit
def _mxfp4_to_fp8_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    data: tl.tensor,
    block_scales: tl.tensor,
    lossy: tl.tensor,
    height: int,
    width: int,
) -> None:
    rows, real, column = _locate(height, width, BLOCK)
    offsets, inside = _strip(rows, real, column, width, 2)
    values = code_values(unpack_codes(tl.load(codes + offsets, mask=inside, other=0)))
    values = tl.reshape(values, [BLOCK, BLOCK // TILE, TILE])
    offsets, inside = _strip(rows, real, column, width, TILE)
    exponents = tl.load(scales + offsets, mask=inside, other=0).to(tl.int32)
    broken = exponents == NAN_SCALE
    counts = (tl.max(tl.abs(values), 2) > 0) & ~broken
    block_exponent = tl.maximum(tl.max(tl.where(counts, exponents, 0)) - _LIFT, 1)
    tl.store(block_scales + tl.program_id(0), scale_values(block_exponent))

    # The lower bound keeps a value from underflowing to a zero that would pass as exact.
    relative = tl.where(counts, tl.maximum(exponents - block_exponent, -64), 0)
    converted, exact = to_e4m3(values * scale_values(relative + 127)[:, :, None])
    converted = tl.reshape(tl.where(broken[:, :, None], _NAN, converted), [BLOCK, BLOCK])
    offsets, inside = _strip(rows, real, column, width, 1)
    tl.store(data + offsets, converted, mask=inside)
    tl.store(lossy, 1, mask=tl.min(exact.to(tl.int32)) == 0)


@triton.jit
def _round_rows_kernel(
    source: tl.tensor, data: tl.tensor, scales: tl.tensor, height: int, width: int, ROWS: tl.constexpr
) -> None:
    rows, real, column = _locate(height, width, ROWS)
    offsets, inside = _strip(rows, real, column, width, 1)
    x = widen(tl.load(source + offsets, mask=inside, other=0.0))
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    exponents = tl.maximum((peak + (_CARRY - (8 << 23))) >> 23, 1)
    tl.store(data + offsets, to_e4m3(x * scale_values(254 - exponents)[:, None])[0], mask=inside)
    exponents = tl.where(peak < 0x7F800000, exponents, NAN_SCALE)
    tl.store(scales + rows * tl.cdiv(width, BLOCK) + column, scale_values(exponents), mask=real)


@triton.jit
def _scale_rows_kernel(
    data: tl.tensor, scales: tl.tensor, out: tl.tensor, height: int, width: int, ROWS: tl.constexpr
) -> None:
    rows, real, column = _locate(height, width, ROWS)
    offsets, inside = _strip(rows, real, column, width, 1)
    factors = tl.load(scales + rows * tl.cdiv(width, BLOCK) + column, mask=real, other=0.0)
    values = from_e4m3(tl.load(data + offsets, mask=inside, other=0)) * factors[:, None]
    tl.store(out + offsets, narrow(values, out.dtype.element_ty), mask=inside)


def from_mxfp4(codes: Tensor, scales: Tensor, data: Tensor, block_scales: Tensor, lossy: Tensor) -> None:
    """Fills the bytes `data` [..., N, K] and fp32 `block_scales`, and sets the scalar `lossy` if a value is rounded."""
    tensors = codes, scales, data, block_scales, lossy
    grid = (block_scales.numel(),)
    launch(_mxfp4_to_fp8_kernel, grid, data.device, *tensors, *data.shape[-2:], num_warps=16)


def round_rows(source: Tensor, data: Tensor, scales: Tensor) -> None:
    """From `source` [M, K] to the bytes `data` [M, K] and fp32 `scales` [M, ceil(K / 128)]."""
    _over_rows(_round_rows_kernel, source, data, scales)


def scale_rows(data: Tensor, scales: Tensor, out: Tensor) -> None:
    """The reverse of `round_rows`."""
    _over_rows(_scale_rows_kernel, data, scales, out)


def _over_rows(kernel: triton.JITFunction, first: Tensor, *rest: Tensor) -> None:
    height, width = first.shape
    grid = (triton.cdiv(height, _ROWS_PER_PROGRAM) * triton.cdiv(width, BLOCK.value),)
    launch(kernel, grid, first.device, first, *rest, height, width, ROWS=_ROWS_PER_PROGRAM)
