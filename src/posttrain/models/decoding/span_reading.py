"""Attention in torch for spans of several tokens, in as few calls as pay.

Spans that go on from shared pages form a family, which reads the union of their keys once. Families of about one size
are padded into a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.models.decoding.model import Span
from posttrain.models.decoding.pages import PAGE, PagePool
from posttrain.models.decoding.scoring import Scoring, as_bias, attend, in_sight

# A family or a batch may compute this share of scores in vain, and so many more for each call that it spares.
_WASTED_SHARE = 0.25
_SCORES_OF_A_CALL = 2048
_BATCHED_KEYS = 256

# Queries at a time, where the scores are written out.
_QUERY_BLOCK = 256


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


class SpanReading:
    """For all layers with one window. The queries are the spans' tokens, whose keys are in the pool already."""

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

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        parts = [batch.attend(query, keys, values, scoring) for batch in self._batches]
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
        queries, slots = _padded([each.queries for each in families]), _padded([each.slots for each in families])
        self._queries, self._slots = _Selection(queries.ravel(), send), _Selection(slots.ravel(), send)
        self._length = slots.shape[1]
        fresh = all(len(each.members) == 1 and not each.members[0].span.start for each in families)
        self._causal = fresh and self._length <= (window or self._length)
        self._biases: dict[torch.dtype, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """[families * padded queries, heads, size]"""
        families = len(self._families)
        query, keys, values = (
            selected.unflatten(0, (families, -1)).transpose(1, 2)
            for selected in (self._queries(query), self._slots(keys), self._slots(values))
        )
        is_plain = scoring.softcap is None and scoring.sinks is None
        output = (self._fused if is_plain else self._in_blocks)(query, keys, values, scoring)
        return output.transpose(1, 2).flatten(0, 1)

    def _fused(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        group = query.shape[1] // keys.shape[1]
        if query.is_cuda and group > 1:
            # The memory-efficient kernel takes no grouped heads, and the unfused one would keep all the scores.
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        return torch.nn.functional.scaled_dot_product_attention(
            query,
            keys,
            values,
            None if self._causal else self._bias(query.dtype),
            is_causal=self._causal,
            scale=scoring.scale,
            enable_gqa=keys.shape[1] != query.shape[1],
        )

    def _in_blocks(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """The heads that share a key head go in as further queries, so that no key is repeated."""
        (families, heads, _, size), key_heads = query.shape, keys.shape[1]
        blocks, biases = [], self._bias(torch.float32).split(_QUERY_BLOCK, 2)
        for block, bias in zip(query.split(_QUERY_BLOCK, 2), biases, strict=True):
            stacked = block.reshape(families, key_heads, -1, size)
            output, totals = attend(stacked, keys, values, bias.repeat(1, 1, heads // key_heads, 1), scoring)
            output = output.reshape(*block.shape[:3], -1)
            if scoring.sinks is not None:
                output = output * torch.sigmoid(totals.reshape(block.shape[:3]) - scoring.sinks[:, None])[..., None]
            blocks.append(output)
        return torch.cat(blocks, 2).to(query.dtype)

    def _bias(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._biases:
            self._biases[dtype] = as_bias(self._visible()).to(dtype)[:, None]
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
        return in_sight(self._send(_padded(positions)).unsqueeze(2) - keys, self._window)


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
    for family in sorted(families, key=lambda each: -each.scores):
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
