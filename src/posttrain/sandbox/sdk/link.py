"""Getting a request to an edge, and its reply back."""

import atexit
import functools
import os
import socket
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, Protocol

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.home import home_path
from posttrain.sandbox.sdk.launch import OUTPUT_NAME, connect
from posttrain.sandbox.sdk.waiting import Waiting
from posttrain.sandbox.wire import PROTOCOL_VERSION, SIZE, pack, value_of

_ATTEMPTS = 3
_IDLE_CONNECTIONS = 64
_FIRST_READ = 4096

# A connection carries one request at a time. Sharing the idle ones lets a handle hold nothing that needs closing.
_idle: defaultdict[Path, list[socket.socket]] = defaultdict(list)


@atexit.register
def _close_idle() -> None:
    for connections in _idle.values():
        while connections:
            connections.pop().close()


os.register_at_fork(after_in_child=_close_idle)


class Unreachable(SandboxError):
    """No reply came, so the edge may or may not have got the request."""


class HostLost(Unreachable, SandboxLost):
    """The host is gone, with its sandboxes and their logs."""


class Link(Protocol):
    waiting: Waiting

    async def exchange(self, request: bytes, naming: bool) -> bytes | bytearray:
        """A `naming` request can take a name or free it."""


class LocalLink:
    def __init__(self, waiting: Waiting, home: Path) -> None:
        self.waiting, self.home = waiting, home

    async def exchange(self, request: bytes, naming: bool = False) -> bytearray:
        idle, attempts = _idle[self.home], 0
        while attempts < _ATTEMPTS:
            try:
                connection = idle.pop()
            except IndexError:
                connection = await self.waiting.run(lambda: connect(self.home))
                attempts += 1
            try:
                await self.waiting.send(connection, SIZE.pack(len(request)) + request)
                reply = await self._receive(connection)
            except ConnectionError:
                connection.close()
                continue
            except BaseException:
                connection.close()
                raise
            if len(idle) < _IDLE_CONNECTIONS:
                idle.append(connection)
            else:
                connection.close()
            return reply
        raise Unreachable(f"the edge keeps ending before it answers; {self.home / OUTPUT_NAME} may say why")

    async def _receive(self, connection: socket.socket) -> bytearray:
        buffer = bytearray(_FIRST_READ)
        filled = await self._fill(connection, buffer, 0, SIZE.size)
        end = SIZE.size + SIZE.unpack_from(buffer)[0]
        if end > filled:
            buffer += bytes(max(0, end - len(buffer)))
            await self._fill(connection, buffer, filled, end)
        return buffer[SIZE.size : end]

    async def _fill(self, connection: socket.socket, buffer: bytearray, filled: int, at_least: int) -> int:
        while filled < at_least:
            with memoryview(buffer)[filled:] as rest:
                if not (count := await self.waiting.receive_into(connection, rest)):
                    raise ConnectionResetError
            filled += count
        return filled


def edge_kind(edge: str | None) -> str:
    edge = edge or os.environ.get("POSTTRAIN_SANDBOX_EDGE") or "local"
    if edge not in ("local", "ray"):
        raise ValueError(f"edge must be 'local' or 'ray', not {edge!r}")
    return edge


def link_to(name: str, edge: str | None, waiting: Waiting, near: str | None = None) -> Link:
    """The edge that has a name. A new name goes to that of the name `near`, if any."""
    if edge_kind(edge) == "local":
        return LocalLink(waiting, home_path())
    from posttrain.sandbox.cluster.client import NameLink

    return NameLink(waiting, name, near)


async def ask(link: Link, request: str, **fields: Any) -> Any:
    return value_of(await link.exchange(pack([PROTOCOL_VERSION, request, fields]), request in ("open", "forget")))


def asker() -> str:
    """Who this process is, for the log."""
    return _asker(os.getpid())


@functools.cache
def _asker(pid: int) -> str:
    program = Path(sys.argv[0]).name if sys.argv else ""
    return (
        f"{program if program.isprintable() else ascii(program)} pid {pid} uid {os.getuid()} on {socket.gethostname()}"
    )
