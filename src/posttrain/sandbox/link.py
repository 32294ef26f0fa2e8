"""Getting a request to an edge, and its reply back.

The few points at which a client waits are written once for threads and once for asyncio. `Blocking` never suspends,
so `finish` runs a coroutine that uses it to the end in one step, with no loop or thread.
"""

import asyncio
import atexit
import contextlib
import os
import socket
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, TypeVar

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.home import OUTPUT_NAME, connect
from posttrain.sandbox.wire import PROTOCOL_VERSION, SIZE, pack, value_of

T = TypeVar("T")

_ATTEMPTS = 3
_IDLE_CONNECTIONS = 64
_FIRST_READ = 4096

# A connection carries one request at a time. Sharing the idle ones lets a handle hold nothing that needs closing.
_idle: defaultdict[Path, list[socket.socket]] = defaultdict(list)


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a blocking call tried to suspend")


class Blocking:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        with self._lock:
            yield

    async def send(self, connection: socket.socket, data: bytes) -> None:
        if connection.gettimeout() is not None:
            connection.setblocking(True)
        connection.sendall(data, socket.MSG_NOSIGNAL)

    async def receive_into(self, connection: socket.socket, buffer: memoryview) -> int:
        return connection.recv_into(buffer)

    async def run(self, function: Callable[[], T]) -> T:
        return function()

    async def result(self, future: Future[T]) -> T:
        return future.result()


class Asyncio:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    def turn(self) -> asyncio.Lock:
        return self._lock

    async def send(self, connection: socket.socket, data: bytes) -> None:
        if connection.getblocking():
            connection.setblocking(False)
        await asyncio.get_running_loop().sock_sendall(connection, data)

    async def receive_into(self, connection: socket.socket, buffer: memoryview) -> int:
        return await asyncio.get_running_loop().sock_recv_into(connection, buffer)

    async def run(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.shield(asyncio.wrap_future(future))


Waiting = Blocking | Asyncio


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


async def ask(link: Link, request: str, **fields: Any) -> Any:
    return value_of(await link.exchange(pack([PROTOCOL_VERSION, request, fields]), request in ("open", "forget")))
