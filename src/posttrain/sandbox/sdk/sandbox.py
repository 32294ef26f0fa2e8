"""What a sandbox can be asked to do, with asyncio and without."""

import functools
import inspect
import json
import os
import stat
import textwrap
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from types import CodeType, TracebackType
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

from posttrain.sandbox.errors import Diverged
from posttrain.sandbox.link import Asyncio, Blocking, Waiting, finish
from posttrain.sandbox.results import CallResult, ExecResult, Status, TerminalOutput
from posttrain.sandbox.sdk.cursor import Cursor, check_name, edge_kind
from posttrain.sandbox.spec import (
    Command,
    Limits,
    Spec,
    check_integer,
    check_path,
    check_seconds,
    check_terminal_size,
    check_text,
    waived_limits,
)
from posttrain.sandbox.wire import MAX_DATA_BYTES

P = ParamSpec("P")
T = TypeVar("T")


class AsyncSandbox:
    """A handle on a sandbox. Each operation takes the next position in its trajectory log, one at a time.

    Where the log already holds that position, the operation returns what is recorded there and runs nothing.
    """

    _waiting: ClassVar[type[Waiting]] = Asyncio

    def __init__(self, cursor: Cursor, named: bool, edge: str) -> None:
        self._cursor, self._named, self._edge = cursor, named, edge

    @classmethod
    async def open(
        cls,
        name: str | None = None,
        substrate: str | None = None,
        *,
        image: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        limits: Limits | None = None,
        ttl: float | None = None,
        snapshot: str | None = None,
        fast_forward: bool = True,
        edge: str | None = None,
    ) -> Self:
        """Create a sandbox, or attach to the one of this name. A name stands for one sandbox until it is forgotten.

        Args:
            name: None makes one up. The name of a sandbox that has ended gives its recorded results and no more.
            substrate: "container" (the default), "function", "microvm" or "vm".
            image: An imported or committed image's name; for "vm", the path of a disk image.
            ttl: Seconds without an operation after which the sandbox is destroyed. The default is an hour.
            snapshot: Start from what `snapshot()` returned, with the settings of that sandbox.
            fast_forward: False starts at the end of the log instead of its beginning.
            edge: "local" or "ray". The default is $POSTTRAIN_SANDBOX_EDGE, or "local".
        """
        if isinstance(image, os.PathLike) or (substrate == "vm" and isinstance(image, str)):
            image = str(Path(image).absolute())  # the edge has another working folder
        given: dict[str, Any] = {
            "substrate": substrate,
            "image": image,
            "env": env,
            "workdir": workdir,
            "limits": limits,
        }
        given = {field: value for field, value in given.items() if value is not None}
        options = {field: value for field, value in Spec(**given).to_json().items() if field in given}
        if waive := waived_limits():  # the edge's own environment is that of its first client
            options["waive"] = waive
        if limits is not None:
            check_integer("output_bytes", limits.output_bytes, 1, MAX_DATA_BYTES)
        edge = edge_kind(edge)
        cursor = await Cursor.open(cls._waiting(), name, options, ttl, snapshot, fast_forward, edge)
        return cls(cursor, name is not None, edge)

    @property
    def name(self) -> str:
        return self._cursor.name

    @property
    def position(self) -> int:
        """That of the next operation, counting from 0."""
        return self._cursor.position

    @property
    def recorded(self) -> int:
        """The operations that the log held at `open`: 0 in a new sandbox. Positions below it do not run again."""
        return self._cursor.recorded

    async def exec(
        self,
        command: str | Sequence[str],
        timeout: float | None = None,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes | str | None = None,
        files: Mapping[str, bytes | str] | None = None,
    ) -> ExecResult:
        """Run text with `sh -c`, or a list as a program and its arguments. `files` are written first."""
        contents = {path: _as_bytes(content) for path, content in (files or {}).items()}
        checked = Command(command, timeout, cwd, env or {}, _as_bytes(b"" if stdin is None else stdin), contents)
        return await self._cursor.perform(
            "exec",
            args=command,
            timeout=_seconds(timeout),
            cwd=cwd,
            env=checked.env or None,
            stdin=checked.stdin or None,
            files=contents or None,
        )

    async def shell(self, script: str, timeout: float | None = None) -> ExecResult:
        """Run in the one persistent shell, which keeps its folder, variables and functions."""
        return await self._cursor.perform("shell", script=check_text("a script", script), timeout=_seconds(timeout))

    async def call(
        self,
        function: Callable[..., Any] | str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str = "main",
        timeout: float | None = None,
    ) -> CallResult:
        """Call a self-contained Python function, or the function `name` in some source. Values travel as JSON."""
        if not isinstance(function, str):
            name, function = getattr(function, "__name__", name), _source(function)
        if not isinstance(args, list | tuple):
            raise ValueError(f"args must be a list or a tuple, not {type(args).__name__}")
        try:
            arguments = json.dumps([args, dict(kwargs or {})])
        except TypeError as error:
            raise ValueError(f"a function's arguments must be JSON: {error}") from None
        return await self._cursor.perform(
            "call", source=function, name=check_text("name", name), arguments=arguments, timeout=_seconds(timeout)
        )

    async def write_file(self, path: str, data: bytes | str, mode: int | None = None) -> None:
        """Write up to 256 MiB, and create the folders above it. Text is stored as UTF-8."""
        if mode is not None:
            check_integer("mode", mode, 0, 0o7777)
        await self._cursor.perform("write_file", path=check_path(path), data=_as_bytes(data), mode=mode)

    async def read_file(self, path: str, max_bytes: int | None = None) -> bytes:
        """Raises FileNotFoundError as `open` does, and ValueError past `max_bytes` (at most 256 MiB)."""
        if max_bytes is not None:
            check_integer("max_bytes", max_bytes, 0, MAX_DATA_BYTES)
        return await self._cursor.perform("read_file", path=check_path(path), max_bytes=max_bytes)

    async def upload(self, source: str | os.PathLike[str], path: str) -> None:
        """Copy a local file, or the files under a folder, to `path` with their permissions: one position each."""
        source = Path(source)
        inside = sorted(source.rglob("*")) if source.is_dir() else None
        for entry in inside or []:
            if entry.is_symlink() or not (entry.is_dir() or entry.is_file()):  # a link could bring any host file in
                raise ValueError(f"{entry} is not a plain file or folder; send a tar archive instead")
        for file in [source] if inside is None else filter(Path.is_file, inside):
            target = path if inside is None else f"{check_path(path).rstrip('/')}/{file.relative_to(source)}"
            found = file.stat()
            check_integer(f"the size of {file}", found.st_size, 0, MAX_DATA_BYTES)
            data = await self._cursor.link.waiting.run(file.read_bytes)
            await self.write_file(target, data, stat.S_IMODE(found.st_mode))

    async def terminal(self, command: str | None = None, rows: int = 24, columns: int = 80) -> "AsyncTerminal":
        """Start a command, or a shell, on a pseudo-terminal."""
        if command is not None:
            check_text("a command", command)
        number = await self._cursor.perform("open_terminal", command=command, **check_terminal_size(rows, columns))
        return AsyncTerminal(self._cursor, number)

    async def snapshot(self) -> str:
        """Save the state, for `open(snapshot=...)`. It is kept for `ttl` after the last sandbox that uses it ends."""
        return await self._cursor.perform("snapshot")

    async def fork(self, name: str | None = None) -> Self:
        """A new sandbox that starts from this one's present state. Without a name, one follows from this one's."""
        if name is not None:
            check_name(name)
        snapshot = await self.snapshot()
        derived = f"{snapshot}.{self._cursor.trajectory:x}"  # the same in a resumed run, and new once this is forgotten
        child = await self.open(name or derived, snapshot=snapshot, edge=self._edge)
        child._named = self._named or name is not None
        return child

    async def commit(self, image: str) -> None:
        """Store the changed files as a layer on this sandbox's image, and name the result."""
        await self._cursor.perform("commit", name=check_text("an image's name", image))

    async def set_ttl(self, ttl: float) -> None:
        await self._cursor.ask("set_ttl", ttl=float(check_seconds("ttl", ttl)))

    async def status(self) -> Status:
        """The state of now. It takes no position, so a program that is to be resumed must not branch on it."""
        return Status.from_wire(await self._cursor.ask("status"))

    async def close(self) -> None:
        """Destroy the sandbox, even during an operation. The log stays. A second call does nothing."""
        await self._cursor.ask("close")

    async def forget(self) -> None:
        """Destroy the sandbox and delete its log, which frees the name."""
        await self._cursor.ask("forget")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A program that was interrupted, or that strayed from its log, may well be run again and need the sandbox.
        resumable = error is not None and (isinstance(error, Diverged) or not isinstance(error, Exception))
        if not (self._named and resumable):
            await self.close()

    def __repr__(self) -> str:
        return f"<sandbox {self.name!r} at position {self.position}>"


