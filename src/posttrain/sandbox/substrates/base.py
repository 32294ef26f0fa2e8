"""What the edge asks of a substrate, and what they all share. It runs on one asyncio loop, and calls may overlap.

Any method raises SandboxLost once the sandbox has died, and ValueError for bad input or for something that the
substrate does not offer. Paths are resolved inside the sandbox, relative to its workdir.
"""

import asyncio
import errno
import itertools
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.guest.client import GRACE_SECONDS, Exchange, GuestClient
from posttrain.sandbox.images import Image, ImageStore
from posttrain.sandbox.results import CallResult, ExecResult, TerminalOutput
from posttrain.sandbox.spec import (
    MIB,
    Command,
    Spec,
    check_integer,
    check_path,
    check_seconds,
    check_terminal_size,
    check_text,
    checked_env,
)
from posttrain.sandbox.wire import MAX_DATA_BYTES

MAX_TERMINALS = 16
MAX_TYPED_BYTES = MIB

# Files move through commands, so a path or a link reaches no further than any command could. They exit with an errno.
_READ = f"""[ -e "$1" ] || exit {errno.ENOENT}; [ -d "$1" ] && exit {errno.EISDIR}; [ -f "$1" ] || exit {errno.EINVAL}
[ "$("$0" stat -Lc %s -- "$1")" -lt "$2" ] || exit {errno.EFBIG}; exec "$0" head -c "$2" <"$1" """
_WRITE = f"""[ -d "$1" ] && exit {errno.EISDIR}; [ -e "$1" ] && [ ! -f "$1" ] && exit {errno.EINVAL}
[ -d "$2" ] || "$0" mkdir -p -- "$2" || exit 1; "$0" cat >"$1" || exit 1; [ -z "$3" ] || "$0" chmod -- "$3" "$1" """
_CAUSES = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EPERM)
_PATH_CAUSES = (errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)
DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class Instance(ABC):
    """One live sandbox. The edge also calls the shell, file and terminal methods of `GuestInstance` by name."""

    spec: Spec

    @property
    @abstractmethod
    def alive(self) -> bool:
        """False once it is lost or destroyed."""

    @abstractmethod
    async def exec(self, command: Command) -> ExecResult:
        """Returns when the command's first process ends. Background jobs live on, except after a timeout."""

    async def call(
        self,
        source: str,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> CallResult:
        """Runs Python `source` in a new process and calls its function `name`. Arguments and value are JSON."""
        return decode_call(*await self.run_python(encode_call(source, name, args, kwargs), timeout))

    @abstractmethod
    async def run_python(self, request: bytes, timeout: float | None) -> tuple[ExecResult, bytes]:
        """The result of an encoded call, and the JSON of its value."""

    @abstractmethod
    async def snapshot(self, folder: Path) -> None:
        """Saves the state in an empty folder, for `Substrate.start`. The folder outlives this sandbox."""

    @abstractmethod
    async def commit(self, name: str) -> Image:
        """Stores the files that changed as a new layer on top of the sandbox's image."""

    @abstractmethod
    async def memory_bytes(self) -> int:
        """Host memory in use."""

    @abstractmethod
    async def destroy(self) -> None:
        """Leaves no process, mount, cgroup or file. Works on a lost sandbox, and a second time."""


class Substrate(ABC):
    """Makes sandboxes of one kind. `folder` is its own: no other live Substrate may use it. Building one is free."""

    def __init__(self, folder: Path, images: ImageStore) -> None:
        self.folder, self.images = folder, images

    @abstractmethod
    async def start(self, spec: Spec, snapshot: Path | None = None) -> Instance:
        """A new sandbox, ready for commands. With a snapshot, `spec` is that of the sandbox it was taken from.

        Raises IsolationUnavailable if this host cannot isolate it.
        """

    @abstractmethod
    async def reap(self) -> None:
        """Removes what a dead edge left in `folder`. Call it before the first `start`. It needs no privilege or
        program when nothing was left."""

    async def close(self) -> None:
        """Releases what the sandboxes shared (pools, mounted layers). Call it after destroying them."""
        await self.reap()


@dataclass
class _Terminal:
    exchange: Exchange
    typed: list[int]  # the size of each write that the program has not taken yet


class GuestInstance(Instance):
    """A sandbox with a lasting agent, whatever isolates it.

    Subclasses call `connect` once the agent is on its way, and `disconnect` when they destroy the sandbox.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._client: GuestClient | None = None
        self._shell = asyncio.Lock()
        self._terminals: dict[int, _Terminal] = {}
        self._terminal_numbers = itertools.count(1)

    async def connect(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        env: Mapping[str, str],
        workdir: str,
        timeout: float = GRACE_SECONDS,
    ) -> None:
        """`env` and `workdir` are the image's. Raises SandboxLost unless the agent answers within `timeout`."""
        self._client = GuestClient(reader, writer)
        env, workdir = command_settings(self.spec, env, workdir)
        await self._client.ask(wire.HELLO, env, workdir, time.time(), os.urandom(32), timeout=timeout)

    def disconnect(self) -> None:
        if self._client is not None:
            self._client.close("it was destroyed")

    @property
    def client(self) -> GuestClient:
        assert self._client is not None
        self._client.check()
        return self._client

    @property
    def alive(self) -> bool:
        return self._client is not None and self._client.lost is None

    async def exec(self, command: Command) -> ExecResult:
        for path, data in command.files.items():
            await self.write_file(path, data)
        what = (*program_of(command), command.cwd, command.env)
        return (await self._run(wire.RUN, what, command.stdin, command.timeout))[0]

    async def run_python(self, request: bytes, timeout: float | None) -> tuple[ExecResult, bytes]:
        return await self._run(wire.RUN, (wire.PYTHON, [], None, {}), request, timeout)

    async def shell(self, script: str, timeout: float | None = None) -> ExecResult:
        """Runs in the one persistent shell, which keeps its folder, variables and functions. Calls queue up."""
        encoded = check_text("a script", script).encode(errors="surrogateescape")
        async with self._shell:
            return (await self._run(wire.SHELL, encoded, b"", timeout))[0]

    async def read_file(self, path: str, max_bytes: int | None = None) -> bytes:
        """Raises FileNotFoundError, IsADirectoryError or OSError; ValueError past `max_bytes` (None: 256 MiB)."""
        limit = MAX_DATA_BYTES if max_bytes is None else check_integer("max_bytes", max_bytes, 0, MAX_DATA_BYTES)
        try:
            if len(data := await self._transfer(_READ, path, [str(limit + 1)], b"", limit + wire.CHUNK)) <= limit:
                return data
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
        raise ValueError(f"{path} is larger than {limit} bytes")

    async def write_file(self, path: str, data: bytes, mode: int | None = None) -> None:
        """Creates the folders above it. Raises IsADirectoryError or OSError."""
        if not isinstance(data, bytes):
            raise ValueError(f"a file's content must be bytes, not {type(data).__name__}")
        if mode is not None:
            check_integer("mode", mode, 0, 0o7777)
        if check_path(path).endswith("/"):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        folder = path.rpartition("/")[0] or "."
        await self._transfer(_WRITE, path, [folder, "" if mode is None else f"{mode:o}"], data, wire.CHUNK)

    async def open_terminal(self, command: str | None = None, rows: int = 24, columns: int = 80) -> int:
        """Starts a command (None: a shell) on a pseudo-terminal. Returns the terminal's number, counting from 1."""
        check_terminal_size(rows, columns)
        if command is not None:
            check_text("a command", command)
        if len(self._terminals) >= MAX_TERMINALS:
            raise ValueError(f"a sandbox has {MAX_TERMINALS} terminals at most; close one first")
        room = self.spec.limits.output_bytes
        exchange = self.client.open(room + wire.CHUNK)
        self.client.send(wire.TERMINAL, exchange.id, room, command, rows, columns)
        number = next(self._terminal_numbers)
        self._terminals[number] = _Terminal(exchange, [])
        return number

    async def write_terminal(self, terminal: int, data: bytes) -> None:
        found = self._terminal(terminal)
        if not isinstance(data, bytes):
            raise ValueError(f"a terminal takes bytes, not {type(data).__name__}")
        del found.typed[: found.exchange.acknowledged]
        found.exchange.acknowledged = 0
        if sum(found.typed) + len(data) > MAX_TYPED_BYTES:
            raise ValueError(f"a terminal holds {MAX_TYPED_BYTES} bytes at most that its program has not read")
        found.typed.append(len(data))
        self.client.send(wire.INPUT, found.exchange.id, data, False)

    async def read_terminal(self, terminal: int, timeout: float = 1.0, until: bytes | None = None) -> TerminalOutput:
        """All unread output, as soon as there is some (or it holds `until`), the program ends or time is up."""
        exchange = self._terminal(terminal).exchange
        unread = exchange.outputs[wire.STDOUT]
        searched = 0

        def done() -> bool:
            nonlocal searched
            start, searched = max(0, searched - len(until or b"")), len(unread)
            return exchange.ending is not None or (unread.find(until, start) >= 0 if until else bool(unread))

        with suppress(TimeoutError):
            async with asyncio.timeout(timeout and timeout_seconds(self.spec, timeout)):
                await self.client.until(exchange, done)
        data = bytes(unread + exchange.outputs[wire.STDERR])
        for output in exchange.outputs:
            output.clear()
        exchange.room += len(data)
        self.client.send(wire.CREDIT, exchange.id, len(data))
        return TerminalOutput(data, exchange.ending[0] if exchange.ending else None)

    async def resize_terminal(self, terminal: int, rows: int, columns: int) -> None:
        check_terminal_size(rows, columns)
        self.client.send(wire.RESIZE, self._terminal(terminal).exchange.id, rows, columns)

    async def close_terminal(self, terminal: int) -> None:
        """Kills all that was started on it. The agent takes requests in order, so the next one finds that dead."""
        exchange = self._terminal(terminal).exchange
        del self._terminals[terminal]
        self.client.forget(exchange)
        self.client.send(wire.KILL, exchange.id)
        exchange.take(wire.EXIT, wire.ENDING.pack(137, False, False))  # for a read that still waits

    def _terminal(self, number: int) -> _Terminal:
        self.client.check()
        if number not in self._terminals:
            raise ValueError(f"terminal {number!r} is not open")
        return self._terminals[number]

    async def _run(self, kind: int, what: object, stdin: bytes, timeout: float | None) -> tuple[ExecResult, bytes]:
        return await self.client.run(
            kind, what, stdin, timeout_seconds(self.spec, timeout), self.spec.limits.output_bytes
        )

    async def _transfer(self, script: str, path: str, arguments: list[str], data: bytes, room: int) -> bytes:
        what: tuple = (wire.TOOL, [script, check_path(path), *arguments], None, {})
        result, _ = await self.client.run(wire.RUN, what, data, max(self.spec.limits.timeout, GRACE_SECONDS), room)
        if result.exit_code == 0:
            return result.stdout
        message = result.stderr.decode(errors="replace").strip()
        if not message and result.exit_code in (errno.ENOENT, errno.EISDIR, errno.EINVAL, errno.EFBIG):
            reason = "Not a regular file" if result.exit_code == errno.EINVAL else os.strerror(result.exit_code)
            raise OSError(result.exit_code, reason, path)
        number = next((number for number in _CAUSES + _PATH_CAUSES if os.strerror(number) in message), errno.EIO)
        raise OSError(number, message or f"the transfer ended with exit code {result.exit_code}", path)


def command_settings(spec: Spec, image_env: Mapping[str, str], image_workdir: str) -> tuple[dict[str, str], str]:
    """The environment and workdir of a sandbox's commands."""
    workdir = check_text("workdir", spec.workdir or image_workdir)
    return checked_env({**DEFAULT_ENV, **image_env, **spec.env}), workdir


def timeout_seconds(spec: Spec, timeout: float | None) -> float:
    return float(spec.limits.timeout if timeout is None else check_seconds("timeout", timeout))


def program_of(command: Command) -> tuple[int, list[str]]:
    if isinstance(command.args, str):
        return wire.SCRIPT, [str(command.args)]
    return wire.PROGRAM, list(map(str, command.args))


def encode_call(source: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> bytes:
    if not isinstance(source, str) or not isinstance(name, str) or not name.isidentifier():
        raise ValueError("a call needs Python source, and the name of a function in it")
    try:
        return json.dumps([source, name, list(args), dict(kwargs or {})]).encode()
    except TypeError as error:
        raise ValueError(f"a function's arguments must be JSON values: {error}") from None


def decode_call(result: ExecResult, value: bytes) -> CallResult:
    """Exit code 0 means that there is a value, even if the function called `exit(0)`."""
    if result.exit_code == 0:
        try:
            return CallResult(**vars(result), value=json.loads(value))
        except (ValueError, RecursionError):
            problem = b"returned a value that is too large or too deep" if value else b"ended without returning"
            result = replace(result, exit_code=1, stderr=result.stderr + b"the function " + problem + b"\n")
    return CallResult(**vars(result))
