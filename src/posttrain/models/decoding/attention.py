"""Attention for a ragged batch: tokens of many rows side by side, each reading its own row's pages."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.models.decoding.model import Span
from posttrain.models.decoding.pages import PAGE, PagePool

# Finite, so that a page with nothing to see gets no weight instead of NaN.
_HIDDEN = -1e30

# On a GPU, spans that end before this position join the decoding rows' launch instead of getting their own.
_SHORT_ROW = 512

# Where less than this share of all pages is in sight, as with a sliding window, copying them beats masking the rest.
_COPY_BELOW = 0.3

# Queries at a time, where the scores are written out.
_QUERY_BLOCK = 256


@dataclass(frozen=True)
class Scoring:
    """What one layer does to its scores. `sinks` [heads] are extra logits that take weight and give nothing."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class RaggedBatch:
    """One forward pass. Its first `joint` tokens share an attention call; each span in `apart` gets its own.

    `columns` is [4, tokens]: ids, positions, slots in the pool, and rows of `table`, which lists pages.
    """

    def __init__(self, pool: PagePool, columns: Tensor, table: Tensor, joint: int, apart: Sequence[Span] = ()) -> None:
        self.token_ids, self.positions, self._slots, self._rows = columns
        self._pool, self._table, self._joint = pool, table, joint
        self._apart = [(span, pool.slots(span.row, span.stop)) for span in apart]
        self._kernel = use_triton(pool.device)
        self._biases: dict[Hashable, Tensor] = {}
        self._readings: dict[int | None, _PageReading] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Store the new keys and values and return [tokens, heads, size]. All three inputs are laid out so too."""
        keys, values = self._pool.planes[2 * layer : 2 * layer + 2]
        if not query.dtype == key.dtype == value.dtype == keys.dtype:
            query, key, value = (each.to(keys.dtype) for each in (query, key, value))
        keys.index_copy_(0, self._slots, key)
        values.index_copy_(0, self._slots, value)
        if not self._apart:
            return self._attend_jointly(query, keys, values, scoring)
        parts = [self._attend_jointly(query[: self._joint], keys, values, scoring)] if self._joint else []
        offset = self._joint
        for span, slots in self._apart:
            own = slice(offset, offset := offset + span.stop - span.start)
            if span.start:
                seen = slots[max(span.start + 1 - scoring.window, 0) :] if scoring.window else slots
                own_keys, own_values = keys.index_select(0, seen), values.index_select(0, seen)
            else:
                own_keys, own_values = key[own], value[own]
            parts.append(self._attend_span(query[own], own_keys, own_values, scoring))
        return torch.cat(parts)

    def _attend_jointly(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if self._kernel:
            from posttrain_kernels.decode import paged_attention

            place = self._table, self._rows, self.positions, PAGE
            return paged_attention(query, keys, values, *place, **vars(scoring))
        if scoring.window not in self._readings:
            table, positions = self._table[: self._joint], self.positions[: self._joint]
            self._readings[scoring.window] = _PageReading(table, positions, scoring.window, self._pool.used)
        return self._readings[scoring.window].attend(query, keys, values, scoring)

    def _attend_span(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """The queries are the last of the keys' tokens. Key heads act as the batch, so that none is repeated."""
        count, length, shared = len(query), len(keys), keys.shape[1]
        query = query.unflatten(1, (shared, -1)).permute(1, 2, 0, 3)
        keys, values = (x.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for x in (keys, values))
        plain = scoring.softcap is None and scoring.sinks is None
        if plain and count == length <= (scoring.window or length):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, is_causal=True, scale=scoring.scale
            )
            return output.flatten(0, 1).transpose(0, 1)
        shape = count, length, scoring.window, plain
        if shape not in self._biases:
            positions = torch.arange(length, device=query.device, dtype=torch.int32)
            bias = _bias(positions[-count:, None] - positions, scoring.window)
            self._biases[shape] = bias.to(query.dtype) if plain else bias
        bias = self._biases[shape]
        if plain:
            output = torch.nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=scoring.scale)
            return output.flatten(0, 1).transpose(0, 1)
        blocks = []
        for block, block_bias in zip(query.split(_QUERY_BLOCK, 2), bias.split(_QUERY_BLOCK), strict=True):
            output, totals = _attend(block, keys, values, block_bias[None, None], scoring)
            if scoring.sinks is not None:
                output = output * torch.sigmoid(totals - scoring.sinks.view(shared, -1, 1))[..., None]
            blocks.append(output.flatten(0, 1).transpose(0, 1))
        return torch.cat(blocks).to(query.dtype)


