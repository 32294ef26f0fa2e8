"""The agent's side of stateless calls, and the process that builds one cell after another for them."""

import _socket
import gc
import os
import select
import site
import sys

from . import cell, linux, programs, wire, worker
from .jobs import KILLED, Job
from .loop import Loop

_REHEARSALS = 10  # Python specialises a function's code after a few calls


class Nursery:
    def __init__(self, options: dict[str, str]) -> None:
        self._socket, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        if not os.fork():
            try:
                self._socket.close()
                _build_cells(theirs, options)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        theirs.close()
        self._forks = options["--calls"] == "python"

    def take(self, loop: Loop, table: dict[int, Job]) -> Job:
        """The next worker, which is sent once the last call is cleared away."""
        while True:
            _, rights, _, _ = self._socket.recvmsg(1, _socket.CMSG_SPACE(cell.HANDLES.size))
            if not rights:
                sys.exit("the nursery has died")
            handles = cell.HANDLES.unpack(rights[0][2])
            if not select.select(handles[:1], [], [], 0)[0]:
                return _Call(loop, table, handles, self._forks)
            for fd in handles:  # it died while idle, which is no result of the call's
                os.close(fd)


class _Call(Job):
    def __init__(self, loop: Loop, table: dict[int, Job], handles: tuple[int, ...], forked: bool) -> None:
        super().__init__(loop, table)
        self._forked = forked
        self._worker, stdin, *outputs, self._status = handles
        self.add_input(stdin)
        for fd, kind in zip(outputs, (wire.STDOUT, wire.STDERR, wire.VALUE), strict=True):
            self.add_output(fd, kind)
        os.set_blocking(self._status, False)
        self.loop.watch(self._status, self._ended)

    def kill(self) -> None:
        """A function's cell kills the rest. A command takes its cell along, which may have offered its next call."""
        try:
            linux.kill_pidfd(self._worker)
        except ProcessLookupError:
            return
        if not self._forked:
            select.select([self._worker], [], [])

    def _ended(self) -> None:
        try:
            status = os.read(self._status, 1)
        except BlockingIOError:
            return
        self.finish(status[0] if status else KILLED)  # with none, the whole cell was killed
        self.loop.flush()
        if self._forked:  # a function could report its end and carry on
            self.kill()
        for fd in (self._status, self._worker, *self.outputs):
            self.loop.close(fd)


def _build_cells(agent: _socket.socket, options: dict[str, str]) -> None:
    """Returns if a cell fails to isolate itself."""
    os.closerange(3, agent.fileno())
    own_pids = os.open("/proc/self/ns/pid", os.O_RDONLY)
    traffic = linux.read("/proc/net/dev")
    os.environ.clear()
    # A function finds what `python3 -c` would give it. argparse and unittest would choke on the agent's arguments.
    site.setquit()
    sys.argv[:] = ["-c"]
    sys.path.insert(0, "")
    if options["--calls"] == "python":  # fills the interpreter's caches, which each fork would otherwise fill again
        for _ in range(_REHEARSALS):
            worker.rehearse(programs.Programs(options["--busybox"]))
    gc.freeze()  # a worker's collector would copy every page that it visits
    while True:
        linux.call("unshare", linux.NEWPID)
        if not (pid := os.fork()):
            cell.serve(agent, options)
            os._exit(0)
        linux.call("setns", own_pids, linux.NEWPID)
        if linux.exit_code(os.waitpid(pid, 0)[1]) not in (0, KILLED):
            return
        # Connections linger after their processes. A new network is dear, so only a used one is replaced.
        if linux.read("/proc/net/dev") != traffic:
            linux.call("unshare", linux.NEWNET)
            linux.raise_loopback()
            traffic = linux.read("/proc/net/dev")
