"""The host's mounts for containers: files as block devices, overlays, and sparse disks."""

import errno
import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from posttrain.sandbox.guest.agent import linux

_GET_FREE_LOOP, _CONFIGURE_LOOP = 0x4C82, 0x4C0A
_LOOP_CONFIG = struct.Struct("=II52xI240x")  # descriptor, block size, flags
_AUTOCLEAR, _DIRECT_IO = 4, 16
_DETACH, _NO_FOLLOW = 2, 8
_INERT = linux.NOSUID | linux.NODEV


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def mount_layer(file: Path, target: Path) -> None:
    with _loop_device(file, os.O_RDONLY, _AUTOCLEAR) as device:
        linux.mount(device, str(target), "erofs", _INERT | linux.RDONLY)


def mount_disk(file: Path, target: Path) -> None:
    """Direct I/O keeps its pages from being cached twice. It need not survive a crash, so it never flushes."""
    with _loop_device(file, os.O_RDWR, _AUTOCLEAR | _DIRECT_IO) as device:
        linux.mount(device, str(target), "ext4", _INERT | linux.NOATIME, "nobarrier,noinit_itable")


def mount_overlay(lowers: Sequence[Path], disk: Path | None, target: Path, is_rootless: bool = False) -> None:
    """`lowers` is lowest first. Changes go to `disk`/upper as whole files, which is what a layer can hold."""
    with ExitStack() as stack:

        def short(path: Path) -> str:  # options are limited to a page, and split at commas and colons
            return f"/proc/self/fd/{stack.enter_context(opened(path))}"

        options = "lowerdir=" + ":".join(map(short, reversed(lowers)))
        if disk is not None:
            for name in ("upper", "work"):
                if not (disk / name).exists():
                    make_folder(disk / name)
            options += f",upperdir={short(disk / 'upper')},workdir={short(disk / 'work')}"
            options += ",index=off" if is_rootless else ",index=off,metacopy=off,redirect_dir=off"
        options += ",userxattr" * is_rootless  # which also turns those two off
        linux.mount("overlay", str(target), "overlay", _INERT, options)


def detach(target: Path) -> None:
    """The file system lives on for those that use it, and goes with the last of them."""
    linux.call("umount2", os.fsencode(target), _DETACH | _NO_FOLLOW)


def detach_under(folder: Path) -> None:
    for line in reversed(Path("/proc/self/mounts").read_bytes().splitlines()):
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), line.split(b" ")[1])
        if point.startswith(os.fsencode(folder) + b"/"):
            detach(Path(os.fsdecode(point)))


def make_folder(path: Path, mode: int = 0o755) -> None:
    """Whatever the umask."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir()
    path.chmod(mode)


def copy_sparse(source: Path, destination: Path) -> None:
    with source.open("rb", buffering=0) as old, destination.open("xb", buffering=0) as new:
        new.truncate(os.fstat(old.fileno()).st_size)
        end = 0
        while True:
            try:
                start = old.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            end = old.seek(start, os.SEEK_HOLE)
            new.seek(start)
            while start < end:
                start += os.sendfile(new.fileno(), old.fileno(), start, end - start)


@contextmanager
def _loop_device(file: Path, access: int, flags: int) -> Iterator[str]:
    with opened(file, access) as backing, opened("/dev/loop-control", os.O_RDWR) as control:
        while True:
            path = _device_node(f"loop{fcntl.ioctl(control, _GET_FREE_LOOP)}")
            with opened(path, access) as device:
                try:
                    fcntl.ioctl(device, _CONFIGURE_LOOP, _LOOP_CONFIG.pack(backing, 4096, flags))
                except OSError as error:
                    if error.errno == errno.EBUSY:  # another process took it first
                        continue
                    raise
                yield path
                return


def _device_node(name: str) -> str:
    """Inside Docker or Kubernetes, /dev has only the devices that existed when that container started."""
    if not (path := Path("/dev", name)).exists():
        numbers = map(int, Path("/sys/block", name, "dev").read_text().split(":"))
        with suppress(FileExistsError):
            os.mknod(path, stat.S_IFBLK | 0o600, os.makedev(*numbers))
    return str(path)
