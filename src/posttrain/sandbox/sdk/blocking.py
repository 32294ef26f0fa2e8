"""The same SDK for programs without asyncio."""

import functools
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from posttrain.sandbox.sdk.sandbox import AsyncSandbox, AsyncTerminal
from posttrain.sandbox.sdk.waiting import Blocking, finish

P = ParamSpec("P")
T = TypeVar("T")


class _NeverSuspending(AsyncSandbox):
    _waiting = Blocking


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def blocking(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._inner, *args, **kwargs))

    return blocking


def _opening(method: Callable[P, Coroutine[Any, Any, AsyncSandbox]]) -> Callable[P, "Sandbox"]:
    @functools.wraps(method)
    def opening(*args: P.args, **kwargs: P.kwargs) -> "Sandbox":
        return Sandbox(finish(method(*args, **kwargs)))

    return opening


class Terminal:
    """`AsyncTerminal`, with calls that block."""

    def __init__(self, inner: AsyncTerminal) -> None:
        self._inner = inner

    write = _blocking(AsyncTerminal.write)
    read = _blocking(AsyncTerminal.read)
    resize = _blocking(AsyncTerminal.resize)
    close = _blocking(AsyncTerminal.close)


class Sandbox:
    """`AsyncSandbox`, with calls that block. Threads may share one; its operations still run one at a time."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner = inner

    open = staticmethod(_opening(_NeverSuspending.open))
    exec = _blocking(AsyncSandbox.exec)
    shell = _blocking(AsyncSandbox.shell)
    call = _blocking(AsyncSandbox.call)
    write_file = _blocking(AsyncSandbox.write_file)
    read_file = _blocking(AsyncSandbox.read_file)
    upload = _blocking(AsyncSandbox.upload)
    snapshot = _blocking(AsyncSandbox.snapshot)
    commit = _blocking(AsyncSandbox.commit)
    set_ttl = _blocking(AsyncSandbox.set_ttl)
    status = _blocking(AsyncSandbox.status)
    close = _blocking(AsyncSandbox.close)
    forget = _blocking(AsyncSandbox.forget)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def position(self) -> int:
        return self._inner.position

    @property
    def recorded(self) -> int:
        return self._inner.recorded

    def terminal(self, command: str | None = None, rows: int = 24, columns: int = 80) -> Terminal:
        return Terminal(finish(self._inner.terminal(command, rows, columns)))

    def fork(self, name: str | None = None) -> "Sandbox":
        return Sandbox(finish(self._inner.fork(name)))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        finish(self._inner.__aexit__(kind, error, traceback))

    def __repr__(self) -> str:
        return repr(self._inner)
