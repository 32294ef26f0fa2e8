"""Sets the agent up out of its commands' reach, then serves the host's requests."""

import fcntl
import os
import resource
import struct
import sys
import time

from . import linux, root, wire
from .jobs import Job, Process, Shell, Terminal
from .loop import Loop
from .programs import Programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .stateless import Nursery

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_AGENT_GROUP = 65533
_GROUPS = "/proc/self/gid_map"
_USER_NAMESPACES = "/proc/sys/user/max_user_namespaces"


def main(options: dict[str, str]) -> None:
    """With --port, in a machine. Otherwise in a container, on stdin; with --calls, for stateless calls only."""
    in_machine = "--port" in options
    os.umask(0o022)
    null = os.open("/dev/null", os.O_RDWR)
    channel = os.open(options["--port"], os.O_RDWR) if in_machine else os.dup(0)
    os.dup2(null, 0)
    os.close(null)
    linux.raise_loopback()
    if in_machine and os.access(_USER_NAMESPACES, os.W_OK):  # one would let a command leave its tree
        linux.configure(_USER_NAMESPACES, 0)
    _protect()
    nursery = None
    if "--calls" in options:
        from .stateless import Nursery

        nursery = Nursery(options)
    oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
    if not in_machine and nursery is None:
        root.enter(root.IMAGE, int(options["--shm"]))
    sys.meta_path.clear()  # from here on, files are the commands' to change
    server = Server(Loop(channel, reconnects=in_machine), Programs(options["--busybox"]), oom_score, in_machine)
    server.nursery = nursery
    server.loop.run()


def _protect() -> None:
    """The first process of a PID namespace gets no signal for which it has no handler."""
    linux.signal.signal(linux.signal.SIGINT, linux.signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # With mixed group ids no command counts as the agent's owner, who could lower its limits. exec undoes the mix.
    # Without root there is no such group, and seccomp keeps each process to its own limits.
    if not os.access(_GROUPS, os.F_OK) or linux.read(_GROUPS).split()[2] != b"1":
        os.setresgid(0, 0, _AGENT_GROUP)
    linux.prctl(linux.SET_DUMPABLE, 0)
    linux.prctl(linux.SET_CHILD_SUBREAPER, 1)
    linux.bound_capabilities()


class Server:
    def __init__(self, loop: Loop, programs: Programs, oom_score: int, in_machine: bool) -> None:
        self.loop, self.programs, self.oom_score, self.in_machine = loop, programs, oom_score, in_machine
        self.nursery: Nursery | None = None
        self.jobs: dict[int, Job] = {}
        self.shell = Shell(loop, self.jobs)
        loop.watch(loop.channel, self.serve)

    def serve(self) -> None:
        kind, id, request = self.loop.receive()
        job = self.jobs.get(id)
        if kind == wire.RUN:
            self.run(id, *request)
        elif kind == wire.ISOLATE:
            self.isolate(id, *request)
        elif kind == wire.SHELL:
            self.run_in_shell(id, *request)
        elif kind == wire.TERMINAL:
            self.open_terminal(id, *request)
        elif kind == wire.HELLO:
            self.greet(id, *request)
        elif kind == wire.PAUSE:
            self.loop.send(wire.ACK, id)
            self.loop.flush()
            self.serve()  # nothing is sent until RESUME, or HELLO in a copy of this machine
        elif job is None:
            return
        elif kind == wire.INPUT:
            job.feed(*request)
        elif kind == wire.KILL:
            job.kill()
        elif kind == wire.RESIZE and isinstance(job, Terminal):
            job.resize(*request)
        elif kind == wire.CREDIT and isinstance(job, Terminal):
            job.credit(*request)

    def greet(self, id: int, env: dict[str, str], workdir: str, now: float, entropy: bytes) -> None:
        """A machine restored from a snapshot has the old host's jobs, a late clock and its siblings' random state."""
        for job in list(self.jobs.values()):
            job.disown()
            job.kill()
        self.programs.env, self.programs.workdir = env, workdir
        if self.in_machine:
            time.clock_settime(time.CLOCK_REALTIME, now)
            random = os.open("/dev/urandom", os.O_WRONLY)
            fcntl.ioctl(random, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
            fcntl.ioctl(random, _RESEED)
            os.close(random)
        self.loop.send(wire.ACK, id)

    def run(self, id: int, timeout: float, room: int, data: bytes, last: bool, what: tuple) -> None:
        kind, args, cwd, env = what
        job = Process(self.loop, self.jobs)
        job.begin(id, timeout, room)
        env = {**self.programs.env, **env}
        kinds = [wire.STDOUT, wire.STDERR, wire.VALUE][: 3 if kind == wire.PYTHON else 2]
        try:
            self.programs.enter(cwd)
            job.spawn_piped(self.programs.arguments(kind, args, env), env, kinds, self.oom_score)
        except OSError as error:
            return job.refuse(error)
        job.feed(data, last)

    def isolate(self, id: int, timeout: float, room: int, data: bytes, last: bool, what: None) -> None:
        assert self.nursery is not None
        job = self.nursery.take(self.loop, self.jobs)
        job.begin(id, timeout, room)
        job.feed(data, last)

    def run_in_shell(self, id: int, timeout: float, room: int, data: bytes, last: bool, script: bytes) -> None:
        fresh = self.shell.stdin < 0
        if fresh:
            exported, self.shell = self.shell.exported, Shell(self.loop, self.jobs)
            self.shell.exported = exported
        self.shell.begin(id, timeout, room)
        try:
            if fresh:
                self.programs.enter(None)
                self.shell.start(self.programs.shell(), self.programs.env, self.oom_score)
        except OSError as error:
            return self.shell.refuse(error)
        self.shell.run(script)

    def open_terminal(self, id: int, room: int, command: str | None, rows: int, columns: int) -> None:
        job = Terminal(self.loop, self.jobs)
        job.begin(id, None, room)
        env = {"TERM": "xterm", **self.programs.env}
        arguments = self.programs.shell() if command is None else self.programs.arguments(wire.SCRIPT, [command], env)
        try:
            self.programs.enter(None)
            job.start(arguments, env, rows, columns, self.oom_score)
        except OSError as error:
            job.refuse(error)
