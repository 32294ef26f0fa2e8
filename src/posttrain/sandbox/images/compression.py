"""Layers and kernel modules come plain or in any of three compressions, which their first bytes tell apart."""

import gzip
import io
import lzma
from typing import IO, cast


def decompressed(packed: io.BufferedReader) -> IO[bytes]:
    start = packed.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=packed))
    if start.startswith(b"\xfd7zXZ\0"):
        return cast(IO[bytes], lzma.LZMAFile(packed))
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow  # slow to import, and only zstd needs it

        return cast(IO[bytes], pyarrow.CompressedInputStream(packed, "zstd"))
    return packed
