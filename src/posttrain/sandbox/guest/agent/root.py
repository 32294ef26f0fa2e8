"""Moves a container's process from the trusted root, where it started, into the image.

Starting in the image would let the image choose the agent's code, through /etc/ld.so.preload for one.
"""

# ruff: noqa: PTH102  (pathlib is slow to import)

import os

from .linux import BIND, NOATIME, NODEV, NOEXEC, NOSUID, RDONLY, RECURSIVE, configure, mount

SHARED = ("/dev", "/sys", "/.posttrain")  # read-only in the trusted root, and so in the image
_INERT = NOSUID | NODEV | NOATIME
IMAGE, SCRATCH = "/image", "/scratch"
_HOST_DETAILS = """
cmdline interrupts kallsyms kcore keys kpagecgroup kpagecount kpageflags sched_debug slabinfo timer_list vmallocinfo
"""


def enter(root: str, shared_memory_bytes: int) -> None:
    """Commands cannot undo the chroot, as they have neither the capability nor a descriptor outside it."""
    configure("/proc/sys/kernel/shmall", shared_memory_bytes // 2 // os.sysconf("SC_PAGE_SIZE"))
    for path in SHARED:
        mount(path, root + path, flags=BIND | RECURSIVE)
    mount("shm", root + "/dev/shm", "tmpfs", _INERT, f"size={shared_memory_bytes},nr_inodes=4096")
    mount("devpts", root + "/dev/pts", "devpts", NOSUID | NOEXEC, "newinstance,ptmxmode=0666,mode=0620,max=64")
    mount("proc", root + "/proc", "proc", RDONLY | NOSUID | NODEV | NOEXEC)
    for path in (f"{root}/proc/{name}" for name in _HOST_DETAILS.split()):
        if os.access(path, os.F_OK):
            mount("/dev/null", path, flags=BIND)
    os.chroot(root)
    os.chdir("/")


def enter_copy(disk_bytes: int, shared_memory_bytes: int) -> None:
    """Enters a writable view of the image that vanishes with this mount namespace."""
    mount("scratch", SCRATCH, "tmpfs", _INERT, f"size={disk_bytes},nr_inodes={max(256, disk_bytes >> 13)}")
    for name in ("upper", "work", "root"):
        os.mkdir(f"{SCRATCH}/{name}")
    options = f"lowerdir={IMAGE},upperdir={SCRATCH}/upper,workdir={SCRATCH}/work,userxattr"
    mount("overlay", f"{SCRATCH}/root", "overlay", _INERT, options)
    enter(f"{SCRATCH}/root", shared_memory_bytes)
