"""Attention for a ragged batch: tokens of many rows side by side, each reading its own row's pages."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.models.decode_model import Span
from posttrain.models.decode_pages import PAGE, PagePool

# Finite, so that a page with nothing to see gets no weight instead of NaN.
_HIDDEN = -1e30

# On a GPU, spans that end before this position join the decoding rows' launch instead of getting their own.
_SHORT_ROW = 512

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
        if joint and not self._kernel:
            self._index_pages()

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
                parts.append(self._attend_span(query[own], *(x.index_select(0, seen) for x in (keys, values)), scoring))
            else:
                parts.append(self._attend_span(query[own], key[own], value[own], scoring))
        return torch.cat(parts)

    def _index_pages(self) -> None:
        """For each live page, the token that reads it and how far behind that token each of its entries lies."""
        table, device = self._table[: self._joint], self._table.device
        starts = torch.arange(table.shape[1], device=device) * PAGE
        behind = self.positions[: self._joint, None] - starts
        held = behind >= 0
        pages, readers = table[held], held.nonzero()[:, 0]
        self._readers = table.new_zeros(self._pool.used).index_copy_(0, pages, readers)
        first_behind = table.new_full((self._pool.used,), -1).index_copy_(0, pages, behind[held])
        self._behind = (first_behind[:, None] - torch.arange(PAGE, device=device))[:, None, None]
        self._pages = table.where(held, table[:, :1]).flatten()
        self._padding = torch.where(held, 0.0, _HIDDEN)[:, :, None]

    def _attend_jointly(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if self._kernel:
            from posttrain_kernels.decode import paged_attention

            place = self._table, self._rows, self.positions, PAGE
            return paged_attention(query, keys, values, *place, **vars(scoring))
        # Each page is one entry of a batch, so nothing is gathered or padded. Log-sum-exps then weigh a row's pages.
        if scoring.window not in self._biases:
            self._biases[scoring.window] = _bias(self._behind, scoring.window)
        (rows, heads, size), used = query.shape, self._pool.used
        queries = query.index_select(0, self._readers).view(used, keys.shape[1], -1, size)
        outputs, totals = _attend(
            queries, _paged(keys, used), _paged(values, used), self._biases[scoring.window], scoring
        )
        totals = totals.index_select(0, self._pages).view(rows, -1, heads).add_(self._padding)
        weights = totals.softmax(1)
        if scoring.sinks is not None:
            weights *= torch.sigmoid(totals.logsumexp(1, keepdim=True) - scoring.sinks)
        outputs = outputs.index_select(0, self._pages).view(*weights.shape, -1)
        return (outputs * weights.unsqueeze(3)).sum(1).to(query.dtype)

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


def lay_out(pool: PagePool, spans: Sequence[Span]) -> tuple[RaggedBatch, Tensor]:
    """The batch for spans whose pages exist, and the place of each span's last token in it."""
    kernel = use_triton(pool.device)
    if not kernel:
        pool.compact()
    alone = [span.stop - span.start > 1 and not (kernel and span.stop <= _SHORT_ROW) for span in spans]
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


def _paged(plane: Tensor, pages: int) -> Tensor:
    """The first pages of a plane as [pages, heads, PAGE, size], in one call."""
    _, heads, size = plane.shape
    return plane.as_strided((pages, heads, PAGE, size), (PAGE * heads * size, size, heads * size, 1))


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
