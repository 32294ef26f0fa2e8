"""Where stateless calls run: namespaces for processes, mounts and IPC, and a writable view of the image.

A cell's first process serves one call after another, and kills whatever each leaves running. Once a call has changed
anything else, the cell ends and a new one is built.

A cell serves either commands, which it starts itself, or Python functions, for which it forks. One that forks never
sees a request or a result, so not even a function's memory holds an earlier call.
"""

# ruff: noqa: PTH116  (pathlib is slow to import)

import _socket
import os
import struct
import sys

from . import linux, programs, root, trees, worker

HANDLES = struct.Struct("6i")  # the pidfd that kills a call, then its stdin, stdout, stderr, value and status
_WRITABLE = ("/", "/dev/shm", "/dev/pts", "/dev/pts/ptmx")
_TABLES = ("/proc/net/dev", "/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg")


def serve(agent: _socket.socket, options: dict[str, str]) -> None:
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
            os._exit(worker.become_function(known, pipes))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    pidfd = linux.open_pidfd(pid)
    agent.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, HANDLES.pack(pidfd, feed, *ours))])
    os.close(feed)
    try:
        code = _outlive(pid if forks else worker.start_command(known, pipes))
    except OSError as error:
        code = worker.refuse(error, pipes[2])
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
