"""Turns a request into a running process."""

# ruff: noqa: PTH103, PTH113, PTH116  (pathlib is slow to import)

import os
import sys

from . import linux, wire

_BUILT_IN_PYTHON = os.stat(sys.executable)
CALLER = linux.read(__file__.rpartition("/")[0] + "/call.py").decode()


class Programs:
    """The sandbox's environment and workdir, and the toolkit that stands in for what the image lacks."""

    def __init__(self, busybox: str) -> None:
        self.busybox = busybox
        self.env: dict[str, str] = {}
        self.workdir = "/"

    def enter(self, cwd: str | None) -> None:
        # Without its workdir, a sandbox could not even run the command that would bring it back.
        try:
            os.chdir(self.workdir)
        except FileNotFoundError:
            os.makedirs(self.workdir)
            os.chdir(self.workdir)
        if cwd:
            os.chdir(cwd)

    def arguments(self, kind: int, args: list[str], env: dict[str, str]) -> list[str]:
        if kind == wire.PROGRAM:
            return args
        if kind == wire.PYTHON:
            return [self.own_python(env) or sys.executable, "-c", CALLER]
        if kind == wire.SCRIPT and os.access("/bin/sh", os.X_OK):
            return ["/bin/sh", "-c", *args]
        if kind == wire.TOOL:  # the script finds busybox in $0
            return [self.busybox, "sh", "-c", args[0], self.busybox, *args[1:]]
        return [self.busybox, "sh", "-c", *args]

    def shell(self) -> list[str]:
        found = [[path] for path in ("/bin/bash", "/bin/sh") if os.access(path, os.X_OK)]
        return found[0] if found else [self.busybox, "sh"]

    def own_python(self, env: dict[str, str]) -> str | None:
        """The image's Python, which sees the image's packages."""
        path = find("python3", env)
        return None if path is None or os.path.samestat(os.stat(path), _BUILT_IN_PYTHON) else path


def find(name: str, env: dict[str, str]) -> str | None:
    if "/" in name:
        return name
    for folder in env.get("PATH", "").split(":"):
        if os.access(path := f"{folder or '.'}/{name}", os.X_OK) and os.path.isfile(path):
            return path
    return None


def spawn(arguments: list[str], env: dict[str, str], streams: list[int | str]) -> int:
    """In a session of its own. This is a vfork, which costs a tenth of forking Python."""
    if (path := find(arguments[0], env)) is None:
        raise FileNotFoundError(2, "command not found", arguments[0])
    return linux.spawn(path, arguments, env, streams)


def refusal(error: OSError) -> tuple[int, bytes]:
    """The exit code and message with which a shell reports a command that it could not start."""
    message = f"{error.filename or 'sandbox'}: {error.strerror}\n"
    return 127 if isinstance(error, FileNotFoundError) else 126, os.fsencode(message)[-4096:]
