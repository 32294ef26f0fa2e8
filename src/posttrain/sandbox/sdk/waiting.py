"""The few points at which the SDK waits, once for threads and once for asyncio.

`Blocking` never suspends, so `finish` runs a coroutine that uses it to the end in one step, with no loop or thread.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
