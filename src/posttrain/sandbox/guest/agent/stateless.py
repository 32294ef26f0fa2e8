"""Stateless calls. They run in a cell: namespaces for processes, mounts and IPC, and a writable view of the image.

A cell's first process serves one call after another, and kills whatever each leaves running. Once a call has changed
anything else, the cell ends and a new one is built.

A cell serves either commands, which it starts itself, or Python functions, for which it forks. One that forks never
sees a request or a result, so not even a function's memory holds an earlier call.
"""

# ruff: noqa: PTH103, PTH116, PTH120, PTH123  (pathlib is slow to import)

import _socket
import gc
import marshal
import os
import select
import site
import struct
import sys

from . import call, linux, programs, root, trees, wire
from .jobs import KILLED, Job
from .loop import Loop

_REHEARSALS = 10  # Python specialises a function's code after a few calls
_HANDLES = struct.Struct("6i")  # the pidfd that kills a call, then its stdin, stdout, stderr, value and status
_WRITABLE = ("/", "/dev/shm", "/dev/pts", "/dev/pts/ptmx")
_TABLES = ("/proc/net/dev", "/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg")
_STATUS = 4  # that pipe's descriptor in a function's process
_SAMPLE_ENV = marshal.dumps({"PATH": "/usr/bin"})
_SAMPLE_CALL = b'["def f(a): return a + 1", "f", [1], {}]'


class Nursery:
    """The agent's side of the process that builds one cell after another."""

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
            _, rights, _, _ = self._socket.recvmsg(1, _socket.CMSG_SPACE(_HANDLES.size))
            if not rights:
                sys.exit("the nursery has died")
            handles = _HANDLES.unpack(rights[0][2])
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
            _rehearse(programs.Programs(options["--busybox"]))
    gc.freeze()  # a worker's collector would copy every page that it visits
    while True:
        linux.call("unshare", linux.NEWPID)
        if not (pid := os.fork()):
            _serve_cell(agent, options)
            os._exit(0)
        linux.call("setns", own_pids, linux.NEWPID)
        if linux.exit_code(os.waitpid(pid, 0)[1]) not in (0, KILLED):
            return
        # Connections linger after their processes. A new network is dear, so only a used one is replaced.
        if linux.read("/proc/net/dev") != traffic:
            linux.call("unshare", linux.NEWNET)
            linux.raise_loopback()
            traffic = linux.read("/proc/net/dev")


def _serve_cell(agent: _socket.socket, options: dict[str, str]) -> None:
    linux.configure("/proc/self/oom_score_adj", 1000)
    linux.call("unshare", linux.NEWNS | linux.NEWIPC)
    last_pid = os.open("/proc/sys/kernel/ns_last_pid", os.O_WRONLY)
    root.enter_copy(int(options["--scratch"]), int(options["--shm"]))
    known = programs.Programs(options["--busybox"])
    linux.signal.pthread_sigmask(linux.signal.SIG_BLOCK, (linux.signal.SIGCHLD,))
    tables = [os.open(path, os.O_RDONLY) for path in _TABLES]
    untouched = _state(tables)
    while True:
        os.pwrite(last_pid, b"1", 0)
        _one_call(agent, known, forks=options["--calls"] == "python")
        if _state(tables) != untouched:
            return


def _state(tables: list[int]) -> list[object]:
    """A change anywhere in an overlay takes an inode of its upper folder, unless it is to the root itself."""
    state: list[object] = [os.pread(fd, 4096, 0) for fd in tables]
    for path in _WRITABLE:
        found = os.stat(path)
        state += (found, found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns, os.listxattr(path), os.statvfs(path))
    return state