class _PageReading:
    """Attention for one token of each row, in torch, for all layers with one window.

    Each page is one entry of a batch, so rows are neither copied nor padded. Log-sum-exps then weigh a row's pages.
    """

    def __init__(self, table: Tensor, positions: Tensor, window: int | None, used: int) -> None:
        behind = positions[:, None] - torch.arange(table.shape[1], device=table.device) * PAGE
        needed = (behind >= 0) & (behind < window + PAGE - 1) if window else behind >= 0
        entries, self._copied = table[needed], None
        if len(entries) < _COPY_BELOW * used:
            self._copied, entries, used = entries, torch.arange(len(entries), device=table.device), len(entries)
        self._readers = table.new_zeros(used).index_copy_(0, entries, needed.nonzero()[:, 0])
        first_behind = table.new_full((used,), -1).index_copy_(0, entries, behind[needed])
        self._bias = _bias(first_behind[:, None] - torch.arange(PAGE, device=table.device), window)[:, None, None]
        # A row with fewer pages than others repeats its last, without weight. Another row's could hold NaN.
        counts = needed.sum(1, keepdim=True)
        ranks = torch.arange(int(counts.max()), device=table.device)
        self._by_row = entries[counts.cumsum(0) - counts + ranks.minimum(counts - 1)].flatten()
        self._padding = torch.where(ranks < counts, 0.0, _HIDDEN)[:, :, None]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, size = query.shape
        queries = query.index_select(0, self._readers).view(len(self._readers), keys.shape[1], -1, size)
        outputs, totals = _attend(queries, self._pages(keys), self._pages(values), self._bias, scoring)
        totals = totals.index_select(0, self._by_row).view(rows, -1, heads).add_(self._padding)
        weights = totals.softmax(1)
        if scoring.sinks is not None:
            weights *= torch.sigmoid(totals.logsumexp(1, keepdim=True) - scoring.sinks)
        outputs = outputs.index_select(0, self._by_row).view(*weights.shape, -1)
        return (outputs * weights.unsqueeze(3)).sum(1).to(query.dtype)

    def _pages(self, plane: Tensor) -> Tensor:
        """[entries, heads, PAGE, size]"""
        _, heads, size = plane.shape
        if self._copied is not None:
            plane = plane.view(-1, PAGE, heads, size).index_select(0, self._copied)
        shape = self._readers.shape[0], heads, PAGE, size
        return plane.as_strided(shape, (PAGE * heads * size, size, heads * size, 1))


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
    on_device = [torch.from_numpy(array).to(pool.device) for array in (columns, table, last)]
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


def _bias(behind: Tensor, window: int | None) -> Tensor:
    visible = (behind >= 0) & (behind < window) if window else behind >= 0
    return torch.where(visible, 0.0, _HIDDEN).float()


def _attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Outputs [B, H, Q, size] and log-sum-exps [B, H, Q], without sinks. `bias` is the same for all H."""
    if query.is_cpu and scoring.softcap is None and keys.shape == values.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, keys, values, attn_mask=bias, scale=scoring.scale
        )
    # One product for each head reads the keys where they lie; one for all would copy them.
    scores = torch.stack([q @ k.mT for q, k in zip(query.unbind(1), keys.unbind(1), strict=True)], 1)
    scores = scores.float().mul_(scoring.scale)
    if scoring.softcap is not None:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    weights = scores.add_(bias).softmax(-1).to(values.dtype)
    outputs = torch.stack([w @ v for w, v in zip(weights.unbind(1), values.unbind(1), strict=True)], 1)
    return outputs, scores.logsumexp(-1)
