"""Files that survive a power cut, and show their damage."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

UNFINISHED = ".partial"


def sync_path(path: Path) -> None:
    """A file's content, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None


def checksum(path: Path) -> int:
    """CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def json_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + UNFINISHED)
    partial.write_text(text, encoding="utf-8")
    sync_path(partial)
    partial.replace(path)
    sync_path(path.parent)
