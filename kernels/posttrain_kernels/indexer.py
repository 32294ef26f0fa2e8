"""The indexer's rotation and scores. Both add in the same order as their torch counterparts, to give the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch
from posttrain_kernels.mxfp4_numerics import TILE, decode_tiles, unpack_codes, widen
from posttrain_kernels.numerics import narrow

_ROTATED_PER_PROGRAM = 2048
# A program decodes this many key values once, and scores them for this many queries.
_KEY_VALUES_PER_PROGRAM = 128 * 128
_QUERIES_PER_PROGRAM = 32
_SCORE_OPTIONS = {"num_warps": 8, "num_stages": 2, "enable_fp_fusion": False}
_SMALLEST_PRODUCT = 16


@triton.jit
def _hadamard_kernel(
    source: tl.tensor, out: tl.tensor, rows: int, scale: float, STAGES: tl.constexpr, ROWS: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = 1 << STAGES
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = widen(tl.load(source + offsets, mask=row < rows, other=0.0))
    for _ in tl.static_range(STAGES):
        # Each stage works on the index's lowest bit and moves it to the top, so all end where they began.
        even, odd = tl.split(tl.reshape(x, [ROWS, WIDTH // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), [ROWS, WIDTH])
    tl.store(out + offsets, narrow(x * scale, out.dtype.element_ty), mask=row < rows)


@triton.jit
def _sum_heads(terms: tl.tensor, HALVINGS: tl.constexpr) -> tl.tensor:
    """[keys, heads] to [keys], by adding the upper half of the heads to the lower until one is left."""
    for _ in tl.static_range(HALVINGS):
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], 2, terms.shape[1] // 2]), 1)
    return tl.reshape(terms, [terms.shape[0]])


@triton.jit(do_not_specialize=["query_count", "key_count"])
def _scores_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    visible: tl.tensor,
    codes: tl.tensor,
    codes_batch_stride: int,
    codes_stride: int,
    scales: tl.tensor,
    scales_batch_stride: int,
    scales_stride: int,
    out: tl.tensor,
    query_count: int,
    key_count: int,
    width: int,
    HEADS: tl.constexpr,
    HALVINGS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    key_blocks, query_blocks = tl.cdiv(width, KEYS), tl.cdiv(query_count, QUERIES)
    program = tl.program_id(0)
    first_key = program % key_blocks * KEYS
    first_query = program // key_blocks % query_blocks * QUERIES
    batch = (program // key_blocks // query_blocks).to(tl.int64)
    first_row = batch * query_count + first_query
    row_count = tl.minimum(QUERIES, query_count - first_query)
    columns = first_key + tl.arange(0, KEYS)

    rows = tl.arange(0, QUERIES)
    if first_key >= tl.max(tl.load(visible + first_row + rows, mask=rows < row_count, other=0), 0):
        for step in range(row_count):
            hidden = narrow(tl.full([KEYS], float("-inf"), tl.float32), out.dtype.element_ty)
            tl.store(out + (first_row + step) * width + columns, hidden, mask=columns < width)
    else:
        key, stored = columns.to(tl.int64)[:, None], (columns < key_count)[:, None]
        codes += batch * codes_batch_stride
        if scales is None:
            keys = widen(tl.load(codes + key * codes_stride + tl.arange(0, DIM)[None, :], mask=stored, other=0.0))
        else:
            scales += batch * scales_batch_stride
            pairs = tl.load(codes + key * codes_stride + tl.arange(0, DIM // 2)[None, :], mask=stored, other=0)
            powers = tl.load(scales + key * scales_stride + tl.arange(0, DIM // TILE)[None, :], mask=stored, other=0)
            tiles = tl.reshape(unpack_codes(pairs), [KEYS * DIM // TILE, TILE])
            keys = tl.reshape(decode_tiles(tiles, tl.reshape(powers, [KEYS * DIM // TILE])), [KEYS, DIM])
        keys = keys.to(queries.dtype.element_ty)

        head = tl.arange(0, 1 << HALVINGS)
        offsets = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
        for step in range(row_count):
            row = first_row + step
            query = tl.load(queries + row * (HEADS * DIM) + offsets, mask=(head < HEADS)[:, None], other=0.0)
            weight = tl.load(weights + row * HEADS + head, mask=head < HEADS, other=0.0)
            products = tl.maximum(tl.dot(keys, tl.trans(query)), 0.0, propagate_nan=tl.PropagateNan.ALL)
            scores = _sum_heads(products * weight[None, :], HALVINGS)
            scores = tl.where(columns < tl.load(visible + row), scores, float("-inf"))
            tl.store(out + row * width + columns, narrow(scores, out.dtype.element_ty), mask=columns < width)


def hadamard(x: Tensor, out: Tensor) -> None:
    """Both are contiguous [rows, width]."""
    rows, width = x.shape
    height = max(1, _ROTATED_PER_PROGRAM // width)
    grid = (triton.cdiv(rows, height),)
    launch(_hadamard_kernel, grid, x.device, x, out, rows, width**-0.5, STAGES=width.bit_length() - 1, ROWS=height)


def score(queries: Tensor, codes: Tensor, scales: Tensor | None, weights: Tensor, visible: Tensor, out: Tensor) -> None:
    """Fill contiguous `out` [B, S, at least T]. `queries` hold MXFP4 values, and no `visible` count exceeds T.

    Without `scales`, `codes` are the keys themselves, and they and the queries are any bf16 values.
    """
    batch, count, heads, dim = queries.shape
    # MXFP4 values are exact in bf16, but the interpreter cannot multiply that.
    queries = queries.to(torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16)
    codes = codes if codes.stride(2) == 1 else codes.contiguous()
    scales = scales if scales is None or scales.stride(2) == 1 else scales.contiguous()
    halvings = (max(heads, _SMALLEST_PRODUCT) - 1).bit_length()
    keys = _KEY_VALUES_PER_PROGRAM // max(dim, 128)
    grid = (batch * triton.cdiv(count, _QUERIES_PER_PROGRAM) * triton.cdiv(out.shape[2], keys),)
    launch(
        _scores_kernel,
        grid,
        out.device,
        *(each.contiguous() for each in (queries, weights, visible)),
        *(codes, *codes.stride()[:2], scales, *((0, 0) if scales is None else scales.stride()[:2])),
        *(out, count, codes.shape[1], out.shape[2]),
        HEADS=heads,
        HALVINGS=halvings,
        DIM=dim,
        KEYS=keys,
        QUERIES=_QUERIES_PER_PROGRAM,
        **_SCORE_OPTIONS,
    )