def _one_call(agent: _socket.socket, known: programs.Programs, forks: bool) -> None:
    stdin, feed = os.pipe()
    ours, theirs = zip(*(os.pipe() for _ in range(4)), strict=True)
    pipes = (stdin, *theirs)
    pid = os.fork() if forks else os.getpid()
    if not pid:
        try:
            os._exit(_become_function(known, pipes))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    pidfd = linux.open_pidfd(pid)
    agent.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _HANDLES.pack(pidfd, feed, *ours))])
    os.close(feed)
    try:
        code = _outlive(pid if forks else _start_command(known, pipes))
    except OSError as error:
        code = _refuse(error, pipes[2])
    os.set_blocking(pipes[-1], False)
    try:
        os.write(pipes[-1], bytes([code]))
    except BlockingIOError:  # the function filled the pipe, so the agent has a code
        pass
    finally:
        for fd in (pidfd, *pipes, *ours):
            os.close(fd)


def _outlive(pid: int) -> int:
    """Its exit code, once every process has ended. No signal tells of a process that is being debugged."""
    code, ended = 0, False
    while True:
        silent = not ended and linux.signal.sigtimedwait((linux.signal.SIGCHLD,), 1) is None
        if silent and (ended := trees.has_ended(pid)):
            linux.kill(-1)
        try:
            while (child := os.waitpid(-1, 0 if ended else os.WNOHANG))[0]:
                if child[0] == pid:
                    code, ended = linux.exit_code(child[1]), True
                    linux.kill(-1)
        except ChildProcessError:
            return code


def _start_command(known: programs.Programs, pipes: tuple[int, ...]) -> int:
    """Waits for the request, and returns the command's pid. `pipes` are stdin, stdout, stderr, value and status."""
    kind, args, env = _receive(known, pipes[0])
    return programs.spawn(known.arguments(kind, args, env), env, [*pipes[:3]])


def _become_function(known: programs.Programs, pipes: tuple[int, ...]) -> int:
    """In a fork, made before the request arrives. Returns the exit code, also in a process that the function forked."""
    worker = os.getpid()
    os.setsid()
    os.setresgid(0, 0, 0)
    linux.drop_capabilities()
    linux.signal.pthread_sigmask(linux.signal.SIG_SETMASK, ())
    for number, fd in enumerate(pipes):
        os.dup2(fd, number, inheritable=number != _STATUS)
    os.closerange(_STATUS + 1, 256)
    _rehearse(known)
    try:
        kind, args, env = _receive(known, 0)
        if _needs_new_python(known, env):
            arguments = known.arguments(kind, args, env)
            os.execve(arguments[0], arguments, env)
        for name, value in env.items():
            os.environ[name] = value
        code = call.run(linux.read_rest(0))
    except OSError as error:
        code = _refuse(error, 2)
    if os.getpid() == worker:
        os.write(_STATUS, bytes([code]))  # sooner than its cell could
    return code


def _refuse(error: OSError, stderr: int) -> int:
    code, message = programs.refusal(error)
    os.write(stderr, message)
    return code


def _rehearse(known: programs.Programs) -> None:
    """Most of what a fork costs is a fault for each page that it first touches. This takes them while nobody waits."""
    env = marshal.loads(_SAMPLE_ENV)
    known.enter(None)
    _needs_new_python(known, env)
    os.environ["PATH"] = env["PATH"]  # every request replaces it
    null = os.open("/dev/null", os.O_RDWR)
    linux.read_rest(null)
    call.run(_SAMPLE_CALL, null)
    os.close(null)


def _needs_new_python(known: programs.Programs, env: dict[str, str]) -> bool:
    """If the image has its own, or a variable is set that Python reads only as it starts."""
    return known.own_python(env) is not None or any(name.startswith(("PYTHON", "TZ")) for name in env)


def _receive(known: programs.Programs, stdin: int) -> tuple[int, list[str], dict[str, str]]:
    """Stdin holds the request, then the content of its files, then the command's own input."""
    (length,) = wire.LENGTH.unpack(linux.read_exactly(stdin, wire.LENGTH.size))
    kind, args, known.workdir, cwd, env, files = marshal.loads(linux.read_exactly(stdin, length))
    known.enter(None)
    for path, size in files:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            for start in range(0, size, wire.CHUNK):
                file.write(linux.read_exactly(stdin, min(wire.CHUNK, size - start)))
    if cwd:
        os.chdir(cwd)
    return kind, args, env
