"""Attention of single tokens over keys and values that lie in pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch
from posttrain_kernels.numerics import narrow, tanh

_BELOW_ALL = tl.constexpr(-1e30)
_LEAST_SIDE = 16  # of an operand of tl.dot


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN:
        return tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(left, right)


@triton.jit(do_not_specialize=["table_stride"])
def _paged_attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    token_stride: int,
    head_stride: int,
    table_stride: int,
    scale: float,
    softcap: float | None,
    window: int | None,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """One program serves the query heads of one token that share a key head, so it reads each key once."""
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.program_id(2) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    heads, real = key_head * GROUP + members, members < GROUP
    key_lanes, value_lanes = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    own = query + token * token_stride + heads[:, None] * head_stride + key_lanes
    queries = tl.load(own, mask=real[:, None] & (key_lanes < KEY_SIZE), other=0.0)

    position = tl.load(positions + token).to(tl.int32)
    pages = table + tl.load(rows + token) * table_stride
    first = 0
    if window is not None:
        first = tl.maximum(position + 1 - window, 0)
    peak, total = tl.full([HEAD_BLOCK], _BELOW_ALL, tl.float32), tl.zeros([HEAD_BLOCK], tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + heads, mask=real, other=0.0).to(tl.float32))
        total += 1.0
    mixed = tl.zeros([HEAD_BLOCK, VALUE_BLOCK], tl.float32)

    offsets = tl.arange(0, TOKEN_BLOCK)
    for start in range(first // TOKEN_BLOCK * TOKEN_BLOCK, position + 1, TOKEN_BLOCK):
        seen = (start + offsets >= first) & (start + offsets <= position)
        base = (tl.load(pages + start // PAGE) * PAGE + start % PAGE) * KEY_HEADS + key_head
        entries = offsets[:, None] * KEY_HEADS
        block = keys + base * KEY_SIZE + (entries * KEY_SIZE + key_lanes)
        block = tl.load(block, mask=seen[:, None] & (key_lanes < KEY_SIZE), other=0.0)
        scores = _product(queries, tl.trans(block), WIDEN) * scale
        if softcap is not None:
            scores = softcap * tanh(scores / softcap)
        scores = tl.where(seen[None, :], scores, _BELOW_ALL)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        payload = values + base * VALUE_SIZE + (entries * VALUE_SIZE + value_lanes)
        payload = tl.load(payload, mask=seen[:, None] & (value_lanes < VALUE_SIZE), other=0.0)
        mixed = mixed * decay[:, None] + _product(narrow(weights, values.dtype.element_ty), payload, WIDEN)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    place = output + (token * KEY_HEADS * GROUP + heads[:, None]) * VALUE_SIZE + value_lanes
    result = narrow(mixed / total[:, None], output.dtype.element_ty)
    tl.store(place, result, mask=real[:, None] & (value_lanes < VALUE_SIZE))


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    page: int,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[tokens, heads, value size], where token t sees positions up to `positions[t]` of the row `rows[t]`.

    `query` is [tokens, heads, size]. `keys` and `values` are contiguous [pages * page, key heads, size], and the
    int64 `table` [rows, width] lists each row's pages. `page` is a multiple of 64. Nothing is read back to the host.
    """
    query = query if query.stride(2) == 1 else query.contiguous()
    (tokens, heads, key_size), (_, key_heads, value_size) = query.shape, values.shape
    output = query.new_empty((tokens, heads, value_size))
    key_block, value_block = (max(triton.next_power_of_2(size), _LEAST_SIDE) for size in (key_size, value_size))
    wide, widest = query.dtype == torch.float32, max(key_block, value_block)
    launch(
        _paged_attention_kernel,
        (tokens, key_heads, triton.cdiv(heads // key_heads, _LEAST_SIDE)),
        query.device,
        *(query, keys, values, output, table, rows, positions, sinks),
        *(query.stride(0), query.stride(1), table.stride(0)),
        *(float(scale), None if softcap is None else float(softcap), window),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        PAGE=page,
        HEAD_BLOCK=_LEAST_SIDE,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        TOKEN_BLOCK=16 if wide or widest > 256 else 64 if widest <= 128 else 32,
        WIDEN=wide or triton.knobs.runtime.interpret,  # the interpreter cannot multiply bf16
        num_warps=4 if widest <= 128 else 8,
        num_stages=2,
    )
    return output
