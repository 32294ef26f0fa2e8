"""Quantizing to MXFP4 and back, in one pass over memory.

Every tensor is contiguous and seen as [groups, width, inner], with a tile along the middle axis: the width is 32 for
values, 16 for packed codes and 1 for scales. Kernels get None for an `inner` of 1, which is
the case of tiles along the last axis.
"""

import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels import mxfp4_format
from posttrain_kernels.launch import launch
from posttrain_kernels.mxfp4_numerics import (
    TILE,
    decode_tiles,
    encode_tiles,
    narrow_exact,
    pack_codes,
    round_tiles,
    unpack_codes,
    widen,
)

_TILES_PER_PROGRAM = 128
_WARPS = 4


@triton.jit
def _offsets(tiles: tl.tensor, inner: int | None, WIDTH: tl.constexpr) -> tl.tensor:
    if inner is None:
        return tiles[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    else:
        first = tiles // inner * inner * WIDTH + tiles % inner
        return first[:, None] + tl.arange(0, WIDTH).to(tl.int64)[None, :] * inner


@triton.jit
def _quantize_kernel(
    source: tl.tensor,
    codes_out: tl.tensor,
    scales_out: tl.tensor,
    values_out: tl.tensor,
    count: tl.int64,
    inner: int | None,
    CARRY: tl.constexpr,
    LIMIT: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    tiles = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)
    inside = tiles < count
    offsets = _offsets(tiles, inner, TILE)
    x = widen(tl.load(source + offsets, mask=inside[:, None], other=0.0))
    if values_out is not None:
        values = narrow_exact(round_tiles(x, CARRY, LIMIT), values_out.dtype.element_ty)
        tl.store(values_out + offsets, values, mask=inside[:, None])
    else:
        codes, scales = encode_tiles(x, CARRY, LIMIT)
        tl.store(codes_out + _offsets(tiles, inner, TILE // 2), pack_codes(codes), mask=inside[:, None])
        tl.store(scales_out + tiles, scales.to(tl.uint8), mask=inside)


@triton.jit
def _dequantize_kernel(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, count: tl.int64, inner: int | None, TILES: tl.constexpr
) -> None:
    tiles = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)
    inside = tiles < count
    packed = tl.load(codes + _offsets(tiles, inner, TILE // 2), mask=inside[:, None], other=0)
    values = decode_tiles(unpack_codes(packed), tl.load(scales + tiles, mask=inside, other=0))
    tl.store(out + _offsets(tiles, inner, TILE), narrow_exact(values, out.dtype.element_ty), mask=inside[:, None])


def encode(x: Tensor, codes: Tensor, scales: Tensor, rule: str) -> None:
    _over_tiles(_quantize_kernel, x, codes, scales, None, **_rounding(x, rule))


def round_to_grid(x: Tensor, out: Tensor, rule: str) -> None:
    _over_tiles(_quantize_kernel, x, None, None, out, **_rounding(x, rule))


def decode(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _over_tiles(_dequantize_kernel, codes, scales, out)


def _rounding(x: Tensor, rule: str) -> dict[str, float]:
    return {"CARRY": mxfp4_format.CARRY[rule], "LIMIT": mxfp4_format.LIMIT[x.dtype]}


def _over_tiles(kernel: triton.JITFunction, first: Tensor, *rest: Tensor | None, **constants: float) -> None:
    groups, _, inner = first.shape
    count = groups * inner
    launch(
        kernel,
        (triton.cdiv(count, _TILES_PER_PROGRAM),),
        first.device,
        *(first, *rest, count, inner if inner > 1 else None),
        **constants,
        TILES=_TILES_PER_PROGRAM,
        num_warps=_WARPS,
    )
