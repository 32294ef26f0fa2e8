"""What a sandbox returns, and what the log says of a sandbox and of its operations."""

import json
from dataclasses import dataclass
from typing import Any

from posttrain.sandbox.errors import decode_error
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.wire import unpack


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


def result_of(operation: str, value: Any) -> Any:
    """What the SDK returns for a value in the log."""
    if operation in ("exec", "shell"):
        return ExecResult(**value)
    if operation == "call":
        return CallResult(**{**value, "value": json.loads(value["value"])})
    return TerminalOutput(**value) if operation == "read_terminal" else value


@dataclass(frozen=True)
class Status:
    """Times are seconds since 1970."""

    name: str
    trajectory: int  # tells apart the sandboxes that have had this name
    spec: Spec
    origin: tuple[str, int, int] | None  # a fork's parent: its name, its trajectory and the snapshot's position
    ttl: float
    who: str
    opened: float
    state: str  # "live", "closed", "expired" or "lost"
    reason: str | None
    ended: float | None
    operations: int
    memory_bytes: int | None  # of a live sandbox
    host: str

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> "Status":
        origin = fields["origin"] and tuple(fields["origin"])
        return cls(**{**fields, "spec": Spec.from_json(fields["spec"]), "origin": origin})


@dataclass(frozen=True)
class Entry:
    position: int
    operation: str
    arguments: dict[str, Any]
    who: str
    asked: float
    finished: float | None
    running: bool
    result: Any  # what the operation returned, or the exception that it raised

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> "Entry":
        operation, arguments = unpack(fields.pop("action"))
        outcome = fields.pop("outcome")
        result = None if outcome is None else _result_or_error(operation, outcome)
        return cls(operation=operation, arguments=arguments, running=outcome is None, result=result, **fields)


def _result_or_error(operation: str, outcome: bytes) -> Any:
    fields = unpack(outcome)
    return decode_error(fields) if "error" in fields else result_of(operation, fields["value"])
