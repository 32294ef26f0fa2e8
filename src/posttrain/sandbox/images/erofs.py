"""Uncompressed EROFS files, written in one pass from a stream and without unpacking anything onto the host.

The file is a block with the superblock, then the contents in order of arrival, then the inodes, then the folders'
listings. The layout is that of Linux's fs/erofs/erofs_fs.h, and uses nothing newer than Linux 5.4.
"""

import os
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

BLOCK = 4096
MAX_BYTES = 64 << 30
OPAQUE = "trusted.overlay.opaque"

_MAGIC, _SUPERBLOCK_AT, _SLOT = 0xE0F5E1E2, 1024, 32
_SUPERBLOCK = struct.Struct("<I8xBxHQ12xII")  # magic, block bits, root, inodes, blocks, first block of inodes
_INODE = struct.Struct("<HHH2xQIIIIqII16x")  # format, xattrs, mode, size, block, number, uid, gid, s, ns, links
_DIRENT = struct.Struct("<QHBx")  # inode, where its name starts, type
_XATTR = struct.Struct("<BBH")  # name's length, prefix, value's length
_XATTR_HEADER, _EXTENDED_FLAT = 12, 1
_XATTR_PREFIXES = {"user": 1, "trusted": 4, "security": 6}
_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFCHR: 3, stat.S_IFIFO: 5, stat.S_IFLNK: 7}
_ZEROS = bytes(1 << 20)


@dataclass(eq=False, slots=True)
class Inode:
    """Hard links are one Inode under several names. A character device is overlayfs's mark of a deletion."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    block: int = 0
    children: dict[bytes, "Inode"] = field(default_factory=dict)


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._blocks = file, 1

    def store(self, inode: Inode, content: IO[bytes], size: int) -> None:
        """Make the next `size` bytes of `content` the inode's."""
        if self._blocks * BLOCK + size > MAX_BYTES:
            raise ValueError(f"a layer holds at most {MAX_BYTES >> 30} GiB")
        inode.block, inode.size = self._blocks if size else 0, size
        self._file.seek(self._blocks * BLOCK)
        self._blocks += -(-size // BLOCK)
        while size:
            if not (chunk := content.read(min(size, len(_ZEROS)))):
                raise ValueError("a file ends before its stated size")
            size -= len(chunk)
            if chunk == _ZEROS:
                self._file.seek(len(chunk), os.SEEK_CUR)
            else:
                self._file.write(chunk)

    def finish(self, root: Inode) -> None:
        links, folders = {root: 2}, [(root, root)]
        for folder, _ in folders:
            for child in folder.children.values():
                if stat.S_ISDIR(child.mode):
                    folders.append((child, folder))
                    links[child] = 2
                    links[folder] += 1
                else:
                    links[child] = links.get(child, 0) + 1
        # An inode's number is its position. None is 0, which readdir skips, and none lies across two blocks.
        numbers, end = {}, _INODE.size
        for inode in links:
            numbers[inode] = end // _SLOT
            end += _INODE.size + _round_up(len(_xattr_bytes(inode.xattrs)), _INODE.size)
        first = self._blocks
        self._blocks += -(-end // BLOCK)
        for folder, parent in folders:
            listing = _listing({**folder.children, b".": folder, b"..": parent}, numbers)
            folder.block, folder.size = self._blocks, len(listing)
            self._file.seek(self._blocks * BLOCK)
            self._file.write(listing)
            self._blocks += -(-len(listing) // BLOCK)
        self._file.seek(first * BLOCK + _INODE.size)
        for inode, count in links.items():
            xattrs = _xattr_bytes(inode.xattrs)
            words = (len(xattrs) - _XATTR_HEADER) // 4 + 1 if xattrs else 0
            where = (inode.size, inode.block, numbers[inode])
            time = divmod(inode.mtime_ns, 10**9)
            self._file.write(_INODE.pack(_EXTENDED_FLAT, words, inode.mode, *where, inode.uid, inode.gid, *time, count))
            self._file.write(xattrs.ljust(_round_up(len(xattrs), _INODE.size), b"\0"))
        self._file.seek(_SUPERBLOCK_AT)
        self._file.write(_SUPERBLOCK.pack(_MAGIC, 12, numbers[root], len(links), self._blocks, first))
        self._file.truncate(self._blocks * BLOCK)


class Reader:
    """Looks into a file that `Writer` made, a folder at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        *_, root, _, _, self._first = _SUPERBLOCK.unpack(self._read(_SUPERBLOCK_AT, _SUPERBLOCK.size))
        self.root = self._inode(root)

    def content(self, inode: Inode) -> IO[bytes]:
        """The file, at the start of the inode's bytes."""
        self._file.seek(inode.block * BLOCK)
        return self._file

    def children(self, folder: Inode) -> dict[bytes, Inode]:
        if not folder.children:
            entries = self._entries(self._read(folder.block * BLOCK, folder.size))
            folder.children = {name: self._inode(number) for name, number in entries if name not in (b".", b"..")}
        return folder.children

    def _entries(self, listing: bytes) -> Iterator[tuple[bytes, int]]:
        for start in range(0, len(listing), BLOCK):
            block = listing[start : start + BLOCK]
            entries = list(_DIRENT.iter_unpack(block[: _DIRENT.unpack_from(block)[1]]))
            ends = [*(entry[1] for entry in entries[1:]), BLOCK]
            for (number, at, _), end in zip(entries, ends, strict=True):
                yield block[at:end].rstrip(b"\0"), number

    def _inode(self, number: int) -> Inode:
        fields = _INODE.unpack(self._read(self._first * BLOCK + number * _SLOT, _INODE.size))
        _, words, mode, size, block, _, uid, gid, seconds, nanoseconds, _ = fields
        inode = Inode(mode, uid, gid, seconds * 10**9 + nanoseconds, size=size, block=block)
        packed = self._file.read(_XATTR_HEADER + 4 * (words - 1))[_XATTR_HEADER:] if words else b""
        while packed:
            name_size, index, value_size = _XATTR.unpack_from(packed)
            prefix = next(prefix for prefix, known in _XATTR_PREFIXES.items() if known == index)
            body = packed[_XATTR.size : _XATTR.size + name_size + value_size]
            inode.xattrs[f"{prefix}.{os.fsdecode(body[:name_size])}"] = body[name_size:]
            packed = packed[_round_up(_XATTR.size + len(body), 4) :]
        return inode

    def _read(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _xattr_bytes(xattrs: dict[str, bytes]) -> bytes:
    packed = bytes(_XATTR_HEADER if xattrs else 0)
    for full_name, value in sorted(xattrs.items()):
        prefix, name = full_name.split(".", 1)
        packed += _XATTR.pack(len(os.fsencode(name)), _XATTR_PREFIXES[prefix], len(value)) + os.fsencode(name) + value
        packed += bytes(-len(packed) % 4)
    return packed


def _listing(children: dict[bytes, Inode], numbers: dict[Inode, int]) -> bytes:
    """Blocks of fixed-size entries followed by their names, sorted because the kernel bisects them."""
    groups: list[list[bytes]] = []
    room = 0
    for name in sorted(children):
        if room < _DIRENT.size + len(name):
            groups.append([])
            room = BLOCK
        groups[-1].append(name)
        room -= _DIRENT.size + len(name)
    listing = bytearray()
    for names in groups:
        listing += bytes(-len(listing) % BLOCK)
        at = len(names) * _DIRENT.size
        for name in names:
            listing += _DIRENT.pack(numbers[children[name]], at, _TYPES[stat.S_IFMT(children[name].mode)])
            at += len(name)
        listing += b"".join(names)
    return bytes(listing)
