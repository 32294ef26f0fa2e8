"""Turns SIGTERM into a stop at the next point where the ranks can agree on one."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from posttrain.training.errors import Stopped
from posttrain.training.world import World


class StopSignal:
    def __init__(self, world: World) -> None:
        self._world, self._requested = world, False
        self._interrupt: Callable[[], None] | None = None
        self._listens = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._listens:
            self._previous = signal.signal(signal.SIGTERM, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._listens:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    def check(self) -> None:
        """Raise Stopped on every rank if any has had the signal. All ranks call it together."""
        if self._world.max(self._requested):
            raise Stopped

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Call `interrupt` as soon as the signal has come, for work that is too long to wait for."""
        self._interrupt = interrupt
        try:
            if self._requested:
                interrupt()
            yield
        finally:
            self._interrupt = None

    def _on_signal(self, *_: object) -> None:
        self._requested = True
        if self._interrupt is not None:
            self._interrupt()