class AsyncTerminal:
    """A pseudo-terminal in a sandbox. Its reads and writes take positions like any other operation."""

    def __init__(self, cursor: Cursor, number: int) -> None:
        self._cursor, self._number = cursor, number

    async def write(self, data: bytes | str) -> None:
        await self._cursor.perform("write_terminal", terminal=self._number, data=_as_bytes(data))

    async def read(self, timeout: float = 1.0, until: bytes | str | None = None) -> TerminalOutput:
        """All unread output, as soon as there is some (or it holds `until`), the program ends or time is up."""
        until = None if until is None else _as_bytes(until)
        return await self._cursor.perform(
            "read_terminal", terminal=self._number, timeout=_seconds(timeout), until=until
        )

    async def resize(self, rows: int, columns: int) -> None:
        await self._cursor.perform("resize_terminal", terminal=self._number, **check_terminal_size(rows, columns))

    async def close(self) -> None:
        """Kill everything that was started on it."""
        await self._cursor.perform("close_terminal", terminal=self._number)


def _as_bytes(data: bytes | str) -> bytes:
    if isinstance(data, str):
        return data.encode(errors="surrogateescape")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ValueError(f"expected bytes or text, not {type(data).__name__}")
    return bytes(data)


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else float(check_seconds("timeout", timeout))


def _source(function: Callable[..., Any]) -> str:
    if not inspect.isfunction(function) or function.__name__ == "<lambda>" or function.__closure__:
        raise ValueError(f"{function!r} must be made with def and use no variable from outside; or pass source text")
    return _source_of_code(function.__code__)


@functools.lru_cache(maxsize=256)  # reading it takes longer than the call
def _source_of_code(code: CodeType) -> str:
    try:
        return textwrap.dedent(inspect.getsource(code))
    except OSError:
        raise ValueError(f"the source of {code.co_name} cannot be found; pass it as text") from None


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

    __exit__ = _blocking(AsyncSandbox.__aexit__)

    def __repr__(self) -> str:
        return repr(self._inner)
