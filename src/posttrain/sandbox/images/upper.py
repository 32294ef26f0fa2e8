"""An overlayfs upper folder as tar entries. Needs only the standard library, so a virtual machine runs it too."""

# ruff: noqa: PTH123, PTH208
# pathlib cannot open by descriptor.
import os
import stat
import sys
import tarfile
from collections.abc import Iterator
from typing import IO

XATTR = "SCHILY.xattr."
Entry = tuple[tarfile.TarInfo, IO[bytes] | None]

_NO_LINK = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def upper_entries(folder: str) -> Iterator[Entry]:
    """Deletions stay character devices, and so do sockets and devices, which no layer holds. No link is followed."""
    first_names: dict[int, str] = {}
    for descriptor, name, full_name, status in _walk(folder):
        info = tarfile.TarInfo(full_name)
        info.type = _TYPES.get(stat.S_IFMT(status.st_mode), tarfile.CHRTYPE)
        info.mode, info.uid, info.gid = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
        seconds, nanoseconds = divmod(abs(status.st_mtime_ns), 10**9)
        path = f"/proc/self/fd/{descriptor}/{name}"
        info.pax_headers = {"mtime": f"{'-' * (status.st_mtime_ns < 0)}{seconds}.{nanoseconds:09}"} | {
            XATTR + key: os.getxattr(path, key, follow_symlinks=False).decode(errors="surrogateescape")
            for key in os.listxattr(path, follow_symlinks=False)
        }
        if info.issym():
            info.linkname = os.readlink(name, dir_fd=descriptor)
        if not info.isreg():
            yield info, None
        elif status.st_nlink > 1 and first_names.setdefault(status.st_ino, full_name) != full_name:
            info.type, info.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
            yield info, None
        else:
            info.size = status.st_size
            with open(os.open(name, _NO_LINK, dir_fd=descriptor), "rb") as file:
                yield info, file


def _walk(top: str) -> Iterator[tuple[int, str, str, os.stat_result]]:
    """Each entry with its open folder, its name there and its name from the top. os.fwalk would open links' targets."""
    descriptor = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    trail = [(descriptor, "", iter(sorted(os.listdir(descriptor))))]
    try:
        while trail:
            descriptor, prefix, names = trail[-1]
            if (name := next(names, None)) is None:
                os.close(trail.pop()[0])
                continue
            status = os.lstat(name, dir_fd=descriptor)
            yield descriptor, name, prefix + name, status
            if stat.S_ISDIR(status.st_mode):
                descriptor = os.open(name, _NO_LINK | os.O_DIRECTORY, dir_fd=descriptor)
                trail.append((descriptor, f"{prefix}{name}/", iter(sorted(os.listdir(descriptor)))))
    finally:
        for descriptor, _, _ in trail:
            os.close(descriptor)


if __name__ == "__main__":
    with open(sys.argv[2], "wb") as out, tarfile.open(fileobj=out, mode="w|", encoding="utf-8") as archive:
        for entry in upper_entries(sys.argv[1]):
            archive.addfile(*entry)
