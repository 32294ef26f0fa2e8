"""An overlayfs upper folder as tar entries. Needs only the standard library, so a virtual machine runs it too."""

import os
import stat
import sys
import tarfile
from collections.abc import Iterator
from typing import IO

XATTR = "SCHILY.xattr."
Entry = tuple[tarfile.TarInfo, IO[bytes] | None]

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def upper_entries(folder: str) -> Iterator[Entry]:
    """Deletions stay character devices, and so do sockets and devices, which no layer holds. No link is followed."""
    first_names: dict[int, str] = {}

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, files, descriptor in os.fwalk(folder, onerror=refuse):
        folders.sort()
        for name in sorted(folders + files):
            status = os.lstat(name, dir_fd=descriptor)
            info = tarfile.TarInfo(f"{parent[len(folder) :]}/{name}".lstrip("/"))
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
            elif status.st_nlink > 1 and first_names.setdefault(status.st_ino, info.name) != info.name:
                info.type, info.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
                yield info, None
            else:
                info.size = status.st_size
                with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor), "rb") as file:
                    yield info, file


if __name__ == "__main__":
    with open(sys.argv[2], "wb") as out, tarfile.open(fileobj=out, mode="w|", encoding="utf-8") as archive:  # noqa: PTH123
        for entry in upper_entries(sys.argv[1]):
            archive.addfile(*entry)
