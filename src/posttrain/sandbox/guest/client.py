"""The host's end of the line to an agent. Whatever arrives may be forged, so a frame out of place loses the sandbox."""

import asyncio
import itertools
import marshal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.results import ExecResult

GRACE_SECONDS = 60.0  # how long past a command's timeout an agent may stay silent
INPUT_CHUNK = 1 << 18


class Exchange:
    """All that has arrived for one request."""

    def __init__(self, id: int, room: int) -> None:
        self.id = id
        self.room = self.value_room = room
        self.outputs = (bytearray(), bytearray(), bytearray())  # by kind of frame
        self.acknowledged = 0
        self.ending: tuple[int, bool, bool] | None = None
        self.changed = asyncio.Event()

    def take(self, kind: int, payload: bytes) -> None:
        if kind == wire.ACK:
            self.acknowledged += 1
        elif kind == wire.EXIT and len(payload) == wire.ENDING.size:
            self.ending = self.ending or wire.ENDING.unpack(payload)
        elif kind == wire.VALUE and len(payload) <= self.value_room:
            self.value_room -= len(payload)
            self.outputs[kind].extend(payload)
        elif kind in (wire.STDOUT, wire.STDERR) and len(payload) <= self.room:
            self.room -= len(payload)
            self.outputs[kind].extend(payload)
        else:
            raise ValueError("a frame that is malformed or past the limit on output")
        self.changed.set()


class GuestClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.lost: str | None = None
        self._writer = writer
        self._ids = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}
        self._held: list[bytes] | None = None  # frames that wait for the end of a pause
        self._pausing = asyncio.Lock()
        self._listener = asyncio.create_task(self._listen(reader))

    def check(self) -> None:
        if self.lost is not None:
            raise SandboxLost(f"the sandbox is lost: {self.lost}")

    def close(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self._listener.cancel()
            self._writer.transport.abort()
            for exchange in self._exchanges.values():
                exchange.changed.set()

    def open(self, room: int = 0) -> Exchange:
        self.check()
        id = next(self._ids)
        exchange = self._exchanges[id] = Exchange(id, room)
        return exchange

    def forget(self, exchange: Exchange) -> None:
        self._exchanges.pop(exchange.id, None)

    def send(self, kind: int, id: int, *request: object) -> None:
        payload = marshal.dumps(request, wire.MARSHAL_VERSION)  # type: ignore[arg-type]
        frame = wire.HEADER.pack(kind, id, len(payload)) + payload
        if self._held is not None and kind != wire.PAUSE:
            self._held.append(frame)
        elif self.lost is None:
            self._writer.write(frame)

    async def until(self, exchange: Exchange, done: Callable[[], object]) -> None:
        while not done():
            self.check()
            exchange.changed.clear()
            await exchange.changed.wait()

    async def ask(self, kind: int, *request: object, timeout: float = GRACE_SECONDS) -> None:
        exchange = self.open()
        watchdog = asyncio.get_running_loop().call_later(timeout, self.close, "its agent does not answer")
        try:
            self.send(kind, exchange.id, *request)
            await self.until(exchange, lambda: exchange.acknowledged)
        finally:
            watchdog.cancel()
            self.forget(exchange)

    async def run(self, kind: int, what: object, stdin: bytes, timeout: float, room: int) -> tuple[ExecResult, bytes]:
        """The result, and a Python function's value. Cancelling this kills the command."""
        if self._pausing.locked():
            async with self._pausing:
                pass
        exchange = self.open(room)
        watchdog = asyncio.get_running_loop().call_later(timeout + GRACE_SECONDS, self._overdue, exchange)
        try:
            self.send(kind, exchange.id, timeout, room, stdin[:INPUT_CHUNK], len(stdin) <= INPUT_CHUNK, what)
            for start in range(INPUT_CHUNK, len(stdin), INPUT_CHUNK):
                # Two pieces are under way at most, so the agent's memory stays small.
                needed = start // INPUT_CHUNK - 1
                await self.until(exchange, lambda: exchange.ending or exchange.acknowledged >= needed)  # noqa: B023
                if exchange.ending:
                    break
                end = start + INPUT_CHUNK
                self.send(wire.INPUT, exchange.id, stdin[start:end], end >= len(stdin))
            await self.until(exchange, lambda: exchange.ending)
        finally:
            watchdog.cancel()
            self.forget(exchange)
            if exchange.ending is None:
                self.send(wire.KILL, exchange.id)
        assert exchange.ending is not None
        code, timed_out, truncated = exchange.ending
        stdout, stderr, value = map(bytes, exchange.outputs)
        return ExecResult(code, stdout, stderr, timed_out, truncated), value

    @asynccontextmanager
    async def quiet(self) -> AsyncIterator[None]:
        """No frame is under way inside this block. New requests wait for its end."""
        async with self._pausing:
            held: list[bytes] = []
            self._held = held
            try:
                await self.ask(wire.PAUSE)
                yield
            finally:
                self._held = None
                self.send(wire.RESUME, 0)
                if held and self.lost is None:
                    self._writer.write(b"".join(held))

    def _overdue(self, exchange: Exchange) -> None:
        if exchange.id not in self._exchanges:
            return
        if self._held is None:
            self.close("its agent did not end a command that had timed out")
        else:
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._overdue, exchange)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            for count in itertools.count(1):
                kind, id, length = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                if length > wire.CHUNK or kind > wire.EXIT:
                    raise ValueError("a malformed frame")
                payload = await reader.readexactly(length)
                if exchange := self._exchanges.get(id):  # otherwise it was cancelled
                    exchange.take(kind, payload)
                if count % 64 == 0:
                    await asyncio.sleep(0)  # a flood of frames must not hold up other sandboxes
        except (asyncio.IncompleteReadError, OSError):
            self.close("its agent has ended")
        except ValueError as error:
            self.close(f"its agent sent {error}")
