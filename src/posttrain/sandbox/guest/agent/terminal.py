"""A program on a pseudo-terminal."""

import fcntl
import os
import struct
import termios

from . import wire
from .jobs import Process


class Terminal(Process):
    """No output is dropped: the program waits while the host holds `room` bytes unread. It stays until it is killed."""

    def start(self, arguments: list[str], env: dict[str, str], rows: int, columns: int, oom_score: int) -> None:
        ours, theirs = os.openpty()
        try:
            self.add_output(ours, wire.STDOUT)
            self.add_input(os.dup(ours))
            self.resize(rows, columns)
            # Opened by name in the new session, it becomes the controlling terminal.
            self.spawn(arguments, env, [f"/proc/self/fd/{theirs}", 0, 0], oom_score)
        finally:
            os.close(theirs)

    def resize(self, rows: int, columns: int) -> None:
        for fd in self.outputs:
            fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def read(self, fd: int, size: int = wire.CHUNK) -> int:
        if not self.room:
            self.loop.unwatch(fd)
            return 0
        return super().read(fd, min(size, self.room))

    def emit(self, kind: int, data: bytes) -> None:
        super().emit(kind, data)
        self.loop.flush()

    def credit(self, size: int) -> None:
        self.room += size
        for fd in self.outputs:
            self.listen(fd)

    def ended(self, code: int) -> None:
        self.room += wire.CHUNK  # for what the terminal still holds
        self.report(code)
        self.pid = 0

    def kill(self) -> None:
        super().kill()
        for fd in self.outputs:
            self.loop.close(fd)
        self.outputs.clear()
