"""Checksummed records in a byte string, and the difference between a torn tail and damage."""

import struct
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from zlib import crc32

FORMAT_VERSION = 2

_FILE_MAGIC = b"PTWAL\0\r\n"
_RECORD_MAGIC = b"\xf7REC"
_U32 = struct.Struct("<I")
_FIELDS = struct.Struct("<4sIQI")  # magic, kind, payload size, payload checksum; their own checksum follows
_SECTOR = 512

RECORD_OVERHEAD = _FIELDS.size + _U32.size
SYNCED = struct.Struct("<Q")


class Kind(IntEnum):
    BEGIN = 1
    TOKENS = 2
    RELEASE = 3
    SYNCED = 4
    PROMPT_FIELDS = 5


Record = tuple[Kind, bytes]


class WalDamaged(ValueError):
    """The log is wrong from byte `offset` on, in a way that no crash explains."""

    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(path, offset)
        self.path, self.offset = path, offset

    def __str__(self) -> str:
        return (
            f"{self.path} is damaged at byte {self.offset}: a checksum does not match. It was left as it is; "
            "posttrain.rollout.salvage_wal keeps what comes before the damage."
        )


def file_header(version: int = FORMAT_VERSION) -> bytes:
    head = _FILE_MAGIC + _U32.pack(version)
    return head + _U32.pack(crc32(head))


FILE_HEADER = file_header()


def frame(kind: Kind, payload: bytes, offset: int) -> bytes:
    """The record as it is stored at `offset`. The offset enters the checksum, so a misplaced copy is not valid."""
    fields = _FIELDS.pack(_RECORD_MAGIC, kind, len(payload), crc32(payload))
    return b"".join((fields, _U32.pack(crc32(fields, offset & 0xFFFFFFFF)), payload))


def replay(data: bytes, path: Path, apply: Callable[[int, memoryview], None]) -> int:
    """Pass each record's kind and payload to `apply`, and return where the intact part ends."""
    if len(data) < len(FILE_HEADER) and FILE_HEADER.startswith(data):  # the header was never completed
        return 0
    version = int.from_bytes(data[len(_FILE_MAGIC) :][: _U32.size], "little")
    if not data.startswith(file_header(version)):
        raise WalDamaged(path, 0)
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, and this posttrain reads {FORMAT_VERSION}")
    view, offset = memoryview(data), len(FILE_HEADER)
    while True:
        kind, payload, end = _read(view, offset)
        if payload is None:
            break
        if kind != Kind.SYNCED:
            apply(kind, payload)
        offset = end
    if not _is_torn(data, offset, end):
        raise WalDamaged(path, offset)
    return offset


def _read(view: memoryview, offset: int) -> tuple[int, memoryview | None, int]:
    """The kind, the payload if the record is intact, and the first offset at which another record could start."""
    start = offset + RECORD_OVERHEAD
    if start > len(view):
        return 0, None, start
    checksum = crc32(view[offset : offset + _FIELDS.size], offset & 0xFFFFFFFF)
    magic, kind, size, payload_checksum = _FIELDS.unpack_from(view, offset)
    if magic != _RECORD_MAGIC or checksum != _U32.unpack_from(view, offset + _FIELDS.size)[0]:
        return 0, None, offset + 1
    payload = view[start : start + size]
    return kind, payload if len(payload) == size and crc32(payload) == payload_checksum else None, start + size


def _intact_records(data: bytes, offset: int) -> Iterator[tuple[int, int, memoryview]]:
    view = memoryview(data)
    while (offset := data.find(_RECORD_MAGIC, offset)) >= 0:
        kind, payload, end = _read(view, offset)
        if payload is not None:
            yield offset, kind, payload
        offset = end


def _is_torn(data: bytes, bad: int, search_from: int) -> bool:
    """Whether a crash explains the bad record at offset `bad`.

    It does if nothing intact follows. Unsynced pages reach the disk in any order, so it also does if the gap holds a
    sector that was never written, and no later record says that the gap had been synced.
    """
    later = list(_intact_records(data, search_from))
    if not later:
        return True
    if any(kind == Kind.SYNCED and SYNCED.unpack(payload)[0] > bad for _, kind, payload in later):
        return False
    sector_ends = range(bad - bad % _SECTOR + _SECTOR, later[0][0] + 1, _SECTOR)
    return any(not any(data[max(bad, end - _SECTOR) : end]) for end in sector_ends)
