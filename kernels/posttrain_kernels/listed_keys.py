"""Matmuls in which each query has its own list of a table's rows, which are read where they lie.

Lists are `(rows, first, end)`: query q has `rows[first[q] : end[q]]`. A query's heads are the matmul's other side, so
a key is loaded once for all of them. Products add up in fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch

Lists = tuple[Tensor, Tensor, Tensor]

_KEYS = 64
_MOST_HEADS, _MOST_VALUES = 64, 64
_SMALLEST_PRODUCT = 16
_REGISTERS = 128  # left to itself, the assembler takes 64 on sm_100, and spills


@triton.jit
def _listed(rows: tl.tensor, first: tl.tensor, end: tl.tensor, query: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The rows in these columns of a query's list, and -1 past its end."""
    slots = tl.load(first + query) + columns
    return tl.load(rows + slots, mask=slots < tl.load(end + query), other=-1).to(tl.int64)


@triton.jit
def _tile(
    matrix: tl.tensor, rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into a contiguous matrix, and which of them are inside it."""
    return matrix + rows[:, None] * width + columns[None, :], is_row[:, None] & (columns < width)[None, :]


@triton.jit
def _dots_kernel(
    x: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    out: tl.tensor,
    width: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    query, columns, heads = _place(tl.cdiv(width, KEYS), KEYS, HEAD_BLOCK)
    listed = _listed(rows, first, end, query, columns)
    total = tl.zeros([HEAD_BLOCK, KEYS], tl.float32)
    for start in range(0, SIZE, VALUES):
        values = start + tl.arange(0, VALUES)
        own, is_own = _tile(x, query * HEADS + heads, heads < HEADS, values, SIZE)
        keys, is_key = _tile(table, listed, listed >= 0, values, SIZE)
        total = tl.dot(tl.load(own, is_own, 0.0), tl.trans(tl.load(keys, is_key, 0.0)), total, input_precision="ieee")
    target, is_inside = _tile(out, query * HEADS + heads, heads < HEADS, columns, width)
    tl.store(target, total, is_inside)


@triton.jit
def _mix_kernel(
    weights: tl.tensor,
    query_stride: int,
    table: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    out: tl.tensor,
    width: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    query, values, heads = _place(tl.cdiv(SIZE, VALUES), VALUES, HEAD_BLOCK)
    total = tl.zeros([HEAD_BLOCK, VALUES], tl.float32)
    for start in range(0, (tl.load(end + query) - tl.load(first + query)).to(tl.int32), KEYS):
        columns = start + tl.arange(0, KEYS)
        listed = _listed(rows, first, end, query, columns)
        own, is_own = _tile(weights + query * query_stride, heads, heads < HEADS, columns, width)
        keys, is_key = _tile(table, listed, listed >= 0, values, SIZE)
        total = tl.dot(tl.load(own, is_own, 0.0), tl.load(keys, is_key, 0.0), total, input_precision="ieee")
    target, is_inside = _tile(out, query * HEADS + heads, heads < HEADS, values, SIZE)
    tl.store(target, total, is_inside)


@triton.jit
def _add_to_rows_kernel(
    weights: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    table: tl.tensor,
    width: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    query, columns, values = _place(tl.cdiv(width, KEYS), KEYS, VALUES)
    total = tl.zeros([KEYS, VALUES], tl.float32)
    for start in range(0, HEADS, HEAD_BLOCK):
        heads = start + tl.arange(0, HEAD_BLOCK)
        factors, is_factor = _tile(weights, query * HEADS + heads, heads < HEADS, columns, width)
        own, is_own = _tile(x, query * HEADS + heads, heads < HEADS, values, SIZE)
        total = tl.dot(
            tl.trans(tl.load(factors, is_factor, 0.0)), tl.load(own, is_own, 0.0), total, input_precision="ieee"
        )
    listed = _listed(rows, first, end, query, columns)
    target, is_inside = _tile(table, listed, listed >= 0, values, SIZE)
    tl.atomic_add(target, total, is_inside, sem="relaxed")


@triton.jit
def _place(blocks: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's query, and its indices along two further axes. A query's programs are neighbours."""
    program = tl.program_id(0)
    along_first = program % blocks * FIRST + tl.arange(0, FIRST)
    return (program // blocks).to(tl.int64), along_first, tl.program_id(1) * SECOND + tl.arange(0, SECOND)


def dots(x: Tensor, table: Tensor, lists: Lists, width: int) -> Tensor:
    """fp32 [queries, heads, width]: x [queries, heads, D] times each listed row, and 0 past a list's end."""
    (count, heads, _), sizes = x.shape, _sizes(*x.shape[1:])
    out = x.new_empty((count, heads, width), dtype=torch.float32)
    grid = count * triton.cdiv(width, _KEYS), triton.cdiv(heads, sizes["HEAD_BLOCK"])
    launch(_dots_kernel, grid, x.device, x.contiguous(), table.to(x.dtype), *lists, out, width, **sizes)
    return out


def mix(weights: Tensor, table: Tensor, lists: Lists) -> Tensor:
    """fp32 [queries, heads, D]: the sum of the listed rows, by weights [queries, heads, width]."""
    (count, heads, width), size = weights.shape, table.shape[1]
    weights, sizes = weights if weights[0].is_contiguous() else weights.contiguous(), _sizes(heads, size)
    out = weights.new_empty((count, heads, size), dtype=torch.float32)
    grid = count * triton.cdiv(size, sizes["VALUES"]), triton.cdiv(heads, sizes["HEAD_BLOCK"])
    operands = weights, weights.stride(0), table.to(weights.dtype)
    launch(_mix_kernel, grid, weights.device, *operands, *lists, out, width, **sizes, maxnreg=_REGISTERS)
    return out


def add_to_rows(table: Tensor, weights: Tensor, x: Tensor, lists: Lists) -> None:
    """Add `weights[q].T @ x[q]` to each query's listed rows of the contiguous fp32 `table`, in no fixed order."""
    (count, _, width), sizes = weights.shape, _sizes(*x.shape[1:])
    grid = count * triton.cdiv(width, _KEYS), triton.cdiv(x.shape[2], sizes["VALUES"])
    launch(_add_to_rows_kernel, grid, x.device, weights.contiguous(), x.contiguous(), *lists, table, width, **sizes)


def _sizes(heads: int, size: int) -> dict[str, int]:
    head_block, values = (
        min(most, max(_SMALLEST_PRODUCT, triton.next_power_of_2(count)))
        for count, most in ((heads, _MOST_HEADS), (size, _MOST_VALUES))
    )
    return {"HEADS": heads, "SIZE": size, "HEAD_BLOCK": head_block, "KEYS": _KEYS, "VALUES": values}
