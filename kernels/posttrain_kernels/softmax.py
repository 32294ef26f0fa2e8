"""Device functions for reading a row of logits, keeping its softmax statistics and writing its gradient.

A row is read in [DEPTH, LANES] tiles. Each lane keeps its own running peak and sums, so the loop needs no
reduction across threads; `merge_lanes` does that once.
"""

import triton
import triton.language as tl

from posttrain_kernels import logits
from posttrain_kernels.numerics import narrow, tanh

BANNED = tl.constexpr(logits.BANNED)
_BELOW_ALL = tl.constexpr(-1e30)

# Each thread loads four consecutive columns, DEPTH times: 32 KiB in flight per program. Without a stated
# limit on registers, the assembler spills some to fit one more program.
ROW_SHAPE = {"DEPTH": 4, "LANES": 1024, "num_warps": 8, "maxnreg": 168, "enable_fp_fusion": False}

_GRAD_RANGE = tl.constexpr(logits.GRAD_RANGE)


@triton.jit
def tile_columns(DEPTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    return tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def load_logits(
    row: tl.tensor,
    bias: tl.tensor,
    gain: float,
    cap: float | None,
    columns: tl.tensor,
    vocab: int,
    stride: int,
) -> tl.tensor:
    """`gain * (row + bias)`, then `cap * tanh` of that if there is a cap. Columns past `vocab` come out banned."""
    # Masking by the aligned stride keeps the loads vectorised for any vocabulary size.
    x = tl.load(row + columns, mask=columns < stride, other=0.0)
    x = tl.where(columns < vocab, x, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, mask=columns < vocab, other=0.0)
    x *= gain
    if cap is not None:
        x = cap * tanh(x)
    return tl.where(columns < vocab, x, BANNED)


@triton.jit
def empty_lanes(LANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Per lane: the peak, the sum of exp(x - peak), and the sum of exp(x - peak) * (x - peak)."""
    return tl.full([LANES], _BELOW_ALL, tl.float32), tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)


@triton.jit
def advance_lanes(peak: tl.tensor, total: tl.tensor, moment: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Take in one tile. A NaN reaches `total` even though the maximum drops it."""
    new_peak = tl.maximum(peak, tl.max(x, axis=0))
    drop = peak - new_peak
    decay = tl.exp(drop)
    centred = x - new_peak[None, :]
    mass = tl.exp(centred)
    return new_peak, total * decay + tl.sum(mass, 0), (moment + total * drop) * decay + tl.sum(mass * centred, 0)


@triton.jit
def merge_lanes(peak: tl.tensor, total: tl.tensor, moment: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row's peak, its sum of exp(x - peak), and its entropy."""
    row_peak = tl.max(peak, 0)
    drop = peak - row_peak
    decay = tl.exp(drop)
    row_total = tl.sum(total * decay, 0)
    return row_peak, row_total, tl.log(row_total) - tl.sum((moment + total * drop) * decay, 0) / row_total


@triton.jit
def row_softmax(
    row: tl.tensor,
    bias: tl.tensor,
    gain: float,
    cap: float | None,
    vocab: int,
    stride: int,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One sweep, for what `merge_lanes` returns."""
    tile = tile_columns(DEPTH, LANES)
    peaks, totals, moments = empty_lanes(LANES)
    for start in range(0, vocab, DEPTH * LANES):
        x = load_logits(row, bias, gain, cap, start + tile, vocab, stride)
        peaks, totals, moments = advance_lanes(peaks, totals, moments, x)
    return merge_lanes(peaks, totals, moments)


@triton.jit
def gradient_scale(bound: tl.tensor) -> tl.tensor:
    """What to divide a row by whose entries are within twice `bound`.

    It is a power of two, which the caller can fold into 16-bit hidden states without rounding them.
    """
    exponent = (tl.maximum(bound, 1e-30).to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True) * (1.0 / _GRAD_RANGE)


@triton.jit
def store_gradient(
    row: tl.tensor, g: tl.tensor, x: tl.tensor, cap: float | None, start: int, tile: tl.tensor, vocab: int, stride: int
) -> None:
    """Store `g`, the gradient for a tile of logits `x`, as it is before their cap."""
    columns = start + tile  # formed here, because Triton drops the hint below if it is put on an argument
    if cap is not None:
        squashed = tl.where(columns < vocab, x, 0.0) / cap
        g *= 1.0 - squashed * squashed
    # Four columns a thread, as in the loads: a wider store would shuffle the tile through shared memory.
    columns = tl.max_contiguous(columns, [1, 4])
    tl.store(row + columns, narrow(g, row.dtype.element_ty), mask=columns < stride)


def logit_arguments(source: logits.Logits) -> tuple[object, ...]:
    """The buffer, bias, gain and cap that `load_logits` takes."""
    if source.softcap is None:
        return source.products, source.bias, source.scale / source.temperature, None
    return source.products, source.bias, source.scale / source.softcap, source.softcap / source.temperature
