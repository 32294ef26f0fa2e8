"""Attention for a ragged batch: tokens of many rows side by side, each reading its own row's pages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.models.attention.variant import (
    Variant,
)
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PAGE, PagePool
from posttrain.models.decoding.torch_attention import DecodeAttention, PrefillAttention

# On a GPU, spans that end before this position join the decoding rows' launch instead of getting their own.
_SHORT_ROW = 512


class RaggedBatch:
    """One forward pass. Its first `joint` tokens share an attention call; the spans in `apart` follow them.

    `columns` is [4, tokens]: ids, positions, slots in the pool, and rows of `table`, which lists pages.
    """

    def __init__(self, pool: PagePool, columns: Tensor, table: Tensor, joint: int, apart: Sequence[Span] = ()) -> None:
        self.token_ids, self.positions, self._slots, self._rows = columns
        self._pool, self._table, self._joint, self._apart = pool, table, joint, apart
        self._kernel = use_triton(pool.device)
        # By window. They are worked out by the first layer that needs them, and serve all others.
        self._decodes: dict[int | None, DecodeAttention] = {}
        self._prefills: dict[int | None, PrefillAttention] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
        """Store the new keys and values and return [tokens, heads, size]. All three inputs are laid out so too."""
        keys, values = self._pool.planes[2 * layer : 2 * layer + 2]
        if not query.dtype == key.dtype == value.dtype == keys.dtype:
            query, key, value = (tensor.to(keys.dtype) for tensor in (query, key, value))
        keys.index_copy_(0, self._slots, key)
        values.index_copy_(0, self._slots, value)
        if not self._apart:
            return self._attend_jointly(query, keys, values, variant)
        if variant.window not in self._prefills:
            self._prefills[variant.window] = PrefillAttention(self._pool, self._apart, variant.window)
        output = self._prefills[variant.window].attend(query[self._joint :], keys, values, variant)
        if not self._joint:
            return output
        return torch.cat([self._attend_jointly(query[: self._joint], keys, values, variant), output])

    def _attend_jointly(self, query: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        if self._kernel:
            from posttrain_kernels.decode import paged_attention

            scale, window, softcap, sinks, _ = variant
            place = self._table, self._rows, self.positions, PAGE
            return paged_attention(
                query, keys, values, *place, scale=scale, window=window, softcap=softcap, sinks=sinks
            )
        if variant.window not in self._decodes:
            table, positions = (tensor[: self._joint].cpu().numpy() for tensor in (self._table, self.positions))
            self._decodes[variant.window] = DecodeAttention(self._pool, table, positions, variant.window)
        return self._decodes[variant.window].attend(query, keys, values, variant)


def joins_launch(span: Span) -> bool:
    """Whether the kernel serves this span."""
    return span.stop - span.start == 1 or span.stop <= _SHORT_ROW


def lay_out(pool: PagePool, spans: Sequence[Span]) -> tuple[RaggedBatch, Tensor]:
    """The batch for spans whose pages exist, and the place of each span's last token in it."""
    kernel = use_triton(pool.device)
    if not kernel:
        pool.compact()
    alone = [not joins_launch(span) if kernel else span.stop - span.start > 1 for span in spans]
    order = np.argsort(alone, kind="stable")
    ordered = [spans[index] for index in order]
    columns, table = index_arrays(ordered, [pool.tables[span.row] for span in ordered])
    ends = np.cumsum([span.stop - span.start for span in ordered])
    together = alone.count(False)
    last = np.empty_like(ends)
    last[order] = ends - 1
    on_device = [pool.send(array) for array in (columns, table, last)]
    joint = int(ends[together - 1]) if together else 0
    return RaggedBatch(pool, on_device[0], on_device[1], joint, ordered[together:]), on_device[2]


def index_arrays(spans: Sequence[Span], tables: Sequence[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The `columns` and the `table` of a RaggedBatch."""
    width = max(map(len, tables))
    table = np.array([pages + [0] * (width - len(pages)) for pages in tables])
    token_ids = [token for span in spans for token in span.tokens[span.start : span.stop]]
    positions = np.array([position for span in spans for position in range(span.start, span.stop)])
    rows = np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans])
    return np.array([token_ids, positions, table[rows, positions // PAGE] * PAGE + positions % PAGE, rows]), table
