"""Attention over pages in plain torch, for decoding and for prefill. On a GPU the kernels do this work."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from posttrain.internals import cpu_flash_attention
from posttrain.models.attention.variant import Variant, attend
from posttrain.models.decoding.decoder import Span
from posttrain.models.decoding.pages import PAGE, PagePool

# Where less than this share of a stretch of pages is wanted, as with a sliding window, copying beats masking the rest.
_COPY_BELOW = 0.3

# The most readers of a page in each tier. A tier takes one call, in which all pages are padded to as many queries.
_TIERS = (1, 8, 32, 128)

# A lone row with up to this many pages side by side is read as one block. More are better spread over the threads.
_LONE_PAGES = 8

# A family or a batch may compute this share of scores in vain, and so many more for each call that it spares.
_WASTED_SHARE = 0.25
_SCORES_OF_A_CALL = 2048
_BATCHED_KEYS = 256

# Queries at a time, where the scores are written out.
_QUERY_BLOCK = 256


# Finite, so that a page with nothing to see gets no weight instead of NaN.
_HIDDEN = -1e30


class _Tier(NamedTuple):
    pages: Tensor | int  # those to copy, or the first of a stretch
    queries: Tensor  # [entries, key heads, readers * heads for each], as rows of the flattened query
    bias: Tensor


class _Plan(NamedTuple):
    tiers: list[_Tier]
    results: Tensor  # [rows * heads, pages]: where in the tiers' flattened outputs a head's pages are
    padding: Tensor
    offsets: Tensor


class DecodeAttention:
    """For one token of each row, in all layers with one window. `table` lists each row's pages.

    Each page is one entry of a batch, and the tokens that see it are that entry's queries. So rows are neither copied
    nor padded, and a page that several rows share is read once. Log-sum-exps then weigh a row's pages.
    """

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

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        rows, heads, size = query.shape
        if self._block and not variant.needs_scores:
            keys, values = (plane[None, self._block].transpose(1, 2) for plane in (keys, values))
            query = query.reshape(1, keys.shape[1], -1, size)
            return scaled_dot_product_attention(query, keys, values, scale=variant.scale).reshape(1, heads, -1)
        if (shape := (heads, keys.shape[1])) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        tiers, results, padding, offsets = self._plans[shape]
        flat = query.reshape(-1, size)
        parts = [
            _attend_pages(
                torch.embedding(flat, tier.queries), _pages(keys, tier), _pages(values, tier), tier.bias, variant
            )
            for tier in tiers
        ]
        outputs, totals = parts[0]
        if len(parts) > 1:
            outputs, totals = (torch.cat([part.flatten(0, 2) for part in side]) for side in zip(*parts, strict=True))
        totals = totals.take(results).add_(padding)
        weights = totals.softmax(1)
        if variant.sinks is not None:
            weights *= torch.sigmoid(totals.logsumexp(1).view(rows, heads) - variant.sinks).view(-1, 1)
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
            visible = _in_sight(self._send(behind.repeat(group, 1)[:, None, :, None] - np.arange(PAGE)), self._window)
            which = self._send(pages) if copied else int(pages[0])
            tiers.append(_Tier(which, self._send(queries.reshape(count, key_heads, -1)), _as_bias(visible)))
            results[items] = (
                done + ((entries[:, None] * key_heads + key_head) * width + seats[:, None]) * group + member
            )
            done += queries.size
        # A row with fewer pages than others repeats its last, without weight. Another row's could hold NaN.
        counts, ranks = self._counts, np.arange(self._counts.max())
        results = results[counts.cumsum(0) - counts + np.minimum(ranks, counts - 1)].swapaxes(1, 2).copy()
        padding = np.where(ranks < counts, 0, _HIDDEN).astype(np.float32).repeat(heads, 0)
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


class _Member(NamedTuple):
    span: Span
    offset: int  # of its first token among the queries
    slots: np.ndarray  # of the keys in its sight, which end with its own


class _Family(NamedTuple):
    members: list[_Member]
    queries: np.ndarray
    slots: np.ndarray

    @property
    def scores(self) -> int:
        return len(self.queries) * len(self.slots)


class PrefillAttention:
    """For spans of several tokens, whose keys are in the pool already, in all layers with one window.

    Spans that continue shared pages form a family, which reads the union of their keys once. Families of about one
    size are padded into a batch.
    """

    def __init__(self, pool: PagePool, spans: Sequence[Span], window: int | None) -> None:
        relatives, count = defaultdict(list), 0
        for span in spans:
            slots = pool.slots(span.row, span.stop)[max(span.start + 1 - window, 0) if window else 0 :]
            relatives[pool.tables[span.row][0]].append(_Member(span, count, slots))
            count += span.stop - span.start
        families = [family for members in relatives.values() for family in _families(members)]
        places, done, self._batches = np.empty(count, np.int64), 0, []
        for batch in _batches(families):
            self._batches.append(_Batch(batch, window, pool.send))
            width = max(len(family.queries) for family in batch)
            for family in batch:
                places[family.queries], done = done + np.arange(len(family.queries)), done + width
        self._places = _Selection(places, pool.send)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        parts = [batch.attend(query, keys, values, variant) for batch in self._batches]
        return self._places(parts[0] if len(parts) == 1 else torch.cat(parts))


class _Selection:
    """Rows of a tensor, without a copy where they lie side by side."""

    def __init__(self, index: np.ndarray, send: Callable[[np.ndarray], Tensor]) -> None:
        self._stretch = slice(int(index[0]), int(index[-1]) + 1)
        self._index = None if (np.diff(index) == 1).all() else send(index)

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor[self._stretch] if self._index is None else tensor.index_select(0, self._index)


class _Batch:
    def __init__(self, families: Sequence[_Family], window: int | None, send: Callable[[np.ndarray], Tensor]) -> None:
        self._families, self._window, self._send = families, window, send
        queries, slots = (
            _padded([family.queries for family in families]),
            _padded([family.slots for family in families]),
        )
        self._queries, self._slots = _Selection(queries.ravel(), send), _Selection(slots.ravel(), send)
        self._length = slots.shape[1]
        fresh = all(len(family.members) == 1 and not family.members[0].span.start for family in families)
        self._causal = fresh and self._length <= (window or self._length)
        self._biases: dict[torch.dtype, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        """[families * padded queries, heads, size]"""
        families = len(self._families)
        query, keys, values = (
            selected.unflatten(0, (families, -1)).transpose(1, 2)
            for selected in (self._queries(query), self._slots(keys), self._slots(values))
        )
        if variant.needs_scores:
            blocks = zip(query.split(_QUERY_BLOCK, 2), self._bias(torch.float32).split(_QUERY_BLOCK, 2), strict=True)
            output = torch.cat([attend(block, keys, values, bias, variant) for block, bias in blocks], 2)
        else:
            output = attend(query, keys, values, None if self._causal else self._bias(query.dtype), variant)
        return output.transpose(1, 2).flatten(0, 1)

    def _bias(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._biases:
            self._biases[dtype] = _as_bias(self._visible()).to(dtype)[:, None]
        return self._biases[dtype]

    def _visible(self) -> Tensor:
        """[families, queries, keys]. Only its edges are made on the host."""
        places: list[np.ndarray] = []  # for each member, the position of each key: the future, if not its own
        owners, positions = [], []
        for family in self._families:
            order, spans = np.argsort(family.slots), [member.span for member in family.members]
            owners.append(len(places) + np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans]))
            positions.append(np.concatenate([np.arange(span.start, span.stop, dtype=np.int32) for span in spans]))
            for span, _, slots in family.members:
                own = order[np.searchsorted(family.slots, slots, sorter=order)]
                places.append(np.full(self._length, span.stop, np.int32))
                places[-1][own] = np.arange(span.stop - len(slots), span.stop)
        keys = torch.embedding(self._send(np.array(places)), self._send(_padded(owners)))
        return _in_sight(self._send(_padded(positions)).unsqueeze(2) - keys, self._window)


def _families(members: list[_Member]) -> list[_Family]:
    """One for all members, if that wastes little, and else those of each half."""
    queries = np.concatenate([np.arange(offset, offset + span.stop - span.start) for span, offset, _ in members])
    if len(members) == 1:
        return [_Family(members, queries, members[0].slots)]
    slots = np.unique(np.concatenate([member.slots for member in members]))
    if slots[-1] - slots[0] < (1 + _WASTED_SHARE) * len(slots) and _adjoin(slots):
        slots = np.arange(slots[0], slots[-1] + 1)  # with the blank ends of their pages, which spares the copy
    family, useful = _Family(members, queries, slots), sum((a.stop - a.start) * len(b) for a, _, b in members)
    if _pays(family.scores, useful, len(members)):
        return [family]
    return _families(members[: len(members) // 2]) + _families(members[len(members) // 2 :])


def _adjoin(slots: np.ndarray) -> bool:
    return bool((np.diff(slots // PAGE) <= 1).all())


def _batches(families: Sequence[_Family]) -> Iterator[list[_Family]]:
    batch: list[_Family] = []
    queries = keys = useful = 0
    for family in sorted(families, key=lambda family: -family.scores):
        queries, keys, useful = max(queries, len(family.queries)), max(keys, len(family.slots)), useful + family.scores
        # A batch copies its keys, which a long past does not repay.
        if batch and not (keys <= _BATCHED_KEYS and _pays((len(batch) + 1) * queries * keys, useful, len(batch) + 1)):
            yield batch
            batch, queries, keys, useful = [], len(family.queries), len(family.slots), family.scores
        batch.append(family)
    yield batch


def _pays(computed: int, useful: int, calls: int) -> bool:
    return computed <= (1 + _WASTED_SHARE) * useful + (calls - 1) * _SCORES_OF_A_CALL


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Each row repeats its last value."""
    places = np.arange(max(map(len, rows)))
    return np.array([row.take(places, mode="clip") for row in rows])


def _in_sight(behind: Tensor, window: int | None) -> Tensor:
    """Whether a query sees the keys that are so many positions behind it."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def _as_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, _HIDDEN).float()


def _attend_pages(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """Outputs [B, H, Q, size] and log-sum-exps [B, H, Q], without sinks. `bias` is the same for all H."""
    if query.is_cpu and variant.softcap is None and keys.shape == values.shape:
        return cpu_flash_attention(query, keys, values, attn_mask=bias, scale=variant.scale)
    # One matmul for each head reads the keys where they lie; one for all would copy them.
    scores = torch.stack([q @ k.mT for q, k in zip(query.unbind(1), keys.unbind(1), strict=True)], 1)
    scores = variant.scores(scores.float()).add_(bias)
    weights = scores.softmax(-1).to(values.dtype)
    outputs = torch.stack([w @ v for w, v in zip(weights.unbind(1), values.unbind(1), strict=True)], 1)
    return outputs, scores.logsumexp(-1)
