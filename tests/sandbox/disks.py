"""A small disk that boots as a user's would: BIOS, boot loader, its own kernel, and an init that runs the hook."""

import os
import struct
import subprocess
from pathlib import Path

import pytest

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.images import host
from posttrain.sandbox.substrates.qemu.host import PACKAGES, find_kernel, kernel_line
from posttrain.sandbox.substrates.vm import HOOK
from tests.programs import require_program

MIB = 1 << 20
_BOOT_MIB, _ROOT_MIB = 32, 128
_INITRAMFS = """until [ -e /dev/vda2 ]; do sleep 0.02; done
mkdir /image; mount -t ext4 /dev/vda2 /image; mount --move /dev /image/dev
exec switch_root /image /init
"""
_INIT = f"""#!/busybox sh
export PATH=/early
mount -t proc proc /proc; mount -t sysfs sys /sys; mkdir /dev/shm; mount -t tmpfs shm /dev/shm
hostname sandbox
{HOOK}
while :; do sleep 1000 & wait; done
"""


def require_machines():
    """The guest kernel. Without it or QEMU the test skips, or fails in CI."""
    for name in (*PACKAGES, "busybox"):
        require_program(name)
    try:
        return find_kernel()
    except IsolationUnavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


def bootable_disk(folder):
    """A raw disk in `folder`, with the default image's programs and a file /etc/disk-name. Takes about a second."""
    kernel, folder = require_machines(), Path(folder)
    syslinux, mformat, mcopy, mke2fs = map(require_program, ["syslinux", "mformat", "mcopy", "mke2fs"])
    disk, root, boot = folder / "disk.raw", folder / "disk-root", folder / "disk-boot"
    root.mkdir(parents=True)
    boot.mkdir()

    files = [
        host.file_entry("busybox", host.static_busybox().read_bytes(), 0o755),
        host.file_entry("init", _INIT.encode(), 0o755),
        host.file_entry("etc/disk-name", b"the user's disk\n"),
    ]
    host.unpack([*host.skeleton_entries(), *files], root)
    (root / "early").mkdir()
    for name in ("mount", "mkdir", "hostname", "sleep"):
        (root / "early" / name).symlink_to("/busybox")
    (boot / "linux").write_bytes(kernel.image.read_bytes())
    (boot / "initrd").write_bytes(kernel.initramfs(_INITRAMFS, ["virtio_pci", "virtio_blk", "virtio_console", "ext4"]))
    (boot / "syslinux.cfg").write_text(f"default linux initrd=initrd {kernel_line('tcg')}\n")

    partitions = [(0x80, 0x06, 1, _BOOT_MIB), (0, 0x83, 1 + _BOOT_MIB, _ROOT_MIB)]
    table = b"".join(struct.pack("<B3xB3xII", flag, kind, at * 2048, mib * 2048) for flag, kind, at, mib in partitions)
    loader = next(path for name in ("lib/SYSLINUX", "share/syslinux") for path in Path("/usr", name).glob("mbr.bin"))
    disk.write_bytes(loader.read_bytes().ljust(446, b"\0") + table.ljust(64, b"\0") + b"\x55\xaa")
    os.truncate(disk, (1 + _BOOT_MIB + _ROOT_MIB) * MIB)
    for command in (
        [mformat, "-i", f"{disk}@@1M", "-T", _BOOT_MIB * 2048, "-h", 64, "-s", 32, "-H", 2048, "::"],
        [mcopy, "-i", f"{disk}@@1M", *boot.iterdir(), "::"],
        [syslinux, "--offset", MIB, "--install", disk],
        [mke2fs, "-qFt", "ext4", "-d", root, "-E", f"offset={(1 + _BOOT_MIB) * MIB}", disk, f"{_ROOT_MIB}M"],
    ):
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return disk
