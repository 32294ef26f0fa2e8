"""Passes that keep a GPU busy. Each takes at most one upload and one wait, and includes the sampler.

While the same rows decode, their tokens and positions stay on the device, and the next pass starts before the host has
seen the last one's tokens. Such a pass also drafts tokens and verifies them. A token's noise depends only on its seed
and position, so a draft is right exactly if the sampler draws it, and the tokens are those of plain decoding.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.models.decoding import transfers
from posttrain.models.decoding.attention import TiledBatch, place_tokens, split_by_span, tile_spans
from posttrain.models.decoding.decoder import SamplingPatch, Span
from posttrain.models.decoding.graphs import GraphCounts, Graphs
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.models.decoding.pages import PAGE
from posttrain.models.decoding.transfers import Shapes, pack, start_download, unpack, upload
from posttrain.models.routing import has_routing
from posttrain.rollout.local.sampler import Drawn, Needs, Sampler
from posttrain.rollout.local.scheduler import Row
from posttrain.rollout.local.weights import WeightChangeCheck

# A pass with a prefill is a graph if it has up to this many tokens. With a long queue, most passes have a short one.
MIXED_TOKENS = 512
# Up to this many tokens a pass waits for the weights, so padding costs less than another graph.
_FREE_TOKENS = 64

# Drafts fill a pass up to so many tokens: twice as many where reading the cache, which they spare, takes most of it.
DRAFTED_PASS_TOKENS = 256
_DRAFT_SOURCES = 8  # a row, and others of its group

_SPARE_COLUMNS = 16  # pages by which the longest row can grow before its batch is laid out again


class WeightsChanged(Exception):
    """The last pass may have run on other weights than its cache came from."""


@dataclass(kw_only=True)
class PassCounts(GraphCounts):
    passes: int = 0
    computed_tokens: int = 0  # run through the model, in prefill or in decoding
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones


class Sampled(NamedTuple):
    rows: Sequence[Row]  # one for each token; a row's come in order, and may run past its end
    drawn: Drawn
    routing: np.ndarray | None = None  # of the position before each token, unless its row has that already


@dataclass
class _Batch:
    """Rows that decode, and what the host knows of them."""

    rows: list[Row]
    width: int  # a row's tokens in a pass: its last, and the drafts
    lengths: np.ndarray  # before the pass that is on the device
    ends: np.ndarray  # no position from here on is computed
    pages: np.ndarray  # how many each row has
    table: np.ndarray
    shapes: Shapes
    needs: Needs
    state_input: Tensor  # the rows' tokens and positions
    table_input: Tensor
    results: list[Any] = field(default_factory=list)  # of the pass that is on the device


def drafts_for(rows: int, most: int, cache_bytes: float, weight_bytes: float, has_experts: bool) -> int:
    """How many tokens each row drafts. More tokens would make a mixture of experts read more of its weights."""
    room = DRAFTED_PASS_TOKENS if cache_bytes >= weight_bytes else 0 if has_experts else DRAFTED_PASS_TOKENS // 2
    return max(min(most, room // rows - 1), 0)


class DeviceLoop:
    """For a paged decoder that uses the kernels, and weights that stay as they are.

    If `weight_check` is set, its values come down with each pass's results, and a change raises WeightsChanged.
    """

    def __init__(
        self,
        decoder: PagedDecoder,
        graphs: Graphs,
        patch: SamplingPatch,
        sampler: Sampler,
        most_drafts: int,
        counts: PassCounts,
    ) -> None:
        self._decoder, self._pool, self._graphs, self._patch = decoder, decoder.pool, graphs, patch
        self._sampler, self._most_drafts, self._counts = sampler, most_drafts, counts
        model = decoder.call.model
        self._weight_bytes = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        self._has_experts = has_routing(model)
        self._verified_capacity = 0
        self._batch: _Batch | None = None
        self.weight_check: WeightChangeCheck | None = None

    @property
    def is_decoding(self) -> bool:
        """Whether a pass is on the device, for `collect`."""
        return self._batch is not None

    def run(self, spans: Sequence[Span], rows: Sequence[Row], places: Sequence[int]) -> tuple[Drawn, list[np.ndarray]]:
        """Any pass. Gives the token after `spans[place]` for each of `rows`, and the routing of each span if kept."""
        for span in spans:
            self._pool.extend(span.row, span.stop)
        order, table, narrow, wide = tile_spans(self._pool, spans)
        *tokens, last = place_tokens(spans, order, table)
        settings, needs = self._sampler.settings([row.request for row in rows], [row.seed for row in rows])
        arrays = [*tokens, narrow, wide, last[list(places)], settings, table]
        count, draws = len(tokens[0]), max(len(rows), 1)
        # A pass in which no row decodes is not repeated often enough for a graph.
        if is_graph := self._graphs.enabled and len(narrow) > 0 and count <= MIXED_TOKENS:
            count = _power_of(2, max(count, draws, _FREE_TOKENS))
            draws = _power_of(2, max(draws, len(narrow), _FREE_TOKENS))
            tiles = [draws, _power_of(4, max(len(wide), 4))]
        else:
            tiles = [len(narrow), len(wide)]
        shapes = self._upload(*pack(arrays, [count] * 3 + tiles + [draws, draws, len(table)]))
        step = partial(self._any_pass, self._graphs.inputs, shapes, needs)
        outputs = self._graphs.run((shapes, needs), step) if is_graph else step()
        results: list[Any] = list(map(start_download, outputs))
        self._fence()()
        token_ids, logprobs, support = (None if part is None else part[: len(rows)] for part in results[:3])
        assert token_ids is not None and logprobs is not None
        drawn = Drawn(token_ids.tolist(), logprobs.tolist(), support).check([row.request for row in rows])
        return drawn, [] if results[3] is None else split_by_span(results[3], spans, last.tolist())

    def start_decoding(self, rows: Sequence[Row]) -> None:
        """For rows whose caches lack only their last token. Waits for nothing."""
        pool = self._pool
        pages = np.array([len(pool.extend(row, len(row.tokens))) for row in rows])
        lengths, ends = np.array([(len(row.tokens), row.final_length - 1) for row in rows]).T
        cache_bytes = pages.sum() * pool.page_bytes
        drafts = drafts_for(len(rows), self._most_drafts, cache_bytes, self._weight_bytes, self._has_experts)
        width = 1 if self._add_pages(rows, pages, np.minimum(lengths + drafts, ends)) is None else 1 + drafts

        spans = [Span(row, row.tokens, len(row.tokens) - 1, len(row.tokens) - 1 + width) for row in rows]
        order, table, narrow, wide = tile_spans(pool, spans, width, _SPARE_COLUMNS)
        rows, lengths, ends = [rows[index] for index in order], lengths[order], ends[order]
        settings, needs = self._sampler.settings([row.request for row in rows], [row.seed for row in rows])
        tokens, table_starts = np.array([row.tokens[-1] for row in rows]), np.arange(len(rows)) * table.shape[1]
        arrays = [tokens, lengths - 1, ends, table_starts, _draft_sources(rows), settings, narrow, wide, table]
        count = _power_of(2, len(rows) * width) // width
        wide_count = _power_of(4, max(len(wide), 4)) if len(wide) else 0
        shapes = self._upload(*pack(arrays, [count] * 7 + [wide_count, len(table)]))

        views = self._graphs.inputs[: 2 * count], unpack(self._graphs.inputs, shapes)[-1]
        self._batch = _Batch(rows, width, lengths, ends, pages[order], table, shapes, needs, *views)
        self._launch(self._batch)

    def collect(self, may_go_on: bool) -> Sampled:
        """The tokens of the pass that is on the device. With `may_go_on`, the next one starts first, if it has room."""
        batch = self._batch
        assert batch is not None
        wait, (token_ids, logprobs, support, routing, counts) = self._fence(), batch.results
        if goes_on := may_go_on and self._make_room(batch):
            self._launch(batch)
        wait()

        counts = counts[: len(batch.rows)]
        batch.lengths += counts
        if not goes_on:
            self._batch = None
            for row, length in zip(batch.rows, batch.lengths.tolist(), strict=True):
                self._pool.trim(row, length)
        owners, offsets = np.nonzero(np.arange(batch.width) < counts[:, None])
        rows, places = [batch.rows[owner] for owner in owners.tolist()], owners * batch.width + offsets
        self._counts.accepted_tokens += len(rows) - len(counts)
        drawn = Drawn(
            token_ids[places].tolist(), logprobs[places].tolist(), None if support is None else support[places]
        )
        return Sampled(rows, drawn.check([row.request for row in rows]), None if routing is None else routing[places])

    def _launch(self, batch: _Batch) -> None:
        key = batch.shapes, batch.needs, batch.width
        *outputs, next_state = self._graphs.run(key, partial(self._decoding_pass, self._graphs.inputs, *key))
        batch.state_input.copy_(next_state)  # outside the graph, which is run once more before it is captured
        batch.results = list(map(start_download, outputs))
        self._counts.passes += 1
        self._counts.computed_tokens += len(batch.rows) * batch.width
        self._counts.drafted_tokens += len(batch.rows) * (batch.width - 1)

    def _make_room(self, batch: _Batch) -> bool:
        """Give the rows pages for one more pass, whatever the one on the device accepts. False if there are none."""
        reach = np.minimum(batch.lengths + (2 * batch.width - 1), batch.ends)
        if reach.max() > batch.table.shape[1] * PAGE:
            return False
        if (grown := self._add_pages(batch.rows, batch.pages, reach)) is None:
            return False
        for index in grown:
            batch.table[index, : batch.pages[index]] = self._pool.tables[batch.rows[index]]
        if grown:
            upload(batch.table.ravel(), batch.table_input)
        return True

    def _add_pages(self, rows: Sequence[Row], pages: np.ndarray, lengths: np.ndarray) -> list[int] | None:
        """Which rows needed more, or None if the pool would have to grow, which moves it. Updates `pages`."""
        missing = (lengths + (PAGE - 1)) // PAGE - pages
        growing = np.flatnonzero(missing > 0).tolist()
        if growing and missing[growing].sum() > self._pool.free_pages:
            return None
        for index in growing:
            pages[index] = len(self._pool.extend(rows[index], lengths[index]))
        return growing

    def _upload(self, packed: np.ndarray, shapes: Shapes) -> Shapes:
        pool, graphs = self._pool, self._graphs
        graphs.reserve_inputs(len(packed))
        if self._verified_capacity != pool.capacity:
            model = self._decoder.call.model
            graphs.verify(self._padding_pass, chain(model.parameters(), model.buffers(), pool.planes, [pool.token_ids]))
            self._verified_capacity = pool.capacity
        upload(packed, graphs.inputs)
        return shapes

    def _fence(self) -> Callable[[], None]:
        """A function that waits for all that was started until now."""
        check = self.weight_check
        values: Any = check and start_download(self._graphs.run(check.addresses, check.read_values))
        wait = transfers.fence(self._pool.device)

        def wait_and_check() -> None:
            wait()
            if check and check.values_changed(values):
                raise WeightsChanged

        return wait_and_check

    def _padding_pass(self) -> object:
        """Runs the model on one token of padding. Returns the numbers that it gave the attention kernel."""
        zero, tile = self._graphs.inputs.new_zeros(1), self._graphs.inputs.new_zeros((1, 5))
        batch = TiledBatch(self._pool, zero, zero, zero, tile, tile[:0], zero)
        with self._patch.applied():
            self._decoder.run(batch, zero)
        return batch.variants

    def _any_pass(self, inputs: Tensor, shapes: Shapes, needs: Needs) -> tuple[Tensor | None, ...]:
        token_ids, positions, slots, narrow, wide, keep, settings, table = unpack(inputs, shapes)
        with self._patch.applied():
            batch = TiledBatch(self._pool, token_ids, positions, slots, narrow, wide, table)
            logits, routing = self._decoder.run(batch, keep)
        return *self._sampler.draw(logits, settings, positions[keep] + 1, needs), routing

    def _decoding_pass(self, inputs: Tensor, shapes: Shapes, needs: Needs, width: int) -> tuple[Any, ...]:
        """Ends with how many of each row's tokens count, and with the rows' next tokens and positions."""
        tokens, starts, ends, table_starts, sources, settings, narrow, wide, table = unpack(inputs, shapes)
        token_ids = tokens[:, None]
        if width > 1:
            from posttrain_kernels.drafts import draft_tokens

            history = self._pool.token_ids, table, table_starts, starts.minimum(ends)
            token_ids = torch.cat([token_ids, draft_tokens(*history, tokens, sources - 1, PAGE, width - 1)], 1)
        positions = starts[:, None] + torch.arange(width, device=inputs.device)
        # A row runs on until the host has seen its end. Past its last position it is padding.
        is_real = positions < ends[:, None]
        positions = positions * is_real
        slots = (table[table_starts[:, None] + positions // PAGE] * PAGE + positions % PAGE) * is_real
        positions = positions.flatten()
        with self._patch.applied():
            batch = TiledBatch(self._pool, token_ids.flatten(), positions, slots.flatten(), narrow, wide, table, width)
            logits, routing = self._decoder.run(batch, torch.arange(len(positions), device=inputs.device))
        settings = settings[:, None].expand(-1, width, -1).flatten(0, 1)
        drawn, logprobs, support = self._sampler.draw(logits, settings, positions + 1, needs)
        by_row = drawn.view(-1, width)
        accepted = ((token_ids[:, 1:] == by_row[:, :-1]) & is_real[:, 1:]).cumprod(1).sum(1)
        next_state = torch.cat([by_row.gather(1, accepted[:, None])[:, 0], starts + accepted + 1])
        return drawn, logprobs, support, routing, accepted + 1, next_state


def _draft_sources(rows: Sequence[Row]) -> np.ndarray:
    """Each row and the next of its group, counted from 1 so that zeros are padding."""
    groups, sources = defaultdict(list), np.zeros((len(rows), _DRAFT_SOURCES), np.int64)
    for index, row in enumerate(rows):
        groups[row.prompt_hash].append(index)
    for members in groups.values():
        count = min(len(members), _DRAFT_SOURCES)
        for place, index in enumerate(members):
            sources[index, :count] = [members[(place + step) % len(members)] + 1 for step in range(count)]
    return sources


def _power_of(base: int, least: int) -> int:
    power = 1
    while power < least:
        power *= base
    return power
