"""Messages between a client and the edge, and in the log: MessagePack, with the size in front on a socket.

Every request can be sent twice to the same effect, so a client whose connection breaks simply sends it again.
An action is one operation with its arguments. Actions are what the trajectory log orders.
"""

import struct
from collections.abc import Callable
from typing import Any

import msgpack

from posttrain.sandbox.errors import decode_error

PROTOCOL_VERSION = 1
SIZE = struct.Struct("<I")
MAX_DATA_BYTES = 256 << 20  # of a file, or of a command's output: the log stores each in one piece
MAX_ACTION_BYTES = MAX_DATA_BYTES + (1 << 20)
_SHOWN_CHARACTERS = 100


def pack(message: Any) -> bytes:
    return msgpack.packb(message, unicode_errors="surrogatepass")


def unpack(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def value_of(outcome: bytes | bytearray) -> Any:
    """An outcome is `{"value": ...}` or an encoded error, which this raises."""
    fields = unpack(outcome)
    if "error" in fields:
        raise decode_error(fields)
    return fields["value"]


def pack_action(operation: str, arguments: dict[str, Any]) -> bytes:
    # Without the arguments that were not given, a later release can add one and still match old logs.
    action = pack([operation, {name: value for name, value in arguments.items() if value is not None}])
    if len(action) > MAX_ACTION_BYTES:
        raise ValueError(f"one operation carries at most 256 MiB, and this {operation} has {len(action):,} bytes")
    return action


def same_action(first: bytes, second: bytes) -> bool:
    return first == second or unpack(first) == unpack(second)  # the order of a mapping does not count


def brief(value: Any) -> str:
    """A short repr, which also keeps a sandbox's control characters off the terminal."""
    if isinstance(value, str | bytes) and len(value) > _SHOWN_CHARACTERS:
        return f"{value[:_SHOWN_CHARACTERS]!r}... ({len(value):,} long)"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{brief(key)}: {brief(item)}" for key, item in value.items()) + "}"
    return repr(value)


def describe_action(operation: str, arguments: dict[str, Any], show: Callable[[Any], str] = brief) -> str:
    return f"{operation}({', '.join(f'{name}={show(value)}' for name, value in arguments.items())})"
