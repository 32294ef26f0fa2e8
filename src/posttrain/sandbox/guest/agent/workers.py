"""Stateless calls. Each runs in a worker with its own processes, mounts, files and IPC objects, made ahead of time.

Workers are forks of a nursery that never sees a request or a result, so not even their memory holds an earlier call.
"""

# ruff: noqa: PTH103, PTH120, PTH123  (pathlib is slow to import)

import _signal
import _socket
import gc
import marshal
import os
import site
import struct
import sys

from . import call, linux, programs, root, wire
from .jobs import Job
from .loop import Loop

_HANDLES = struct.Struct("6i")  # the worker's pidfd, then our ends of its stdin, stdout, stderr, value and status
_STATUS = 4


class Nursery:
    """A process that sends a new worker whenever the last one is gone."""

    def __init__(self, busybox: str, disk_bytes: int, shared_memory_bytes: int) -> None:
        self._socket, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        if not os.fork():
            try:
                self._socket.close()
                _nurse(theirs, programs.Programs(busybox), disk_bytes, shared_memory_bytes)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        theirs.close()

    def take(self, loop: Loop, table: dict[int, Job]) -> Job:
        _, rights, _, _ = self._socket.recvmsg(1, _socket.CMSG_SPACE(_HANDLES.size))
        if not rights:
            sys.exit("the nursery has died")
        return _Isolated(loop, table, _HANDLES.unpack(rights[0][2]))


class _Isolated(Job):
    def __init__(self, loop: Loop, table: dict[int, Job], handles: tuple[int, ...]) -> None:
        super().__init__(loop, table)
        self._worker, stdin, *outputs, self._status = handles
        self.add_input(stdin)
        for fd, kind in zip(outputs, (wire.STDOUT, wire.STDERR, wire.VALUE), strict=True):
            self.add_output(fd, kind)
        os.set_blocking(self._status, False)
        self.loop.watch(self._status, self._ended)

    def kill(self) -> None:
        """The kernel ends a PID namespace with its first process."""
        try:
            _signal.pidfd_send_signal(self._worker, _signal.SIGKILL)
        except ProcessLookupError:
            return

    def _ended(self) -> None:
        try:
            status = os.read(self._status, 1)
        except BlockingIOError:
            return
        self.finish(status[0])  # without one the nursery has died, and the agent follows
        self.loop.flush()
        self.kill()
        for fd in (self._status, self._worker, *self.outputs):
            self.loop.close(fd)


def _nurse(agent: _socket.socket, known: programs.Programs, disk_bytes: int, shared_memory_bytes: int) -> None:
    os.closerange(3, agent.fileno())
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    hidden, traffic = root.host_details(), linux.read("/proc/net/dev")
    site.setquit()
    compile("", "", "exec")  # the first use builds the compiler's types
    gc.freeze()  # a worker's collector would copy every page that it visits
    while True:
        stdin, feed = os.pipe()
        ours, theirs = zip(*(os.pipe() for _ in range(4)), strict=True)
        ready, tell = os.pipe()
        linux.call("unshare", linux.NEWPID)
        if not (pid := os.fork()):
            try:
                _prepare(disk_bytes, shared_memory_bytes, hidden)
                os.write(tell, b"!")
                for number, fd in enumerate((stdin, *theirs)):
                    os.dup2(fd, number, inheritable=number != _STATUS)
                os.closerange(_STATUS + 1, 256)
                os.write(_STATUS, bytes([_work(known)]))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        linux.call("setns", own_pids, linux.NEWPID)
        os.close(tell)
        if not os.read(ready, 1):
            raise OSError("a worker could not isolate itself")
        handles = (os.pidfd_open(pid), feed, *ours)
        agent.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _HANDLES.pack(*handles))])
        for fd in (*handles[:-1], ready, stdin, *theirs[:-1]):
            os.close(fd)
        # The worker's own report comes first, unless it was killed. It could have filled the pipe, though.
        code = linux.exit_code(os.waitpid(pid, 0)[1])
        os.close(ours[-1])
        os.set_blocking(theirs[-1], False)
        try:
            os.write(theirs[-1], bytes([code]))
        except (BrokenPipeError, BlockingIOError):
            pass
        finally:
            os.close(theirs[-1])
        # Connections linger after their processes. A new network is dear, so only a used one is replaced.
        if linux.read("/proc/net/dev") != traffic:
            linux.call("unshare", linux.NEWNET)
            linux.raise_loopback()
            traffic = linux.read("/proc/net/dev")


def _prepare(disk_bytes: int, shared_memory_bytes: int, hidden: list[str]) -> None:
    linux.configure("/proc/self/oom_score_adj", 1000)
    os.setsid()
    linux.call("unshare", linux.NEWNS | linux.NEWIPC)
    root.enter_copy(disk_bytes, shared_memory_bytes, hidden)
    os.setresgid(0, 0, 0)
    linux.drop_capabilities()


def _work(known: programs.Programs) -> int:
    """Stdin holds the request, then the content of its files, then the command's own input."""
    (length,) = wire.LENGTH.unpack(linux.read_exactly(0, wire.LENGTH.size))
    kind, args, known.workdir, cwd, env, files = marshal.loads(linux.read_exactly(0, length))
    try:
        known.enter(None)
        for path, size in files:
            _receive_file(path, size)
        known.enter(cwd)
        if kind == wire.PYTHON and known.own_python(env) is None:
            os.environ.clear()
            os.environ.update(env)
            sys.path.insert(0, "")
            return call.run()
        os.set_inheritable(3, kind == wire.PYTHON)
        child = programs.spawn(known.arguments(kind, args, env), env, [])
    except OSError as error:
        code, message = programs.refusal(error)
        os.write(2, message)
        return code
    while (ended := os.wait())[0] != child:
        pass
    return linux.exit_code(ended[1])


def _receive_file(path: str, size: int) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        for start in range(0, size, wire.CHUNK):
            file.write(linux.read_exactly(0, min(wire.CHUNK, size - start)))
