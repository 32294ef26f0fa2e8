"""A command, a shell script or a terminal under way: its input, its limited output, its deadline and its end."""

import fcntl
import os
import select
import struct
import termios
import time

from . import programs, trees, wire
from .loop import Loop

KILLED = 137
_LARGEST_PIPE = 1 << 20
_STATUS = 255  # a kind of output that stays in the agent
_LONGEST_STATUS = 1 << 20
# `command` keeps a syntax error from ending the shell. The outer redirection keeps `set -x` from showing the report.
_STEP = b"""command eval '%s' </dev/null 9>&-
{ command printf '%%d\\n' "$?"; export -p; command printf '\\0'; } >&9 2>/dev/null
"""


class Job:
    def __init__(self, loop: Loop, table: "dict[int, Job]") -> None:
        self.loop, self.table = loop, table
        self.id = 0
        self.outputs: dict[int, int] = {}  # descriptor -> kind of frame
        self.room = self.value_room = 0
        self.timed_out = self.truncated = False
        self.stdin = -1
        self._unwritten: list[tuple[memoryview, bool]] = []

    def begin(self, id: int, timeout: float | None, output_bytes: int) -> None:
        self.id, self.room, self.value_room = id, output_bytes, output_bytes
        self.timed_out = self.truncated = False
        self.table[id] = self
        if timeout is not None:
            self.loop.deadlines[self.expire] = time.monotonic() + timeout

    def kill(self) -> None:
        raise NotImplementedError

    def expire(self) -> None:
        self.timed_out = True
        self.kill()

    def disown(self) -> None:
        """Its output is still read, so that a background job neither blocks nor dies of a broken pipe."""
        self.table.pop(self.id, None)
        self.id = 0

    def report(self, code: int) -> None:
        """Takes only what the pipes hold now: a child may keep them open for ever."""
        for fd in list(self.outputs):
            left = _LARGEST_PIPE
            while left > 0 and fd in self.outputs and (size := self.read(fd)):
                left -= size
        self.loop.deadlines.pop(self.expire, None)
        ending = wire.ENDING.pack(KILLED if self.timed_out else code & 255, self.timed_out, self.truncated)
        self.loop.send(wire.EXIT, self.id, ending)

    def finish(self, code: int) -> None:
        self.report(code)
        self.disown()
        self.close_input()

    def refuse(self, error: OSError) -> None:
        code, message = programs.refusal(error)
        self.emit(wire.STDERR, message)
        self.finish(code)

    def add_output(self, fd: int, kind: int) -> None:
        os.set_blocking(fd, False)
        self.outputs[fd] = kind
        self.listen(fd)

    def listen(self, fd: int) -> None:
        def ready() -> None:
            self.read(fd)

        self.loop.watch(fd, ready)

    def read(self, fd: int, size: int = wire.CHUNK) -> int:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal ends
            data = b""
        if data:
            self.emit(self.outputs[fd], data)
        else:
            del self.outputs[fd]
            self.loop.close(fd)
        return len(data)

    def emit(self, kind: int, data: bytes) -> None:
        if kind == wire.VALUE:
            kept = data[: self.value_room]
            self.value_room -= len(kept)
        else:
            kept = data[: self.room]
            self.room -= len(kept)
        self.truncated |= len(kept) < len(data)
        if kept:
            self.loop.send(kind, self.id, kept)

    def add_input(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.stdin = fd

    def feed(self, data: bytes, last: bool) -> None:
        """Each piece but the last is acknowledged once it is written, which paces the host."""
        self._unwritten.append((memoryview(data), last))
        self._write()

    def close_input(self) -> None:
        self._unwritten.clear()
        if self.stdin >= 0:
            self.loop.close(self.stdin)
            self.stdin = -1

    def written(self) -> None:
        self.loop.send(wire.ACK, self.id)

    def _write(self) -> None:
        while self._unwritten and self.stdin >= 0:
            data, last = self._unwritten[0]
            try:
                while data:
                    data = data[os.write(self.stdin, data) :]
            except BlockingIOError:
                self._unwritten[0] = data, last
                return self.loop.watch(self.stdin, self._write, select.EPOLLOUT)
            except OSError:  # nobody reads it any more
                last = True
            del self._unwritten[0]
            if last:
                self.close_input()
            else:
                self.written()
        self.loop.unwatch(self.stdin)


class Process(Job):
    """A job that is a child of the agent."""

    tree: trees.Tree | None = None
    pid = 0
    spared: frozenset[int] = frozenset()  # processes in its tree that a kill leaves alone

    def spawn(self, arguments: list[str], env: dict[str, str], streams: list[int | str], oom_score: int) -> None:
        self.tree = trees.Tree()
        # Inherited: when memory runs out, the kernel picks a command and not the agent.
        own = os.pread(oom_score, 8, 0)  # the host may allow none lower, as in a Kubernetes pod
        os.write(oom_score, b"1000")
        try:
            self.pid = programs.spawn(arguments, env, streams)
        finally:
            os.write(oom_score, b"0" if own.startswith(b"-") else own)
        self.loop.children[self.pid] = self.ended

    def spawn_piped(self, arguments: list[str], env: dict[str, str], kinds: list[int], oom_score: int) -> None:
        """Descriptors 1, 2, ... become outputs of these kinds."""
        ends = []
        try:
            theirs, ours = os.pipe()
            ends.append(theirs)
            self.add_input(ours)
            for kind in kinds:
                ours, theirs = os.pipe()
                ends.append(theirs)
                self.add_output(ours, kind)
            self.spawn(arguments, env, [*ends], oom_score)
        finally:
            for fd in ends:
                os.close(fd)

    def ended(self, code: int) -> None:
        self.finish(code)

    def finish(self, code: int) -> None:
        super().finish(code)
        if self.tree is not None:
            self.tree.close()
            self.tree = None

    def kill(self) -> None:
        """Does not wait to be told of the exit, which a debugger could hold back."""
        if self.tree is not None:
            self.tree.kill(self.spared)
        self.loop.children.pop(self.pid, None)
        self.finish(KILLED)


class Shell(Process):
    """The persistent shell. It reads scripts on stdin, and reports each exit code on a descriptor that they never see.

    When it ends, by `exit` or a timeout, the next one starts with its folder and exported variables.
    """

    exported = status = b""
    running = False

    def start(self, arguments: list[str], env: dict[str, str], oom_score: int) -> None:
        self.spawn_piped(arguments, env, [wire.STDOUT, wire.STDERR, _STATUS], oom_score)
        self.feed(b"exec 9>&3 3>&-\n", False)
        if self.exported:
            self.feed(b"{ command eval '%s'; cd \"$PWD\"; } 2>/dev/null\n" % _quoted(self.exported), False)

    def run(self, script: bytes) -> None:
        """A timeout kills the shell too, as it may be what loops. Background jobs of earlier scripts stay."""
        self.spared, self.running = frozenset(trees.processes() - {self.pid}), True
        self.feed(_STEP % _quoted(script), False)

    def emit(self, kind: int, data: bytes) -> None:
        if kind != _STATUS:
            return super().emit(kind, data)
        self.status = (self.status + data)[-_LONGEST_STATUS:]
        if self.status.endswith(b"\0"):
            code, _, exported = self.status[:-1].partition(b"\n")
            self.status = b""
            if self.running and code.isdigit() and len(code) <= 3:
                self.exported = exported
                self.report(int(code))
                self.disown()

    def report(self, code: int) -> None:
        self.running = False
        super().report(code)

    def written(self) -> None:
        pass


def _quoted(text: bytes) -> bytes:
    return text.replace(b"'", b"'\\''")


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
