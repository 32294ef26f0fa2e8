"""Attention in which each query has its own list of keys. All heads share a key, and a key is its own value.

It takes a block of queries at a time, with all their keys, and the backward pass forms the weights again. So nothing
is kept for a pair of a query and a key, and a key that is on no list of a block is not read.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from posttrain import matmul
from posttrain.backend import use_triton
from posttrain.data.packing import Integers
from posttrain.prefetch import to_device

# Scores and gathered values in one block.
CPU_BLOCK_VALUES = 1 << 21
ACCELERATOR_BLOCK_VALUES = 1 << 26
# On a CPU, taller blocks leave the cache, and spend more on keys outside the window than they save in calls.
_CPU_BLOCK_QUERIES = 128
# A block's lists are read as one while that is at most this many times as long as the longest of them.
_MOST_WASTE_TORCH, _MOST_WASTE_TRITON = 3, 1.5
# On a CPU, to copy a key for one query and add up its gradient takes as long as this many heads take for a key.
_HEADS_PER_COPY = 16
_NEGATIVE_INFINITY_BITS = -(1 << 23)
_ALIGNMENT = 16  # cuBLAS and the kernels load rows of such lengths as vectors


class KeyLists:
    """Query t reads the rows `rows[first[t] : first[t] + count[t]]` of a table. Lists may overlap.

    All of `rows` must be in the table, also where no list covers them. The bounds are on the host too, so that no
    choice of a shape waits for the device.
    """

    def __init__(self, rows: Tensor, first: Integers, count: Integers) -> None:
        self.rows, self.first, self.count = rows, first, count
        self.bounds = to_device(torch.from_numpy(np.stack([first, first + count])), rows.device)
        self.longest = int(count.max())

    def padded(self, queries: slice | Tensor, width: int) -> tuple[Tensor, Tensor]:
        """[queries, width] each: the rows, and where they are only padding, which repeats a list's last row."""
        first, end = self.bounds[:, queries, None]
        slots = first + torch.arange(width, device=first.device)
        is_padding = slots >= end
        return self.rows.take(slots.clamp_max_((end - 1).clamp_min(0))), is_padding


class Keys(NamedTuple):
    table: Tensor  # [rows, D]
    lists: KeyLists


def has_values(tensor: Tensor) -> bool:
    """Meta and fake tensors have none."""
    return tensor.untyped_storage().device.type != "meta"


def attend(queries: Tensor, keys: Sequence[Keys], sinks: Tensor, scale: float, dropout: float = 0.0) -> Tensor:
    """[T, heads, D], like the queries. One softmax covers all of `keys` and the head's sink, which has no value."""
    tables = [table.to(queries.dtype).contiguous() for table, _ in keys]
    return _Attend.apply([lists for _, lists in keys], scale, dropout, queries, sinks, *tables)


@torch.no_grad()
def weights_on_last(queries: Tensor, keys: Sequence[Keys], sinks: Tensor, scale: float, part: slice) -> Tensor:
    """[queries in `part`, longest list]: the weights of the last of `keys`, summed over heads, in the lists' order."""
    keys = [Keys(table.to(queries.dtype).contiguous(), lists) for table, lists in keys]
    out = queries.new_zeros((part.stop - part.start, keys[-1].lists.longest), dtype=torch.float32)
    for block, readers in _blocks(queries, keys, part, last_in_order=True):
        if len(keys) - 1 in readers:
            dots = [reader.dots(_operand(queries[block])) for reader in readers.values()]
            weights = _softmax(dots, readers, sinks, scale)[-2][..., : out.shape[1]]
            out[block.start - part.start : block.stop - part.start, : weights.shape[2]] = weights.sum(1)
    return out


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lists: list[KeyLists], scale: float, dropout: float, queries: Tensor, sinks: Tensor, *tables: Tensor
    ) -> Tensor:
        ctx.save_for_backward(queries, sinks, *tables)
        ctx.lists, ctx.scale, ctx.dropout = lists, scale, _Dropout(dropout, queries)
        out = queries.new_empty(queries.shape)
        for block, readers in _blocks(queries, list(map(Keys, tables, lists))):
            own = _operand(queries[block])
            *parts, _ = _softmax([reader.dots(own) for reader in readers.values()], readers, sinks, scale)
            pairs = zip(readers.values(), parts, strict=True)
            out[block] = _total([reader.mix(ctx.dropout(weights).to(own.dtype)) for reader, weights in pairs])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, sinks, *tables = ctx.saved_tensors
        heads, d_queries = queries.shape[1], queries.new_empty(queries.shape)
        d_sinks, *d_tables = (torch.zeros_like(tensor, dtype=_wide(queries)) for tensor in (sinks, *tables))
        ctx.dropout.rewind()
        for block, readers in _blocks(queries, list(map(Keys, tables, ctx.lists))):
            # As further heads, the output's gradient shares each read of a key and each write of its gradient.
            both = _operand(torch.cat([queries[block], d_out[block]], 1))
            dots = [reader.dots(both) for reader in readers.values()]
            *parts, on_sinks = _softmax([own[:, :heads] for own in dots], readers, sinks, ctx.scale)
            kept = [ctx.dropout(weights) for weights in parts]
            d_scores = [
                torch.mul(own[:, heads:], used, out=own[:, :heads]) for own, used in zip(dots, kept, strict=True)
            ]
            mean = _total([own.sum(2, keepdim=True) for own in d_scores])
            d_sinks -= (on_sinks * mean).sum((0, 2))
            terms = []
            for (index, reader), own, weights, used in zip(readers.items(), dots, parts, kept, strict=True):
                own[:, :heads].addcmul_(weights, mean, value=-1).mul_(ctx.scale)
                own[:, heads:] = used
                factors = own.to(both.dtype)
                terms.append(reader.mix(factors[:, :heads]))
                reader.add_gradient(d_tables[index], factors, both)
            d_queries[block] = _total(terms)
        return None, None, None, d_queries, d_sinks.to(sinks.dtype), *(grad.to(queries.dtype) for grad in d_tables)


