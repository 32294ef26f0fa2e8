"""Applies tar entries to the layers below them, and writes the difference as a layer that overlayfs can stack.

Paths are resolved in a tree in memory and never on the host, so no name or link can reach outside the root.
"""

import io
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import IO

from posttrain.sandbox.images.erofs import OPAQUE, Inode, Reader, Writer
from posttrain.sandbox.images.upper import XATTR, Entry

TOOLKIT = "/.posttrain"
MAX_ENTRIES = 4_000_000
_MAX_PATH, _MAX_NAME, _MAX_LINKS, _MAX_XATTRS, _MAX_HEADER = 4095, 255, 40, 60_000, 1 << 20
_WHITEOUT, _OPAQUE_MARK = b".wh.", b".wh..wh..opq"
_Stored = tuple[Reader, Inode]


class _NoFolder(ValueError):
    pass


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the archive's end, and reads an extended header of any size into memory."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "StrictHeader":
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise ValueError(f"found no valid tar archive: {error}") from error

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.size < 0 or (self.size > _MAX_HEADER and self.type in b"xXgLK"):
            raise ValueError(f"a tar header states a size of {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def tar_entries(stream: IO[bytes]) -> Iterator[Entry]:
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16, tarinfo=StrictHeader, encoding="utf-8") as archive:
        while (info := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            yield info, archive.extractfile(info) if info.isreg() else None


def write_layer(file: IO[bytes], entries: Iterable[Entry], below: Sequence[Reader], kind: str) -> None:
    """`below` is lowest first. `kind` is "oci", "upper" (from overlayfs) or "toolkit" (which alone has TOOLKIT)."""
    tree = _Tree(Writer(file), below, kind)
    for info, content in entries:
        try:
            tree.apply(info, content)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"layer entry {info.name[:200]!r}: {error}") from error
    tree.finish()


