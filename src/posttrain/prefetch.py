"""Loads tensors ahead of their use: on a thread, and on CUDA through a side stream."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from posttrain.internals import tree_leaves

T = TypeVar("T")


class Load(NamedTuple, Generic[T]):
    nbytes: int
    run: Callable[[], T]  # returns tensors, alone or in lists, tuples and dicts


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy through pinned memory that does not hold up the host."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Prefetcher(Generic[T]):
    """Runs loads in order, at most `depth` ahead of the caller and within `budget` bytes. Both may be changed.

    A load counts against the budget from its start until the caller releases it. The one that the caller is waiting
    for starts whatever the budget, so a budget that is too small costs time and never progress.
    """

    def __init__(self, loads: Iterable[Load[T]], device: torch.device, budget: float, depth: int) -> None:
        self.budget, self.depth = budget, depth
        self.waited_seconds = self.loading_seconds = 0.0
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._changed = threading.Condition()
        self._ready: deque[tuple[Any, torch.cuda.Event | None]] = deque()
        self._last_uses: list[torch.cuda.Event] = []
        self._held = 0
        self._waiting = self._closed = False
        self._end: BaseException | None = None
        self._thread = threading.Thread(target=self._work, args=(loads,), name="posttrain-prefetch", daemon=True)
        self._thread.start()
        _STARTED.add(self)

    def take(self) -> T:
        """The next result, ready for the current stream. Raises what its load raised, or StopIteration at the end."""
        start = time.perf_counter()
        with self._changed:
            self._waiting = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ready or self._end is not None)
            self._waiting = False
            if not self._ready and self._end is not None:
                raise self._end
            result, loaded = self._ready.popleft()
            self._changed.notify_all()
        self.waited_seconds += time.perf_counter() - start
        if loaded is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(loaded)
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.is_cuda:
                    tensor.record_stream(stream)
        return result

    def release(self, nbytes: int) -> None:
        """Say that a result of this size has been dropped."""
        with self._changed:
            self._held -= nbytes
            if self._stream is not None:
                self._last_uses.append(torch.cuda.current_stream(self._device).record_event())
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()
        self._ready.clear()

    def _work(self, loads: Iterable[Load[T]]) -> None:
        end: BaseException = StopIteration()
        try:
            with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext(), torch.no_grad():
                for load in loads:
                    if not self._admit(load.nbytes):
                        break
                    self._run(load)
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()

    def _admit(self, nbytes: int) -> bool:
        def may_start() -> bool:
            fits = self._held + nbytes <= self.budget and len(self._ready) < self.depth
            return self._closed or fits or (self._waiting and not self._ready)

        with self._changed:
            self._changed.wait_for(may_start)
            self._held += nbytes
            last_uses, self._last_uses = self._last_uses, []
        # The host runs ahead of the GPU: released memory is free only once the GPU has finished with it too.
        for event in last_uses:
            event.synchronize()
        return not self._closed

    def _run(self, load: Load[T]) -> None:
        start = time.perf_counter()
        item = [(load.run(), None if self._stream is None else self._stream.record_event())]
        with self._changed:
            self.loading_seconds += time.perf_counter() - start
            self._ready.append(item.pop())  # no reference stays here, so the caller can free the result
            self._changed.notify_all()


_STARTED: WeakSet[Prefetcher[Any]] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Python stops a daemon thread wherever it is, and stopping one inside torch aborts the process."""
    for prefetcher in list(_STARTED):
        prefetcher.close()
