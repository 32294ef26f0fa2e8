"""Decides which rows run, which share a prefill and which give way. It touches no tensor."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from posttrain.rollout.request import Request

# A shorter common prefix is not worth a wait and a copy.
_LEAST_SHARED = 16

# A row is admitted only if all can grow by so many tokens, and by this share, or it would soon be evicted.
_HEADROOM, _HEADROOM_SHARE = 64, 1 / 16


@dataclass(eq=False, slots=True)
class Row:
    request: Request
    tokens: list[int]  # the prompt and the completion so far
    seed: int
    stop_ids: frozenset[int]
    final_length: int
    prompt_hash: int  # rows with the same one are a group
    is_removed: bool = False  # a pass that holds it may still be on the device
    cached: int = 0
    source: "Row | None" = None  # it waits to copy the first `shared` tokens' cache from this row
    shared: int = 0
    routing: np.ndarray | None = None  # where it is kept: the experts of the `cached` positions, and room for more

    @classmethod
    def start(cls, request: Request, generated: Sequence[int]) -> "Row":
        tokens = [*request.prompt_ids, *map(int, generated)]
        final_length = len(request.prompt_ids) + request.max_new_tokens
        stop_ids, prompt_hash = frozenset(request.stop_ids), hash(tuple(request.prompt_ids))
        return cls(request, tokens, request.effective_seed, stop_ids, final_length, prompt_hash)

    def forget_cache(self) -> None:
        self.cached, self.source, self.routing = 0, None, None

    def keep_routing(self, start: int, routing: np.ndarray) -> None:
        if self.routing is None:
            self.routing = np.empty((self.final_length, *routing.shape[1:]), routing.dtype)
        self.routing[start : start + len(routing)] = routing

    @property
    def finished(self) -> bool:
        sampled = len(self.tokens) > len(self.request.prompt_ids)
        return len(self.tokens) >= self.final_length or (sampled and self.tokens[-1] in self.stop_ids)


@dataclass(frozen=True)
class Limits:
    """`crops` and `chunks` are the decoder's."""

    rows: int
    prefill_tokens: int
    budget: int
    bytes_for: Callable[[Sequence[int]], int]
    crops: bool
    chunks: bool


class Scheduler:
    """First come, first served. The newest rows give way, and the oldest always runs, so every row finishes."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[str, Row] = OrderedDict()
        self.running: dict[str, Row] = {}

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self.waiting or request_id in self.running

    def add(self, row: Row) -> None:
        self.waiting[row.request.id] = row

    def remove(self, request_id: str) -> Row | None:
        row = self.running.pop(request_id, None)
        if row is None:
            return self.waiting.pop(request_id, None)
        if orphans := [other for other in self.running.values() if other.source is row]:
            for orphan in orphans:
                orphan.source = None
        return row

    def requeue(self, row: Row) -> None:
        """Put a running row first in the queue, without its cache."""
        self.remove(row.request.id)
        row.forget_cache()
        self.add(row)
        self.waiting.move_to_end(row.request.id, last=False)

    def evict(self, limits: Limits) -> list[Row]:
        """Requeue rows until the others have room for their next token."""
        rows, evicted = list(self.running.values()), []
        while len(rows) > 1 and limits.bytes_for([len(row.tokens) for row in rows]) > limits.budget:
            evicted.append(rows.pop())
            self.requeue(evicted[-1])
        return evicted

    def admit(self, limits: Limits) -> list[Row]:
        if not self.waiting or len(self.running) >= limits.rows:
            return []
        lengths, admitted = [_soon(row) for row in self.running.values()], []
        while self.waiting and len(self.running) < limits.rows:
            row = next(iter(self.waiting.values()))
            lengths.append(_soon(row))
            if self.running and limits.bytes_for(lengths) > limits.budget:
                break
            self.running[row.request.id] = self.waiting.pop(row.request.id)
            admitted.append(row)
        return admitted

    def find_sources(self, admitted: Sequence[Row], limits: Limits) -> None:
        """Point each new row without a cache at the earlier row with which it has the most in common."""
        fresh = {row: None for row in admitted if not row.cached}
        known = sorted((row for row in self.running.values() if row not in fresh), key=_tokens)
        for row in fresh:
            place = bisect.bisect(known, row.tokens, key=_tokens)
            for neighbour in known[max(place - 1, 0) : place + 1]:
                source, shared = _offer(neighbour, row, limits)
                if shared > (row.shared if row.source else 0):
                    row.source, row.shared = source, shared
            known.insert(place, row)

    def take_forks(self) -> list[tuple[Row, Row]]:
        """Pairs of a source and a row whose shared tokens are cached by now. The row counts as having them."""
        forks = []
        for row in self.running.values():
            if row.source and row.source.cached >= row.shared:
                forks.append((row.source, row))
                row.cached, row.source = row.shared, None
        return forks

    def plan(self, limits: Limits) -> list[tuple[Row, int]]:
        """The rows of the next pass, each with the length that its cache reaches. Prefill never stalls decoding."""
        branches: dict[Row, int] = {}
        if not limits.crops:
            for row in self.running.values():
                if row.source:
                    branches[row.source] = min(row.shared, branches.get(row.source, row.shared))
        room, work = limits.prefill_tokens, []
        for row in self.running.values():
            if row.source:
                continue
            stop = branches.get(row, len(row.tokens))
            if stop - row.cached > 1:
                if room <= 0:
                    continue
                if limits.chunks:
                    stop = min(stop, row.cached + room)
                elif row.cached and not limits.crops:
                    stop = row.cached + 1
                room -= stop - row.cached
            work.append((row, stop))
        return work


def _tokens(row: Row) -> list[int]:
    return row.tokens


def _soon(row: Row) -> int:
    return min(len(row.tokens) + max(_HEADROOM, int(_HEADROOM_SHARE * len(row.tokens))), row.final_length)


def _offer(source: Row, row: Row, limits: Limits) -> tuple[Row, int]:
    """Who can give `row` its common prefix with `source`, and how many tokens of it."""
    pairs = enumerate(zip(source.tokens, row.tokens, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(source.tokens), len(row.tokens)))
    while source.source and source.shared >= shared:
        source = source.source
    if shared == len(row.tokens) == len(source.tokens):
        return source, shared  # a twin, which also takes the logits
    shared = min(shared, len(row.tokens) - 1)
    reachable = limits.crops or (limits.chunks and shared >= (source.shared if source.source else source.cached))
    return source, shared if reachable and shared >= _LEAST_SHARED else 0
