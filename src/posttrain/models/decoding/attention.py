"""Attention for a ragged batch: tokens of many rows side by side, each reading its own row's pages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.models.attention.variant import Variant
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PAGE, PagePool
from posttrain.models.decoding.torch_attention import DecodeAttention, PrefillAttention
from posttrain.models.decoding.transfers import pack, unpack

_WIDE_TILE = 64  # tokens
_NO_LIMIT = 1 << 30


class Tiling(NamedTuple):
    """How the kernels serve a pass. The tiles are those of `posttrain_kernels.decode.Tiles`."""

    order: np.ndarray  # of the spans in the pass
    table: np.ndarray  # [spans, pages], in that order and padded with 0
    narrow: np.ndarray  # one for each decoding row, over the keys that are its own
    wide: np.ndarray  # chunks of prompts, and decoding rows together over the keys that they share


class Layout(NamedTuple):
    """The tokens of a pass, in order."""

    token_ids: np.ndarray
    positions: np.ndarray
    slots: np.ndarray  # in the pool
    last: np.ndarray  # the place of each span's last token


@dataclass
class TiledBatch:
    """One forward pass through the kernels. Zeros in any of the tensors are padding."""

    pool: PagePool
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    narrow: Tensor
    wide: Tensor
    table: Tensor
    row_tokens: int = 1  # of a decoding row
    variants: list[object] = field(default_factory=list)  # the numbers of each layer's, so far

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """Store the new keys and values and return [tokens, heads, size]. All three inputs are laid out so too."""
        from posttrain_kernels.decode import Tiles, paged_attention

        if layer == 0:
            self.pool.token_ids.index_copy_(0, self.slots, self.token_ids.int())
        self.pool.write(layer, self.slots, key, value)
        keys, values, scales = self.pool.stored(layer)
        sets = [
            tiles for tiles in (Tiles(self.narrow, self.row_tokens), Tiles(self.wide, _WIDE_TILE)) if len(tiles.rows)
        ]
        scale, window, softcap, sinks, _ = variant
        self.variants.append((scale, window, softcap))
        place = sets, self.table, self.positions, PAGE
        query = query.to(self.pool.dtype)
        return paged_attention(
            query, keys, values, *place, scale=scale, window=window, softcap=softcap, sinks=sinks, scales=scales
        )


class TorchBatch:
    """One forward pass in plain torch. Spans of one token come first, and `table` lists their pages."""

    def __init__(self, pool: PagePool, layout: Layout, table: np.ndarray, longer: Sequence[Span]) -> None:
        self.token_ids, self.positions, self._slots = map(pool.send, layout[:3])
        self._pool, self._table, self._positions, self._longer = pool, table, layout.positions[: len(table)], longer
        # By window. They are worked out by the first layer that needs them, and serve all others.
        self._decodes: dict[int | None, DecodeAttention] = {}
        self._prefills: dict[int | None, PrefillAttention] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """As `TiledBatch.attend`."""
        self._pool.write(layer, self._slots, key, value)
        (keys, values), singles = self._pool.read(layer), len(self._table)
        if query.dtype != keys.dtype:
            query = query.to(keys.dtype)
        if not self._longer:
            return self._decode(query, keys, values, variant)
        if variant.window not in self._prefills:
            self._prefills[variant.window] = PrefillAttention(self._pool, self._longer, variant.window)
        output = self._prefills[variant.window].attend(query[singles:], keys, values, variant)
        return torch.cat([self._decode(query[:singles], keys, values, variant), output]) if singles else output

    def _decode(self, query: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        if variant.window not in self._decodes:
            self._decodes[variant.window] = DecodeAttention(self._pool, self._table, self._positions, variant.window)
        return self._decodes[variant.window].attend(query, keys, values, variant)


Batch = TiledBatch | TorchBatch


def lay_out(pool: PagePool, spans: Sequence[Span]) -> tuple[Batch, Tensor]:
    """The batch for spans whose pages exist, and the place of each span's last token in it."""
    if pool.uses_kernels:
        order, table, *tiles = tile_spans(pool, spans)
        packed, shapes = pack([*place_tokens(spans, order, table), *tiles, table])
        token_ids, positions, slots, last, narrow, wide, pages = unpack(pool.send(packed), shapes)
        return TiledBatch(pool, token_ids, positions, slots, narrow, wide, pages), last
    pool.compact()
    is_longer = [span.stop - span.start > 1 for span in spans]
    order, singles = np.argsort(is_longer, kind="stable"), is_longer.count(False)
    table = _page_table(pool, spans)[order]
    layout = place_tokens(spans, order, table)
    batch = TorchBatch(pool, layout, table[:singles], [spans[index] for index in order[singles:]])
    return batch, pool.send(layout.last)


