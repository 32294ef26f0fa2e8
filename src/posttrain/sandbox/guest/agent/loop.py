"""The agent's event loop and its line to the host."""

import marshal
import os
import select
import time

from . import linux, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Loop:
    def __init__(self, channel: int, reconnects: bool) -> None:
        self.channel, self._reconnects = channel, reconnects
        self.children: dict[int, Callable[[int], None]] = {}  # pid -> what takes its exit code
        self.deadlines: dict[Callable[[], None], float] = {}
        self._handlers: dict[int, Callable[[], None]] = {}
        self._poll = select.epoll()
        self._outgoing = bytearray()
        self._awaited = False
        self._wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        linux.signal.signal(linux.signal.SIGCHLD, lambda *_: None)
        linux.signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self.watch(self._wakeup, self._reap)

    def watch(self, fd: int, handler: "Callable[[], None]", events: int = select.EPOLLIN) -> None:
        """A handler may be called when its descriptor is not ready after all."""
        if fd not in self._handlers:
            self._poll.register(fd, events)
        self._handlers[fd] = handler

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def close(self, fd: int) -> None:
        self.unwatch(fd)
        os.close(fd)

    def send(self, kind: int, job: int, payload: bytes = b"") -> None:
        """Job 0 is one that nobody waits for. A little output goes with its command's end, and wakes the host once."""
        if job:
            self._outgoing += wire.HEADER.pack(kind, job, len(payload))
            self._outgoing += payload
            self._awaited |= kind in (wire.ACK, wire.EXIT) or len(self._outgoing) >= wire.CHUNK

    def flush(self) -> None:
        outgoing, self._outgoing, self._awaited = self._outgoing, bytearray(), False
        linux.write_all(self.channel, outgoing)

    def receive(self) -> tuple[int, int, tuple]:
        while True:
            try:
                kind, job, length = wire.HEADER.unpack(linux.read_exactly(self.channel, wire.HEADER.size))
                return kind, job, marshal.loads(linux.read_exactly(self.channel, length))
            except EOFError:
                if not self._reconnects:
                    os._exit(0)
                time.sleep(0.005)

    def run(self) -> None:
        while True:
            wait = min(max(0.0, min(self.deadlines.values()) - time.monotonic()), 3600) if self.deadlines else -1
            for fd, _ in self._poll.poll(wait, 32):
                if handler := self._handlers.get(fd):
                    handler()
            now = time.monotonic()
            for expire in [expire for expire, deadline in self.deadlines.items() if deadline <= now]:
                del self.deadlines[expire]
                expire()
            if self._awaited:
                self.flush()

    def _reap(self) -> None:
        """Orphans too, or they would use up the limit on processes."""
        os.read(self._wakeup, 4096)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if ended := self.children.pop(pid, None):
                ended(linux.exit_code(status))
