"""Attention in torch for one token of each row.

Each page is one entry of a batch, and the tokens that see it are that entry's queries. So rows are neither copied nor
padded, and a page that several rows share is read once. Log-sum-exps then weigh a row's pages.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from posttrain.models.decoding.pages import PAGE, PagePool
from posttrain.models.decoding.scoring import HIDDEN, Scoring, as_bias, attend, in_sight

# Where less than this share of a stretch of pages is wanted, as with a sliding window, copying beats masking the rest.
_COPY_BELOW = 0.3

# The most readers of a page in each tier. A tier takes one call, in which all pages are padded to as many queries.
_TIERS = (1, 8, 32, 128)

# A lone row with up to this many pages side by side is read as one block. More are better spread over the threads.
_LONE_PAGES = 8


class _Tier(NamedTuple):
    pages: Tensor | int  # those to copy, or the first of a stretch
    queries: Tensor  # [entries, key heads, readers * heads for each], as rows of the flattened query
    bias: Tensor


class _Plan(NamedTuple):
    tiers: list[_Tier]
    results: Tensor  # [rows * heads, pages]: where in the tiers' flattened outputs a head's pages are
    padding: Tensor
    offsets: Tensor


class PageReading:
    """For all layers with one window. `table` lists each row's pages, and `positions` gives its token's."""

    def __init__(self, pool: PagePool, table: np.ndarray, positions: np.ndarray, window: int | None) -> None:
        behind = positions[:, None] - np.arange(table.shape[1]) * PAGE
        needed = (behind >= 0) & (behind < window + PAGE - 1) if window else behind >= 0
        # One item for each page that a row reads, row after row.
        self._rows, self._pages, self._behind = needed.nonzero()[0], table[needed], behind[needed]
        self._counts, self._window, self._send = needed.sum(1, keepdims=True), window, pool.send
        self._plans: dict[tuple[int, int], _Plan] = {}
        self._block: slice | None = None
        if len(table) == 1 and len(self._pages) <= _LONE_PAGES and (np.diff(self._pages) == 1).all():
            seen, end = int(positions[0]) + 1, int(self._pages[-1] * PAGE + self._behind[-1]) + 1
            self._block = slice(end - min(seen, window or seen), end)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, size = query.shape
        if self._block and scoring.softcap is None and scoring.sinks is None:
            keys, values = (plane[None, self._block].transpose(1, 2) for plane in (keys, values))
            query = query.reshape(1, keys.shape[1], -1, size)
            return scaled_dot_product_attention(query, keys, values, scale=scoring.scale).reshape(1, heads, -1)
        if (shape := (heads, keys.shape[1])) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        tiers, results, padding, offsets = self._plans[shape]
        flat = query.reshape(-1, size)
        parts = [
            attend(torch.embedding(flat, tier.queries), _pages(keys, tier), _pages(values, tier), tier.bias, scoring)
            for tier in tiers
        ]
        outputs, totals = parts[0]
        if len(parts) > 1:
            outputs, totals = (torch.cat([each.flatten(0, 2) for each in side]) for side in zip(*parts, strict=True))
        totals = totals.take(results).add_(padding)
        weights = totals.softmax(1)
        if scoring.sinks is not None:
            weights *= torch.sigmoid(totals.logsumexp(1).view(rows, heads) - scoring.sinks).view(-1, 1)
        outputs = outputs.reshape(-1, outputs.shape[-1])
        if outputs.dtype != weights.dtype:
            outputs = outputs.to(weights.dtype)
        # A weighted sum of gathered rows, in one pass.
        mixed = torch.embedding_bag(outputs, results.view(-1), offsets, per_sample_weights=weights.view(-1))[0]
        return mixed.view(rows, heads, -1).to(query.dtype)

    def _plan(self, heads: int, key_heads: int) -> _Plan:
        group, tiers, done = heads // key_heads, [], 0
        key_head, member = np.divmod(np.arange(heads), group)
        results = np.empty((len(self._pages), heads), np.int64)
        levels = np.searchsorted(_TIERS, np.bincount(self._pages)[self._pages])
        for level in np.unique(levels):
            items = np.flatnonzero(levels == level)
            items = items[np.argsort(self._pages[items], kind="stable")]
            pages, firsts, entries = np.unique(self._pages[items], return_index=True, return_inverse=True)
            seats = np.arange(len(items)) - firsts[entries]
            count, width = int(pages[-1] - pages[0]) + 1, int(seats.max()) + 1
            if copied := len(pages) < _COPY_BELOW * count:
                count = len(pages)
            else:
                entries = self._pages[items] - pages[0]
            readers, behind = np.zeros((count, width), np.int64), np.full((count, width), -1)
            readers[entries, seats], behind[entries, seats] = self._rows[items], self._behind[items]
            queries = readers[:, None, :, None] * heads + np.arange(heads).reshape(key_heads, 1, group)
            visible = in_sight(self._send(behind.repeat(group, 1)[:, None, :, None] - np.arange(PAGE)), self._window)
            which = self._send(pages) if copied else int(pages[0])
            tiers.append(_Tier(which, self._send(queries.reshape(count, key_heads, -1)), as_bias(visible)))
            results[items] = (
                done + ((entries[:, None] * key_heads + key_head) * width + seats[:, None]) * group + member
            )
            done += queries.size
        # A row with fewer pages than others repeats its last, without weight. Another row's could hold NaN.
        counts, ranks = self._counts, np.arange(self._counts.max())
        results = results[counts.cumsum(0) - counts + np.minimum(ranks, counts - 1)].swapaxes(1, 2).copy()
        padding = np.where(ranks < counts, 0, HIDDEN).astype(np.float32).repeat(heads, 0)
        offsets = np.arange(0, results.size, len(ranks))
        return _Plan(tiers, *map(self._send, (results.reshape(padding.shape), padding, offsets)))


def _pages(plane: Tensor, tier: _Tier) -> Tensor:
    """[entries, heads, PAGE, size]"""
    _, heads, size = plane.shape
    if not isinstance(tier.pages, int):
        return plane.view(-1, PAGE, heads, size).index_select(0, tier.pages).transpose(1, 2)
    strides = PAGE * heads * size, size, heads * size, 1
    shape = tier.queries.shape[0], heads, PAGE, size
    return plane.as_strided(shape, strides, int(plane.storage_offset()) + tier.pages * strides[0])