class _Tree:
    def __init__(self, writer: Writer, below: Sequence[Reader], kind: str) -> None:
        self._writer, self._kind = writer, kind
        self._root = Inode(stat.S_IFDIR | 0o755)
        # The stored folders that show through each folder of this layer, topmost first.
        self._merged: dict[Inode, list[_Stored]] = {self._root: [(reader, reader.root) for reader in reversed(below)]}
        self._targets: dict[Inode, bytes] = {}
        self._entries = 0

    def apply(self, info: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        if not (parts := _split(info.name)):
            return
        if self._kind == "oci" and parts[-1].startswith(_WHITEOUT):
            # umoci lists the old contents of a folder as deleted after the file or link that has replaced it.
            with suppress(_NoFolder):
                self._white_out(self._folder(parts[:-1], for_whiteout=True), parts[-1])
            return
        folder, name = self._folder(parts[:-1]), parts[-1]
        if info.islnk():
            self._put(folder, name, self._linked(_split(info.linkname)))
        elif info.isdir():
            self._set_folder(folder, name, info)
        elif info.issym():
            if not 0 < len(target := _encode(info.linkname)) <= _MAX_PATH:
                raise ValueError(f"a link's target must have 1 to {_MAX_PATH} bytes")
            self._targets[link := self._put(folder, name, self._inode(info, stat.S_IFLNK))] = target
            self._writer.store(link, io.BytesIO(target), len(target))
        elif content is not None:
            self._writer.store(self._put(folder, name, self._inode(info, stat.S_IFREG)), content, info.size)
        elif info.isfifo():
            self._put(folder, name, self._inode(info, stat.S_IFIFO))
        else:  # an image gets no device of its own choosing
            self._delete(folder, name)

    def finish(self) -> None:
        if self._kind != "toolkit":
            self._root.children.pop(_encode(TOOLKIT[1:]), None)
        self._writer.finish(self._root)

    def _inode(self, info: tarfile.TarInfo, kind: int) -> Inode:
        if not (0 <= info.uid < 1 << 32 and 0 <= info.gid < 1 << 32 and info.size >= 0):
            raise ValueError("its owner or size is out of range")
        if not -(1 << 62) < (mtime := Decimal(info.pax_headers.get("mtime", info.mtime))) < 1 << 62:
            raise ValueError("its time is out of range")
        given = {key.removeprefix(XATTR): value for key, value in info.pax_headers.items() if key.startswith(XATTR)}
        if self._kind == "upper" and given.keys() & {"trusted.overlay.redirect", "trusted.overlay.metacopy"}:
            raise ValueError("the overlay must be mounted with redirect_dir=off and metacopy=off")
        # overlayfs obeys its own attributes, so none is taken from an archive.
        xattrs = {
            key: value.encode(errors="surrogateescape")
            for key, value in given.items()
            if key == "security.capability" or (key.startswith("user.") and not key.startswith("user.overlay."))
        }
        sizes = [(len(_encode(key)), len(value)) for key, value in xattrs.items()]
        if any(key > _MAX_NAME for key, _ in sizes) or sum(map(sum, sizes)) > _MAX_XATTRS:
            raise ValueError(f"extended attributes are limited to {_MAX_XATTRS} bytes, and names to {_MAX_NAME}")
        mode = 0o777 if kind == stat.S_IFLNK else info.mode & 0o7777
        return Inode(kind | mode, info.uid, info.gid, int(mtime * 10**9), xattrs)

    def _put(self, folder: Inode, name: bytes, inode: Inode) -> Inode:
        self._entries += 1
        if self._entries > MAX_ENTRIES or len(name) > _MAX_NAME:
            raise ValueError(f"a layer holds at most {MAX_ENTRIES:,} entries, with names of {_MAX_NAME} bytes")
        folder.children[name] = inode
        return inode

    def _white_out(self, folder: Inode, mark: bytes) -> None:
        """A whiteout applies to the lower layers only, wherever it stands in the archive."""
        if mark == _OPAQUE_MARK:
            self._hide_below(folder)
        elif (present := folder.children.get(name := mark.removeprefix(_WHITEOUT))) is None:
            self._delete(folder, name)
        elif stat.S_ISDIR(present.mode):
            self._hide_below(present)

    def _delete(self, folder: Inode, name: bytes) -> None:
        # A mark that hides nothing would be listed as a file.
        if self._below(folder, name):
            self._put(folder, name, Inode(stat.S_IFCHR))
        else:
            folder.children.pop(name, None)

    def _below(self, folder: Inode, name: bytes) -> list[_Stored]:
        """What the lower layers show under this name: nothing, one file, or the folders that merge."""
        found: list[_Stored] = []
        for reader, stored in self._merged[folder]:
            if (inode := reader.children(stored).get(name)) is None:
                continue
            if not stat.S_ISDIR(inode.mode):
                return found if found or stat.S_ISCHR(inode.mode) else [(reader, inode)]
            found.append((reader, inode))
            if OPAQUE in inode.xattrs:
                break
        return found

    def _hide_below(self, top: Inode) -> None:
        stored, folders = self._merged[top], [top]
        for folder in folders:
            if self._merged[folder]:
                folder.children = {name: node for name, node in folder.children.items() if not stat.S_ISCHR(node.mode)}
                folders += [child for child in folder.children.values() if stat.S_ISDIR(child.mode)]
                folder.xattrs[OPAQUE], self._merged[folder] = b"y", []
        if top is self._root:  # overlayfs ignores the attribute on a layer's root
            for name in sorted({name for reader, root in stored for name in reader.children(root)}):
                top.children.setdefault(name, Inode(stat.S_IFCHR))

    def _subfolder(self, folder: Inode, name: bytes) -> Inode:
        """This layer's folder of that name. One that the archive only implies keeps the owner and mode from below."""
        present = folder.children.get(name)
        if present is not None and stat.S_ISDIR(present.mode):
            return present
        below = [] if present else [stored for stored in self._below(folder, name) if stat.S_ISDIR(stored[1].mode)]
        child = _copy(below[0][1]) if below else Inode(stat.S_IFDIR | 0o755, xattrs={OPAQUE: b"y"} if present else {})
        self._merged[child] = below
        return self._put(folder, name, child)

    def _set_folder(self, folder: Inode, name: bytes, info: tarfile.TarInfo) -> None:
        child, given = self._subfolder(folder, name), self._inode(info, stat.S_IFDIR)
        child.mode, child.uid, child.gid, child.mtime_ns = given.mode, given.uid, given.gid, given.mtime_ns
        child.xattrs = given.xattrs | ({OPAQUE: b"y"} if OPAQUE in child.xattrs else {})
        if self._kind == "upper" and info.pax_headers.get(XATTR + OPAQUE) == "y":
            self._hide_below(child)

    def _folder(self, parts: list[bytes], for_whiteout: bool = False) -> Inode:
        """Follows links as a process inside the image would."""
        trail, pending, links = [self._root], parts[::-1], 0
        while pending:
            if (name := pending.pop()) == b"..":
                trail = trail[:-1] or trail
            elif (target := self._target(trail[-1], name)) is None:
                if (seen := self._visible(trail[-1], name)) and not stat.S_ISDIR(seen.mode):
                    raise _NoFolder(f"{os.fsdecode(name)!r} is no folder")
                trail.append(self._subfolder(trail[-1], name))
            elif for_whiteout and name in trail[-1].children:
                raise _NoFolder
            elif (links := links + 1) > _MAX_LINKS:
                raise ValueError("too many levels of symbolic links")
            else:
                trail = trail[:1] if target.startswith(b"/") else trail
                pending += [part for part in reversed(target.split(b"/")) if part not in (b"", b".")]
        return trail[-1]

    def _visible(self, folder: Inode, name: bytes) -> Inode | None:
        if (own := folder.children.get(name)) is not None:
            return None if stat.S_ISCHR(own.mode) else own
        return next((inode for _, inode in self._below(folder, name)), None)

    def _target(self, folder: Inode, name: bytes) -> bytes | None:
        if name in folder.children:
            return self._targets.get(folder.children[name])
        for reader, inode in self._below(folder, name)[:1]:
            if stat.S_ISLNK(inode.mode):
                return reader.content(inode).read(inode.size)
        return None

    def _linked(self, parts: list[bytes]) -> Inode:
        """A hard link's target, copied into this layer if it lies in a lower one."""
        folder, name = self._folder(parts[:-1]), parts[-1] if parts else b""
        if name not in folder.children:
            for reader, stored in self._below(folder, name)[:1]:
                if not stat.S_ISDIR(stored.mode):
                    target, copy = self._target(folder, name), self._put(folder, name, _copy(stored))
                    self._writer.store(copy, reader.content(stored), stored.size)
                    if target is not None:
                        self._targets[copy] = target
        if (inode := self._visible(folder, name)) is None or stat.S_ISDIR(inode.mode):
            raise ValueError("a hard link must point to a file in the image")
        return inode


def _copy(stored: Inode) -> Inode:
    return replace(stored, xattrs={key: value for key, value in stored.xattrs.items() if key != OPAQUE}, children={})


def _encode(text: str) -> bytes:
    if "\0" in text:
        raise ValueError("a name holds a null byte")
    return text.encode(errors="surrogateescape")


def _split(path: str) -> list[bytes]:
    if len(encoded := _encode(path)) > _MAX_PATH:
        raise ValueError(f"a path has at most {_MAX_PATH} bytes")
    parts = [part for part in os.path.normpath(encoded.lstrip(b"/")).split(b"/") if part != b"."]
    if b".." in parts:
        raise ValueError(f"{path[:200]!r} reaches outside the image's root")
    return parts
