"""An action is one operation with its arguments. Actions are what the trajectory log orders."""

import json
from collections.abc import Callable
from typing import Any

from posttrain.sandbox.results import CallResult, ExecResult, TerminalOutput
from posttrain.sandbox.wire import MAX_ACTION_BYTES, pack, unpack

_SHOWN_CHARACTERS = 100


def pack_action(operation: str, arguments: dict[str, Any]) -> bytes:
    # Without the arguments that were not given, a later release can add one and still match old logs.
    action = pack([operation, {name: value for name, value in arguments.items() if value is not None}])
    if len(action) > MAX_ACTION_BYTES:
        raise ValueError(f"one operation carries at most 256 MiB, and this {operation} has {len(action):,} bytes")
    return action


def same_action(first: bytes, second: bytes) -> bool:
    return first == second or unpack(first) == unpack(second)  # the order of a mapping does not count


def result_of(operation: str, value: Any) -> Any:
    """What the SDK returns for a value in the log."""
    if operation in ("exec", "shell"):
        return ExecResult(**value)
    if operation == "call":
        return CallResult(**{**value, "value": json.loads(value["value"])})
    return TerminalOutput(**value) if operation == "read_terminal" else value


def brief(value: Any) -> str:
    """A short repr, which also keeps a sandbox's control characters off the terminal."""
    if isinstance(value, str | bytes) and len(value) > _SHOWN_CHARACTERS:
        return f"{value[:_SHOWN_CHARACTERS]!r}... ({len(value):,} long)"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{brief(key)}: {brief(each)}" for key, each in value.items()) + "}"
    return repr(value)


def describe_action(operation: str, arguments: dict[str, Any], show: Callable[[Any], str] = brief) -> str:
    return f"{operation}({', '.join(f'{name}={show(value)}' for name, value in arguments.items())})"