class _Dropout:
    """Drops the same weights once more after `rewind`."""

    def __init__(self, rate: float, like: Tensor) -> None:
        self._rate, self._generator = rate, None
        if rate and has_values(like):
            self._generator = torch.Generator(like.device).manual_seed(int(torch.randint(1 << 62, ())))

    def rewind(self) -> None:
        if self._generator is not None:
            self._generator.manual_seed(self._generator.initial_seed())

    def __call__(self, weights: Tensor) -> Tensor:
        if self._generator is None:
            return weights
        dropped = torch.rand(weights.shape, generator=self._generator, device=weights.device) < self._rate
        return (weights / (1 - self._rate)).masked_fill_(dropped, 0)


class _SharedReader:
    """For lists that mostly overlap: the block's queries all multiply with one copy of their keys.

    With x [queries, heads, D] and weights [queries, heads, width], a reader gives `x @ keys.T` and `weights @ keys`,
    and adds `weights.T @ x` to the keys' rows of a table. `hidden` [queries, width] marks keys that are not on a list.
    """

    def __init__(self, table: Tensor, rows: Tensor, hidden: Tensor) -> None:
        self._rows, self.hidden = rows.long(), hidden
        self._keys = _operand(table.index_select(0, self._rows))

    def dots(self, x: Tensor) -> Tensor:
        return _mm(x.flatten(0, 1), self._keys.T).unflatten(0, x.shape[:2])

    def mix(self, weights: Tensor) -> Tensor:
        return _mm(weights.flatten(0, 1), self._keys).unflatten(0, weights.shape[:2])

    def add_gradient(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        total.index_add_(0, self._rows, _mm(weights.flatten(0, 1).T, x.flatten(0, 1)))


class _GatheringReader:
    """Each query gets a copy of its own keys."""

    def __init__(self, table: Tensor, rows: Tensor, hidden: Tensor) -> None:
        self._rows, self.hidden = rows.flatten().long(), hidden
        self._keys = table.index_select(0, self._rows).unflatten(0, rows.shape).to(_wide(table))

    def dots(self, x: Tensor) -> Tensor:
        return x.to(self._keys.dtype) @ self._keys.mT

    def mix(self, weights: Tensor) -> Tensor:
        return weights.to(self._keys.dtype) @ self._keys

    def add_gradient(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        total.index_add_(0, self._rows, (weights.to(total.dtype).mT @ x.to(total.dtype)).flatten(0, 1))


class _KernelReader:
    """Each query reads its own keys where they lie."""

    def __init__(self, keys: Keys, block: slice, width: int) -> None:
        from posttrain_kernels import listed_keys

        first, end = keys.lists.bounds[:, block]
        self.hidden = torch.arange(width, device=first.device) >= (end - first)[:, None]
        self._kernels, self._table, self._lists = listed_keys, keys.table, (keys.lists.rows, first, end)

    def dots(self, x: Tensor) -> Tensor:
        return self._kernels.dots(x, self._table, self._lists, self.hidden.shape[1])

    def mix(self, weights: Tensor) -> Tensor:
        return self._kernels.mix(weights, self._table, self._lists)

    def add_gradient(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        self._kernels.add_to_rows(total, weights, x, self._lists)


_Reader = _SharedReader | _GatheringReader | _KernelReader
_Readers = dict[int, _Reader]


def _blocks(
    queries: Tensor, keys: Sequence[Keys], part: slice = slice(None), last_in_order: bool = False
) -> Iterator[tuple[slice, _Readers]]:
    """Blocks of queries, each with a reader for those of `keys` of which it sees any. Autocast is off meanwhile."""
    if not has_values(queries):
        return
    _, heads, size = queries.shape
    # The kernel's atomic additions come in no fixed order.
    has_kernels = use_triton(queries.device) and queries.dtype != torch.float64
    has_kernels &= not torch.are_deterministic_algorithms_enabled()
    per_query = heads * size + sum(lists.longest for _, lists in keys) * (heads if has_kernels else heads + size)
    if queries.is_cpu:
        height = min(_CPU_BLOCK_QUERIES, max(1, CPU_BLOCK_VALUES // per_query))
    else:
        height = max(1, ACCELERATOR_BLOCK_VALUES // per_query)
    begin, end, _ = part.indices(len(queries))
    with matmul.without_autocast(queries.device):
        for at in range(begin, end, height):
            block = slice(at, min(at + height, end))
            yield (
                block,
                {
                    index: _reader(own, block, heads, has_kernels, last_in_order and own is keys[-1])
                    for index, own in enumerate(keys)
                    if own.lists.count[block].any()
                },
            )


def _reader(keys: Keys, block: slice, heads: int, has_kernels: bool, in_order: bool) -> _Reader:
    """The cheapest for the block. With `in_order`, a query's columns are the keys of its list."""
    table, lists = keys
    first, count = lists.first[block], lists.count[block]
    start, stop, longest = int(first.min()), int((first + count).max()), int(count.max())
    if not in_order and stop - start <= longest * (_MOST_WASTE_TRITON if has_kernels else _MOST_WASTE_TORCH):
        begin, end = lists.bounds[:, block, None]
        slots = torch.arange(start, start + aligned(stop - start), device=table.device)
        return _SharedReader(table, lists.rows[slots.clamp_max(stop - 1)], (slots < begin) | (slots >= end))
    if has_kernels:
        return _KernelReader(keys, block, aligned(longest))
    rows, hidden = lists.padded(block, longest)
    if not in_order and table.is_cpu:  # the lists may have few keys between them, though each is stored apart
        is_listed = torch.bincount(rows.flatten()) > 0
        if (width := int(is_listed.sum())) <= longest * (1 + _HEADS_PER_COPY / heads):
            columns = (is_listed.cumsum(0) - 1).take(rows.long())
            unlisted = hidden.new_ones((len(rows), width)).scatter_(1, columns, hidden[:, :1].expand_as(columns))
            return _SharedReader(table, is_listed.nonzero().squeeze(1), unlisted)
    return _GatheringReader(table, rows, hidden)


def _softmax(dots: Sequence[Tensor], readers: _Readers, sinks: Tensor, scale: float) -> Sequence[Tensor]:
    """The weights [queries, heads, width] of each reader's keys, and last those of the sinks."""
    widths = [own.shape[2] for own in dots] + [1]
    scores = dots[0].new_empty((*dots[0].shape[:2], sum(widths)))
    *parts, of_sinks = scores.split(widths, 2)
    for own, reader, part in zip(dots, readers.values(), parts, strict=True):
        torch.add(_bias(reader.hidden)[:, None], own, alpha=scale, out=part)
    of_sinks.copy_(sinks[:, None])
    return scores.softmax(2).split(widths, 2)


def _bias(hidden: Tensor) -> Tensor:
    """-inf where hidden, and 0 elsewhere. A CPU would take a branch for each value in `torch.where`."""
    return (hidden.view(torch.uint8).int() * _NEGATIVE_INFINITY_BITS).view(torch.float32)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _operand(tensor: Tensor) -> Tensor:
    """Only a GPU multiplies 16-bit values into fp32."""
    return tensor if tensor.is_cuda else tensor.to(_wide(tensor))


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32) if left.itemsize == 2 else left @ right


def aligned(width: int) -> int:
    return -(-width // _ALIGNMENT) * _ALIGNMENT
