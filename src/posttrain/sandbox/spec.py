"""What a sandbox is made from, and what it is asked to run. Both are checked as they are built."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

SUBSTRATES = ("function", "container", "microvm", "vm")
MIB = 1 << 20
WAIVE_VARIABLE = "POSTTRAIN_SANDBOX_WAIVE"
SECOND_USER = 61234  # the one that a sandbox without root can have beside its own root
_WAIVABLE = ("memory_bytes", "cpus", "disk_bytes")
MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's limit on one argument or variable


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = 1024 * MIB
    processes: int = 512  # threads count too
    disk_bytes: int = 4096 * MIB  # of files written or changed
    output_bytes: int = 16 * MIB  # of one command, stdout and stderr together
    timeout: float = 600.0  # seconds, for a command that gives none
    cpus: int = 2

    def __post_init__(self) -> None:
        lowest = {"memory_bytes": 32 * MIB, "processes": 16, "disk_bytes": MIB, "output_bytes": 1, "cpus": 1}
        for name, low in lowest.items():
            value = getattr(self, name)
            if type(value) is not int or not low <= value < 1 << 62:
                raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")
        check_seconds("timeout", self.timeout)


def waived_limits() -> tuple[str, ...]:
    """Those that the user lets a sandbox run without, on a host that cannot enforce them."""
    names = tuple(os.environ.get(WAIVE_VARIABLE, "").replace(",", " ").lower().split())
    if unknown := set(names) - set(_WAIVABLE):
        raise ValueError(f"{WAIVE_VARIABLE} may name {', '.join(_WAIVABLE)}; got {min(unknown)!r}")
    return names


@dataclass(frozen=True)
class Spec:
    substrate: str = "container"
    image: str | None = None  # a name in the image store (None: the default image); for "vm", a disk image's path
    env: Mapping[str, str] = field(default_factory=dict)  # on top of the image's
    workdir: str | None = None  # None: the image's. It is created if missing.
    limits: Limits = field(default_factory=Limits)
    waive: Sequence[str] = field(default=(), compare=False)  # it is about the host, so it is not logged

    def __post_init__(self) -> None:
        if self.substrate not in SUBSTRATES:
            raise ValueError(f"substrate must be one of {', '.join(SUBSTRATES)}, not {self.substrate!r}")
        if self.image is not None:
            check_text("image", self.image)
        if self.workdir is not None and not check_text("workdir", self.workdir).startswith("/"):
            raise ValueError(f"workdir must be an absolute path, not {self.workdir!r}")
        if not isinstance(self.limits, Limits):
            raise ValueError(f"limits must be a Limits, not {self.limits!r}")
        object.__setattr__(self, "env", checked_env(self.env))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "waive"}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Spec":
        return cls(**{**fields, "limits": Limits(**fields["limits"])})


@dataclass(frozen=True)
class Command:
    args: str | Sequence[str]  # text goes to `sh -c`; a list is a program and its arguments
    timeout: float | None = None  # None: the sandbox's
    cwd: str | None = None  # relative to the workdir
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    files: Mapping[str, bytes] = field(default_factory=dict)  # path -> content, written first

    def __post_init__(self) -> None:
        if not isinstance(self.args, str | list | tuple) or self.args in ([], ()):
            raise ValueError(f"a command is text or a list of arguments, not {self.args!r}")
        for argument in [self.args] if isinstance(self.args, str) else self.args:
            check_text("a command", argument)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        if self.cwd is not None:
            check_text("cwd", self.cwd)
        object.__setattr__(self, "env", checked_env(self.env))
        if not all(isinstance(content, bytes) for content in (self.stdin, *self.files.values())):
            raise ValueError("stdin and the content of files must be bytes")
        for path in self.files:
            check_path(path)


def check_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return value


def check_integer(name: str, value: int, lowest: int, highest: int) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise ValueError(f"{name} must be an integer from {lowest} to {highest}, not {value!r}")
    return value


def check_terminal_size(rows: int, columns: int) -> dict[str, int]:
    return {"rows": check_integer("rows", rows, 1, 0xFFFF), "columns": check_integer("columns", columns, 1, 0xFFFF)}


def check_text(name: str, value: str) -> str:
    """Text that can be passed to a program."""
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r}")
    if "\0" in value:
        raise ValueError(f"{name} cannot hold a NUL character")
    if len(value.encode(errors="surrogateescape")) > MAX_ARGUMENT_BYTES:
        raise ValueError(f"{name} is longer than {MAX_ARGUMENT_BYTES} bytes; send it as a file or on stdin")
    return value


def check_path(path: str) -> str:
    if not check_text("a path", path):
        raise ValueError("a path cannot be empty")
    return path


def checked_env(env: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise ValueError(f"env must map names to values, not be {env!r}")
    for name, value in env.items():
        if not check_text("a variable's name", name) or "=" in name:
            raise ValueError(f"{name!r} cannot name an environment variable")
        check_text(f"the variable {name}", f"{name}={check_text(f'the variable {name}', value)}")
    return dict(env)
