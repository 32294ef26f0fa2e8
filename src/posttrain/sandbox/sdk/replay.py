"""Running a trajectory again in a fresh sandbox, to see where it differs."""

import itertools
from dataclasses import dataclass
from typing import Any

from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.sdk.cursor import Cursor
from posttrain.sandbox.sdk.host import read_log, status
from posttrain.sandbox.sdk.waiting import Blocking, finish
from posttrain.sandbox.views import Entry, Status

_OUTSIDE_THE_SANDBOX = ("snapshot", "commit")  # a second commit would replace the user's image


@dataclass(frozen=True)
class Difference:
    name: str  # of the log that holds the entry: for a fork, that may be an ancestor's
    recorded: Entry
    result: Any  # what the operation returned or raised this time


def replay(name: str, *, edge: str | None = None) -> list[Difference]:
    """The operations whose results differ. A fork's history starts with that of its parent, up to the snapshot."""
    known = status(name, edge=edge)
    history = _lineage(known, known.operations, edge)
    fresh = finish(Cursor.open(Blocking(), None, known.spec.to_json(), edge=edge, near=name))
    differences = []
    try:
        for owner, count in history:
            for entry in itertools.islice(read_log(owner, edge=edge), count):
                if entry.running or entry.operation in _OUTSIDE_THE_SANDBOX:
                    continue
                try:
                    result = finish(fresh.perform(entry.operation, **entry.arguments))
                except (SandboxError, OSError, ValueError) as error:
                    result = error
                if _comparable(result) != _comparable(entry.result):
                    differences.append(Difference(owner, entry, result))
    finally:
        finish(fresh.ask("forget"))
    return differences


def _lineage(known: Status, count: int, edge: str | None) -> list[tuple[str, int]]:
    lineage = [(known.name, count)]
    while known.origin is not None:
        parent, trajectory, position = known.origin
        known = status(parent, edge=edge)
        if known.trajectory != trajectory:
            raise ValueError(f"{lineage[-1][0]!r} was forked from an earlier {parent!r}, whose log has been forgotten")
        lineage.append((parent, position))
    return lineage[::-1]


def _comparable(result: Any) -> Any:
    return (type(result), str(result)) if isinstance(result, Exception) else repr(result)  # NaN equals itself here
