"""The edge's life: its socket, its housekeeping, and its end."""

import asyncio
import contextlib
import io
import logging
import math
import os
import resource
import signal
import socket
import time
from pathlib import Path
from typing import Any

from posttrain.sandbox.edge.core import Edge
from posttrain.sandbox.edge.resources import adopt_orphans
from posttrain.sandbox.errors import SandboxError, encode_error
from posttrain.sandbox.home import LOCK_NAME
from posttrain.sandbox.substrates.rootless import enter_user_namespace
from posttrain.sandbox.wire import PROTOCOL_VERSION, SIZE, pack, unpack

_REQUESTS = {"open", "run", "set_ttl", "close", "forget", "status", "statuses", "entry", "names", "has", "room"}
_CHECK_SECONDS = 0.25
_SWEEP_SECONDS = 10

logger = logging.getLogger(__name__)


class Stopping(ConnectionError):
    """This edge takes no more requests. The client sends its own to the next one."""


class Server:
    """Build it on a running loop, with what `home.claim` returned. `done` ends when the lock is free again."""

    def __init__(self, home: Path, lock: io.FileIO, listener: socket.socket, idle_seconds: float = math.inf) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each sandbox and each waiting client takes some
        adopt_orphans()
        self._idle_seconds, self._home, self._lock = idle_seconds, home, lock
        self._stopping, self._stopped = asyncio.Event(), asyncio.Event()
        self._answering, self._last_busy = 0, time.monotonic()
        self._connections: set[asyncio.StreamWriter] = set()
        self._edge = asyncio.create_task(_recovered(home))
        self.done = asyncio.create_task(self._serve(listener))

    def stop(self) -> None:
        self._stopping.set()

    async def answer(self, message: bytes) -> bytes:
        version, request, fields = unpack(message)
        if request == "stop":  # in every version, so that any client can make way for its own
            self.stop()
            await self._stopped.wait()
            return pack({"value": None})
        if request != "run" and self._evicted():
            self.stop()
        if self._stopping.is_set():
            await self._stopped.wait()  # or the client would use up its attempts on this edge
            raise Stopping
        self._answering += 1
        try:
            return pack({"value": await self._value(version, request, fields)})
        except Exception as error:
            if not isinstance(error, SandboxError | ValueError):
                logger.exception("while answering %s", request)
                error = SandboxError(f"the edge failed: {error!r}")
            return pack(encode_error(error))
        finally:
            self._answering -= 1
            self._last_busy = time.monotonic()

    async def _value(self, version: int, request: str, fields: dict[str, Any]) -> Any:
        if version != PROTOCOL_VERSION or request not in _REQUESTS:
            raise SandboxError("the edge is from another version of posttrain; end it with `posttrain sandbox stop`")
        try:
            edge = await asyncio.shield(self._edge)
        except Exception:
            self.stop()  # the next client starts another, when the cause may have been mended
            raise
        return await getattr(edge, request)(**fields)

    def _evicted(self) -> bool:
        """Whether the home has been deleted. Whoever did so wants a fresh start, not the old log's results."""
        return not self._lock.closed and os.fstat(self._lock.fileno()).st_nlink == 0

    async def _serve(self, listener: socket.socket) -> None:
        # From Python 3.13 on, start_unix_server looks up the path that was bound, which meant something only then.
        server = await asyncio.start_server(self._talk, sock=listener, backlog=socket.SOMAXCONN, limit=1 << 22)
        try:
            await asyncio.wait([self._edge])
            edge = None if self._edge.exception() else self._edge.result()
            await self._keep_house(edge)
            server.close()
            while edge is not None and (edge.live or self._answering):  # one that is starting comes to life first
                await edge.end_all()
                await asyncio.sleep(0.01)
            if edge is not None:
                await edge.shut_down(replaced=self._evicted() and (self._home / LOCK_NAME).exists())
        finally:
            server.close()
            self._lock.close()
            self._stopped.set()
            await asyncio.sleep(0.01)  # for the last replies
            for writer in self._connections:
                writer.close()

    async def _keep_house(self, edge: Edge | None) -> None:
        sweep, swept = None, -math.inf
        while not self._stopping.is_set():
            now = time.monotonic()
            if self._evicted():
                return self.stop()
            if self._answering or (edge is not None and edge.live):
                self._last_busy = now
            elif now - self._last_busy > self._idle_seconds:
                return self.stop()
            if edge is not None:
                edge.check()
                if now - swept > _SWEEP_SECONDS and (sweep is None or sweep.done()):
                    sweep, swept = asyncio.create_task(edge.sweep()), now
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _CHECK_SECONDS)

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        try:
            with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    (size,) = SIZE.unpack(await reader.readexactly(SIZE.size))
                    reply = await self.answer(await reader.readexactly(size))
                    writer.write(SIZE.pack(len(reply)) + reply)
                    del reply  # it may be large, and the connection idle for long
                    await writer.drain()
        finally:
            self._connections.discard(writer)
            writer.close()


async def _recovered(home: Path) -> Edge:
    edge = Edge(home)
    await edge.recover()
    return edge


def main(home: str, lock: str, listener: str) -> None:
    """The edge as a process of its own, with the descriptors that its first client passed on."""

    async def serve() -> None:
        idle_seconds = float(os.environ.get("POSTTRAIN_SANDBOX_IDLE_SECONDS", 60))
        server = Server(Path(home), io.FileIO(int(lock), "a"), socket.socket(fileno=int(listener)), idle_seconds)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        await server.done

    # The first client's way with signals is not the edge's: with SIGCHLD ignored, every program would seem to succeed.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    enter_user_namespace()
    logging.basicConfig(format="%(asctime)s %(message)s")
    for descriptor in (lock, listener):
        os.set_inheritable(int(descriptor), False)  # an orphan that held the lock would keep the next edge out
    asyncio.run(serve())
