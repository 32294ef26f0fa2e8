"""Everything that a sandbox with a lasting agent does the same way, whatever isolates it."""

import asyncio
import errno
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Any

from posttrain.sandbox.guest import calls
from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.guest.client import GRACE_SECONDS, Exchange, GuestClient
from posttrain.sandbox.results import CallResult, ExecResult, TerminalOutput
from posttrain.sandbox.spec import MIB, Command, Spec, check_path, check_text
from posttrain.sandbox.substrates.base import Instance

MAX_FILE_BYTES = 256 * MIB
MAX_TERMINALS = 16
MAX_TYPED_BYTES = MIB

# Files move through commands, so a path or a link reaches no further than any command could. They exit with an errno.
_READ = f"""[ -e "$1" ] || exit {errno.ENOENT}; [ -d "$1" ] && exit {errno.EISDIR}; [ -f "$1" ] || exit {errno.EINVAL}
[ "$("$0" stat -Lc %s -- "$1")" -lt "$2" ] || exit {errno.EFBIG}; exec "$0" head -c "$2" <"$1" """
_WRITE = f"""[ -d "$1" ] && exit {errno.EISDIR}; [ -e "$1" ] && [ ! -f "$1" ] && exit {errno.EINVAL}
[ -d "$2" ] || "$0" mkdir -p -- "$2" || exit 1; "$0" cat >"$1" || exit 1; [ -z "$3" ] || "$0" chmod -- "$3" "$1" """
_CAUSES = (errno.ENOSPC, errno.EROFS, errno.EACCES, errno.EPERM)
_PATH_CAUSES = (errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)


@dataclass
class _Terminal:
    exchange: Exchange
    typed: list[int]  # the size of each write that the program has not taken yet


class GuestInstance(Instance):
    """Subclasses call `connect` once the agent is on its way, and `disconnect` when they destroy the sandbox."""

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
        env, workdir = calls.settings(self.spec, env, workdir)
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

    def quiet(self) -> AbstractAsyncContextManager[None]:
        return self.client.quiet()

    async def exec(self, command: Command) -> ExecResult:
        for path, data in command.files.items():
            await self.write_file(path, data)
        what = (*calls.program(command), command.cwd, command.env)
        return (await self._run(wire.RUN, what, command.stdin, command.timeout))[0]

    async def call(
        self,
        source: str,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> CallResult:
        request = calls.encode_call(source, name, args, kwargs)
        return calls.decode_call(*await self._run(wire.RUN, (wire.PYTHON, [], None, {}), request, timeout))

    async def shell(self, script: str, timeout: float | None = None) -> ExecResult:
        encoded = check_text("a script", script).encode(errors="surrogateescape")
        async with self._shell:
            return (await self._run(wire.SHELL, encoded, b"", timeout))[0]

    async def read_file(self, path: str, max_bytes: int | None = None) -> bytes:
        limit = MAX_FILE_BYTES if max_bytes is None else max_bytes
        if type(limit) is not int or not 0 <= limit < 1 << 62:
            raise ValueError(f"max_bytes must be a number of bytes, not {limit!r}")
        try:
            if len(data := await self._transfer(_READ, path, [str(limit + 1)], b"", limit + wire.CHUNK)) <= limit:
                return data
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
        raise ValueError(f"{path} is larger than {limit} bytes")

    async def write_file(self, path: str, data: bytes, mode: int | None = None) -> None:
        if not isinstance(data, bytes):
            raise ValueError(f"a file's content must be bytes, not {type(data).__name__}")
        if mode is not None and (type(mode) is not int or not 0 <= mode <= 0o7777):
            raise ValueError(f"mode must be permission bits such as 0o755, not {mode!r}")
        if check_path(path).endswith("/"):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        folder = path.rpartition("/")[0] or "."
        await self._transfer(_WRITE, path, [folder, "" if mode is None else f"{mode:o}"], data, wire.CHUNK)

    async def open_terminal(self, command: str | None = None, rows: int = 24, columns: int = 80) -> int:
        _check_size(rows, columns)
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
        exchange = self._terminal(terminal).exchange
        unread = exchange.outputs[wire.STDOUT]
        searched = 0

        def done() -> bool:
            nonlocal searched
            start, searched = max(0, searched - len(until or b"")), len(unread)
            return exchange.ending is not None or (unread.find(until, start) >= 0 if until else bool(unread))

        with suppress(TimeoutError):
            async with asyncio.timeout(timeout and calls.seconds(self.spec, timeout)):
                await self.client.until(exchange, done)
        data = bytes(unread + exchange.outputs[wire.STDERR])
        for output in exchange.outputs:
            output.clear()
        exchange.room += len(data)
        self.client.send(wire.CREDIT, exchange.id, len(data))
        return TerminalOutput(data, exchange.ending[0] if exchange.ending else None)

    async def resize_terminal(self, terminal: int, rows: int, columns: int) -> None:
        _check_size(rows, columns)
        self.client.send(wire.RESIZE, self._terminal(terminal).exchange.id, rows, columns)

    async def close_terminal(self, terminal: int) -> None:
        """The agent takes requests in order, so the next one finds the terminal's processes dead."""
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
            kind, what, stdin, calls.seconds(self.spec, timeout), self.spec.limits.output_bytes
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


def _check_size(rows: int, columns: int) -> None:
    if not all(type(size) is int and 0 < size < 1 << 16 for size in (rows, columns)):
        raise ValueError(f"a terminal cannot have {rows!r} rows and {columns!r} columns")
