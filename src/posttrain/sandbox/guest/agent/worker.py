"""Carries out one stateless call, inside a cell. `pipes` are its stdin, stdout, stderr, value and status."""

# ruff: noqa: PTH103, PTH120, PTH123  (pathlib is slow to import)

import json
import marshal
import os
import sys

from . import call, linux, programs, wire

_STATUS = 4


def start_command(known: programs.Programs, pipes: tuple[int, ...]) -> int:
    """Waits for the request. Returns the command's pid."""
    kind, args, env = _receive(known, pipes[0])
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(pipes[:3])]
    return programs.spawn(known.arguments(kind, args, env), env, actions)


def become_function(known: programs.Programs, pipes: tuple[int, ...]) -> None:
    """In a fork, made before the request arrives."""
    os.setsid()
    os.setresgid(0, 0, 0)
    linux.drop_capabilities()
    linux.signal.pthread_sigmask(linux.signal.SIG_SETMASK, ())
    for number, fd in enumerate(pipes):
        os.dup2(fd, number, inheritable=number != _STATUS)
    os.closerange(_STATUS + 1, 256)
    # A fork pays for each page that it first touches. This pays for most while nobody is waiting.
    json.dumps(json.loads("[1]"))
    exec("def f(a): return a", {})
    try:
        kind, args, env = _receive(known, 0)
        if known.own_python(env) is not None:
            arguments = known.arguments(kind, args, env)
            os.execve(arguments[0], arguments, env)
        os.environ.update(env)
        sys.path.insert(0, "")
        code = call.run()
    except OSError as error:
        code = refuse(error, 2)
    os.write(_STATUS, bytes([code]))  # sooner than its cell could


def refuse(error: OSError, stderr: int) -> int:
    code, message = programs.refusal(error)
    os.write(stderr, message)
    return code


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
