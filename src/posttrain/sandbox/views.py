"""What the log says of a sandbox and of one of its operations."""

from dataclasses import dataclass
from typing import Any

from posttrain.sandbox.actions import result_of
from posttrain.sandbox.errors import decode_error
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.wire import unpack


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
        result = None if outcome is None else result_or_error(operation, outcome)
        return cls(operation=operation, arguments=arguments, running=outcome is None, result=result, **fields)


def result_or_error(operation: str, outcome: bytes) -> Any:
    fields = unpack(outcome)
    return decode_error(fields) if "error" in fields else result_of(operation, fields["value"])