def tile_spans(pool: PagePool, spans: Sequence[Span], row_tokens: int = 1, spare_columns: int = 0) -> Tiling:
    """Spans of `row_tokens` tokens are decoding rows. Their tiles stay right as they grow."""
    table, sizes = _page_table(pool, spans, spare_columns), [span.stop - span.start for span in spans]
    last_shared, shared_pages = _shared_prefixes(table * (np.array(sizes) == row_tokens)[:, None])
    order = np.argsort(last_shared, kind="stable")
    narrow: list[tuple[int, ...]] = []
    wide: list[tuple[int, ...]] = []
    token = 0
    for _, family in groupby(enumerate(order.tolist()), lambda member: last_shared[member[1]]):
        members, first = list(family), token
        shared = int(shared_pages[members[0][1]]) * PAGE if len(members) > 1 else 0
        for place, index in members:
            if sizes[index] == row_tokens:
                narrow.append((token, row_tokens, place * table.shape[1], shared, _NO_LIMIT))
            else:
                wide += _wide_tiles(token, token + sizes[index], place * table.shape[1], _NO_LIMIT)
            token += sizes[index]
        if shared:
            wide += _wide_tiles(first, token, members[0][0] * table.shape[1], shared)
    return Tiling(order, table[order], *(np.array(tiles, np.int64).reshape(-1, 5) for tiles in (narrow, wide)))


def place_tokens(spans: Sequence[Span], order: np.ndarray, table: np.ndarray) -> Layout:
    """`table` is in that order already."""
    ordered = [spans[index] for index in order]
    sizes = [span.stop - span.start for span in ordered]
    token_ids = np.array([token for span in ordered for token in span.tokens[span.start : span.stop]])
    positions = np.array([position for span in ordered for position in range(span.start, span.stop)])
    pages = table[np.repeat(np.arange(len(spans)), sizes), positions // PAGE]
    last = np.empty(len(spans), np.int64)
    last[order] = np.cumsum(sizes) - 1
    return Layout(token_ids, positions, pages * PAGE + positions % PAGE, last)


def split_by_span(values: np.ndarray, spans: Sequence[Span], last: Sequence[int]) -> list[np.ndarray]:
    """From one value for each token of a pass."""
    return [values[end + 1 - (span.stop - span.start) : end + 1] for span, end in zip(spans, last, strict=True)]


def _page_table(pool: PagePool, spans: Sequence[Span], spare_columns: int = 0) -> np.ndarray:
    tables = [pool.tables[span.row] for span in spans]
    table = np.zeros((len(spans), max(map(len, tables)) + spare_columns), np.int64)
    for row, pages in zip(table, tables, strict=True):
        row[: len(pages)] = pages
    return table


def _shared_prefixes(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the last page and the number of pages of the prefix that saves it most reading, or zeros.

    Rows that have a page in common have all before it in common too.
    """
    readers = np.where(table > 0, np.bincount(table.ravel())[table], 1)
    saved = (1 - 1 / readers) * np.arange(1, table.shape[1] + 1)
    best, shares = saved.argmax(1), saved.any(1)
    return table[np.arange(len(table)), best] * shares, (best + 1) * shares


def _wide_tiles(first: int, end: int, pages: int, limit: int) -> Sequence[tuple[int, ...]]:
    """The last come first, since in a prompt they have the most keys."""
    return [(start, min(end - start, _WIDE_TILE), pages, 0, limit) for start in range(first, end, _WIDE_TILE)][::-1]
