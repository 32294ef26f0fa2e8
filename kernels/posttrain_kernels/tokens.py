"""The row steps of the token losses, one program per token. `posttrain.losses.tokens.rows` states their contracts."""

import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch
from posttrain_kernels.logits import Logits, Others
from posttrain_kernels.softmax import (
    BANNED,
    ROW_SHAPE,
    advance_lanes,
    empty_lanes,
    gradient_scale,
    load_logits,
    logit_arguments,
    merge_lanes,
    store_gradient,
    tile_columns,
)


@triton.jit
def _others_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    gain: float,
    cap: float | None,
    chosen: tl.tensor,
    own_out: tl.tensor,
    peak_out: tl.tensor,
    total_out: tl.tensor,
    entropy_out: tl.tensor,
    vocab: int,
    stride: int,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * stride
    column = tl.load(chosen + row).to(tl.int32)
    tile = tile_columns(DEPTH, LANES)

    peaks, totals, moments = empty_lanes(LANES)
    for start in range(0, vocab, DEPTH * LANES):
        x = load_logits(products, bias, gain, cap, start + tile, vocab, stride)
        peaks, totals, moments = advance_lanes(peaks, totals, moments, tl.where(start + tile == column, BANNED, x))
    peak, total, entropy = merge_lanes(peaks, totals, moments)
    tl.store(own_out + row, load_logits(products, bias, gain, cap, column, vocab, stride))
    tl.store(peak_out + row, peak)
    tl.store(total_out + row, total)
    tl.store(entropy_out + row, entropy)


@triton.jit
def _token_gradient_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    gain: float,
    cap: float | None,
    chosen: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    row_weight: tl.tensor,
    grad: tl.tensor,
    grad_scale_out: tl.tensor,
    vocab: int,
    stride: int,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * stride
    grad += row * stride
    column = tl.load(chosen + row).to(tl.int32)
    peak = tl.load(peaks + row)
    weight = tl.load(row_weight + row)
    grad_scale = gradient_scale(tl.abs(weight))
    tl.store(grad_scale_out + row, grad_scale)
    weight /= grad_scale
    norm = weight / tl.load(totals + row)
    tile = tile_columns(DEPTH, LANES)

    for start in range(0, vocab, DEPTH * LANES):
        columns = start + tile
        x = load_logits(products, bias, gain, cap, columns, vocab, stride)
        # Only the chosen logit can be above the peak.
        g = tl.where(columns == column, -weight, tl.exp(tl.minimum(x - peak, 0.0)) * norm)
        store_gradient(grad, g, x, cap, start, tile, vocab, stride)


def score_others(logits: Logits, chosen: Tensor, *, for_gradient: bool) -> Others:
    rows, vocab = logits.products.shape
    others = Others(*(logits.products.new_empty(rows) for _ in Others._fields))
    buffers = *logit_arguments(logits), chosen, *others
    launch(_others_kernel, (rows,), chosen.device, *buffers, vocab, logits.products.stride(0), **ROW_SHAPE)
    return others


def write_gradient(logits: Logits, chosen: Tensor, others: Others, weight: Tensor, grad: Tensor) -> Tensor:
    rows, vocab = logits.products.shape
    grad_scale = weight.new_empty(rows)
    buffers = *logit_arguments(logits), chosen, others.peak, others.total, weight, grad, grad_scale
    launch(_token_gradient_kernel, (rows,), grad.device, *buffers, vocab, grad.stride(0), **ROW_SHAPE)
    return grad_scale
