"""Decoding steps as CUDA graphs: one launch instead of hundreds."""

import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from posttrain.models.decoding.attention import RaggedBatch, index_arrays, joins_launch
from posttrain.models.decoding.decoder import Output, Span
from posttrain.models.decoding.pages import PagePool

T = TypeVar("T")

_log = logging.getLogger(__name__)

# Up to this many tokens a step waits for the weights, so padding costs less than another capture.
_FREE_TOKENS = 64

# New rows join a graph's step up to this many tokens in all. With a long queue, nearly every step has one.
_MIXED_TOKENS = 512

_PADDING = Span(None, [0], 0, 1)


@dataclass(kw_only=True)
class GraphCounts:
    graphs_captured: int = 0
    graph_failures: int = 0


@dataclass
class _Graph:
    columns: Tensor
    table: Tensor
    keep: Tensor
    replay: Callable[[], Output] | None = None


def worth_a_graph(spans: Sequence[Span]) -> bool:
    """A step in which no row decodes is not repeated often enough."""
    sizes = [span.stop - span.start for span in spans]
    return 1 in sizes and sum(sizes) <= max(_MIXED_TOKENS, len(spans)) and all(map(joins_launch, spans))


class Graphs:
    """One graph for each power of two of tokens, captured on first use. They last as long as the pool's memory."""

    def __init__(self, pool: PagePool, run: Callable[[RaggedBatch, Tensor], Output], counts: GraphCounts) -> None:
        self._pool, self._run, self._counts = pool, run, counts
        self.release()

    def release(self) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._capacity = self._pool.capacity

    def replay(self, spans: Sequence[Span]) -> Output | None:
        """The logits after each span and the routing of their tokens, or None if the model cannot be captured."""
        pool, ends = self._pool, list(itertools.accumulate(span.stop - span.start for span in spans))
        if self._capacity != pool.capacity:
            self.release()
        count = ends[-1]
        fitting = [size for size in self._graphs if count <= size <= max(2 * count - 1, _FREE_TOKENS)]
        size = min(fitting, default=1 << (count - 1).bit_length())
        if size not in self._graphs:
            zeros = partial(torch.zeros, dtype=torch.long, device=pool.device)
            self._graphs[size] = _Graph(zeros(4, size), zeros(size, pool.capacity), zeros(size))
        graph, padding = self._graphs[size], size - count
        tables = [pool.tables[span.row] for span in spans] + [[pool.capacity]] * padding
        columns, table = index_arrays([*spans, *[_PADDING] * padding], tables)
        graph.keep[: len(spans)].copy_(torch.tensor(ends) - 1)
        graph.columns.copy_(torch.from_numpy(columns))
        graph.table[: len(table), : table.shape[1]].copy_(torch.from_numpy(table))
        if graph.replay is None:
            step = partial(self._run, RaggedBatch(pool, graph.columns, graph.table, size), graph.keep)
            try:
                graph.replay = capture(step, pool.device)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                _log.warning("decoding will be slower, because a CUDA graph could not be captured: %s", error)
                self._counts.graph_failures += 1
                return None
            self._counts.graphs_captured += 1
        logits, routing = graph.replay()
        return Output(logits[: len(spans)], routing)


def capture(step: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """A function that repeats the idempotent `step` as a graph. Raises RuntimeError with the cause if there is none."""
    # Autocast's cache would hand the graph weights that are freed when the caller's block ends.
    autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    with torch.cuda.device(device), autocast:
        stream, graph = _capture_stream(device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # Around the capture too, which does not switch back to the caller's stream when it fails.
            with torch.cuda.stream(stream):
                _warm_up(step)
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def replay() -> T:
        with torch.cuda.device(device):
            graph.replay()
        return output

    return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _warm_up(step: Callable[[], object]) -> None:
    """Compile the step's kernels, and find a wait for the GPU before it can spoil a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    waits: dict[int, str] = {}  # each thread's first

    def note(message: Warning | str, _: object, filename: str, lineno: int, *__: object, **___: object) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            waits.setdefault(threading.get_ident(), f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")  # the mode is global, so "error" would break other threads
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if place := waits.get(threading.get_ident()):
        raise RuntimeError(f"the model waits for the GPU at {place}")
