"""Messages between a client and the edge, and in the log: MessagePack, with the size in front on a socket.

Every request can be sent twice to the same effect, so a client whose connection breaks simply sends it again.
"""

import struct
from typing import Any

import msgpack

from posttrain.sandbox.errors import decode_error

PROTOCOL_VERSION = 1
SIZE = struct.Struct("<I")
MAX_DATA_BYTES = 256 << 20  # of a file, or of a command's output: the log stores each in one piece
MAX_ACTION_BYTES = MAX_DATA_BYTES + (1 << 20)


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
