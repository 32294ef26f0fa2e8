"""What a sandbox returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ExecResult:
    exit_code: int  # 128 + N after signal N, so 137 after a timeout or the memory limit
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False  # output past the limit was dropped


@dataclass(frozen=True)
class CallResult(ExecResult):
    """`value` is what the function returned, if `exit_code` is 0. If it raised, `stderr` ends with the traceback."""

    value: Any = None


@dataclass(frozen=True)
class TerminalOutput:
    data: bytes
    exit_code: int | None = None  # None while the program runs
