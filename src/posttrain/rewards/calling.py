"""Calls a user's function, sync or async, under a time limit, and turns whatever goes wrong into a value."""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Failure:
    """Stands where a reward could not be computed."""

    reason: str


class _OutOfTime(BaseException):
    """Not an Exception, so that a reward's own `except Exception: return 0` lets it through."""


class Caller:
    """Sync functions run one at a time, so they need not be thread-safe; async ones run `concurrency` at a time."""

    def __init__(self, timeout: float | None, concurrency: int) -> None:
        self._timeout, self._slots = timeout, asyncio.Semaphore(concurrency)
        self._late = Failure(f"no result within {timeout} s")

    def start(self, call: Callable[[], Any]) -> "Future[Any]":
        """The future never raises: it holds the function's value or a Failure."""
        value = self._call(call)
        if inspect.isawaitable(value):
            return asyncio.run_coroutine_threadsafe(self._await(value), event_loop(os.getpid()))
        done: Future[Any] = Future()
        done.set_result(value)
        return done

    def _call(self, call: Callable[[], Any]) -> Any:
        if threading.current_thread() is threading.main_thread():
            try:
                with _alarm(self._timeout):
                    return _caught(call)
            except _OutOfTime:
                return self._late
        values: list[Any] = []  # signals reach only the main thread, so here a late call can only be left behind
        thread = threading.Thread(target=lambda: values.append(_caught(call)), daemon=True)
        thread.start()
        thread.join(self._timeout)
        return values[0] if values else self._late

    async def _await(self, pending: Awaitable[Any]) -> Any:
        async with self._slots:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    value = await pending
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                value = failure(error)
            return self._late if limit.expired() else value


def _caught(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return failure(error)


def failure(error: BaseException) -> Failure:
    return Failure(f"{type(error).__name__}: {error}"[:500])


@contextmanager
def _alarm(seconds: float | None) -> Iterator[None]:
    rung = False

    def ring(*_: object) -> None:
        nonlocal rung
        rung = True
        raise _OutOfTime

    if seconds is None:
        yield
        return
    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # it rings again for a function with a bare `except:`
    try:
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, *timer)
    if rung:  # the function swallowed it and made up a value
        raise _OutOfTime


@cache
def event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, because the HTTP clients of rewards and tools are bound to their first loop."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:  # a task that raises one of these hands it to its caller, but also stops the loop
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="rewards", daemon=True).start()
    return loop
