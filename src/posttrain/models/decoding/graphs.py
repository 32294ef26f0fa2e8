"""Passes as CUDA graphs: one launch instead of hundreds. They are kept for as long as they are right."""

import gc
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from posttrain.internals import TorchDispatchMode, tree_leaves

T = TypeVar("T")

_log = logging.getLogger(__name__)

_FIRST_INPUTS = 1 << 18
_POOLED_STREAMS = 32  # torch hands out the same ones in turn

_stream_owners: dict[torch.cuda.Stream, "weakref.ref[_Memory]"] = {}


@dataclass(kw_only=True)
class GraphCounts:
    graphs_captured: int = 0
    graph_failures: int = 0


@dataclass
class _Memory:
    """Where graphs have their temporaries. They share it, so a graph's outputs last until any graph is replayed."""

    device: torch.device

    @cached_property
    def pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        """To capture on. No other live graphs have it: deleting a graph frees the cuBLAS workspace of its stream.

        Earlier streams come first, since some versions of torch keep that workspace for good.
        """
        earlier = [stream for stream in _stream_owners if stream.device == self.device]
        for stream in chain(earlier, (torch.cuda.Stream(self.device) for _ in range(_POOLED_STREAMS))):
            if stream not in _stream_owners or _stream_owners[stream]() is None:
                _stream_owners[stream] = weakref.ref(self)
                return stream
        raise RuntimeError("other engines' graphs hold all CUDA streams")


class Graphs:
    """Graphs by key, captured on first use, and the tensor `inputs` through which they are told what to do.

    A graph holds addresses and no tensors, so the weights and the cache can be freed under it. Whoever may have
    changed anything that a step reads calls `verify` before the next `run`.
    """

    def __init__(self, device: torch.device, enabled: bool, counts: GraphCounts) -> None:
        self.enabled, self._device, self._counts = enabled, device, counts
        self.inputs = torch.zeros(_FIRST_INPUTS, dtype=torch.long, device=device)
        self._signature: list[Any] = []
        self._forget()

    def reserve_inputs(self, size: int) -> None:
        if size > len(self.inputs):
            self.inputs = self.inputs.new_zeros(2 * size)
            self._forget()

    def verify(self, step: Callable[[], object], tensors: Iterable[Tensor]) -> None:
        """Forget all graphs, unless a sample `step` does and returns what it did last time, at the same addresses.

        So a changed hook, adapter or setting is noticed like a moved weight. `tensors` are those that kernels may
        read without torch's knowledge.
        """
        if not self.enabled:
            return
        with _without_autocast_cache():
            step()  # what it makes once and then keeps must exist before the trace, for its address to count
            with _Trace() as trace:
                result = step()
        signature = [result, trace.calls, [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors]]
        if signature != self._signature:
            self._signature = signature
            self._forget()

    def run(self, key: Hashable, step: Callable[[], T]) -> T:
        """`step()`, which must do the same for the same key, and no harm if it is repeated."""
        if self.enabled and key not in self._replays:
            try:
                self._replays[key] = capture(step, self._memory)
                self._counts.graphs_captured += 1
            except torch.OutOfMemoryError:
                self._forget()
                raise
            except RuntimeError as error:
                _log.warning("decoding will be slower, because a CUDA graph could not be captured: %s", error)
                self._counts.graph_failures += 1
                self.enabled = False
                self._forget()
        return self._replays.get(key, step)()

    def _forget(self) -> None:
        self._replays: dict[Hashable, Callable[[], Any]] = {}
        self._memory = _Memory(self._device)


class _Trace(TorchDispatchMode):
    """Notes every operator with its arguments, and the address of each tensor that no earlier one touched."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append([func, *map(self._describe, tree_leaves((args, kwargs)))])
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            self._describe(leaf)
        return result

    def _describe(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return repr(value)  # NaN equals itself as text
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return object()  # its memory cannot be seen, so it equals nothing
        address = value.untyped_storage().data_ptr()
        is_new = address not in self._known
        self._known.add(address)
        return address if is_new else None, value.storage_offset(), value.shape, value.stride(), value.dtype


def capture(step: Callable[[], T], memory: _Memory) -> Callable[[], T]:
    """A function that repeats the idempotent `step` as a graph. Raises RuntimeError with the cause if there is none."""
    with torch.cuda.device(memory.device), _without_autocast_cache():
        stream, graph = memory.stream, torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # Around the capture too, which does not switch back to the caller's stream when it fails.
            with torch.cuda.stream(stream):
                # The first run may wait for what happens once, as when torch.compile tunes a kernel.
                if _find_wait(step) and (place := _find_wait(step)):
                    raise RuntimeError(f"the model waits for the GPU at {place}")
                capturing = torch.cuda.graph(graph, memory.pool, stream, capture_error_mode="thread_local")
                with _without_garbage_collection(), capturing:
                    output = step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def replay() -> T:
        with torch.cuda.device(memory.device):  # which also keeps the stream taken while the graph lives
            graph.replay()
        return output

    return replay


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would hand a graph weights that are freed when the caller's block ends."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It might free another engine's graphs or arenas, and both are illegal during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _find_wait(step: Callable[[], object]) -> str | None:
    """Run the step, which compiles its kernels. Gives the place of a wait for the GPU, which would spoil a capture."""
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
    return waits.get(threading.get_ident())
