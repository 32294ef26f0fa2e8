"""Carries out one stateless call, inside a cell. `pipes` are its stdin, stdout, stderr, value and status."""

# ruff: noqa: PTH103, PTH120, PTH123  (pathlib is slow to import)

import marshal
import os

from . import call, linux, programs, wire

_STATUS = 4
_SAMPLE_ENV = marshal.dumps({"PATH": "/usr/bin"})
_SAMPLE_CALL = b'["def f(a): return a + 1", "f", [1], {}]'


def start_command(known: programs.Programs, pipes: tuple[int, ...]) -> int:
    """Waits for the request. Returns the command's pid."""
    kind, args, env = _receive(known, pipes[0])
    return programs.spawn(known.arguments(kind, args, env), env, [*pipes[:3]])


def become_function(known: programs.Programs, pipes: tuple[int, ...]) -> int:
    """In a fork, made before the request arrives. Returns the exit code, also in a process that the function forked."""
    worker = os.getpid()
    os.setsid()
    os.setresgid(0, 0, 0)
    linux.drop_capabilities()
    linux.signal.pthread_sigmask(linux.signal.SIG_SETMASK, ())
    for number, fd in enumerate(pipes):
        os.dup2(fd, number, inheritable=number != _STATUS)
    os.closerange(_STATUS + 1, 256)
    rehearse(known)
    try:
        kind, args, env = _receive(known, 0)
        if _needs_new_python(known, env):
            arguments = known.arguments(kind, args, env)
            os.execve(arguments[0], arguments, env)
        for name, value in env.items():
            os.environ[name] = value
        code = call.run(linux.read_rest(0))
    except OSError as error:
        code = refuse(error, 2)
    if os.getpid() == worker:
        os.write(_STATUS, bytes([code]))  # sooner than its cell could
    return code


def refuse(error: OSError, stderr: int) -> int:
    code, message = programs.refusal(error)
    os.write(stderr, message)
    return code


def rehearse(known: programs.Programs) -> None:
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
