"""runc leaves each container's first process to the host's init, which in a pod or a CI job may never wait for it."""

import contextlib
import ctypes
import os
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def bury_orphans() -> None:
    """Wait for the dead children that lived in a container. Any other has an owner, who is about to collect it."""
    with contextlib.suppress(ChildProcessError, FileNotFoundError, ProcessLookupError):
        while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if _namespace_depth(dead.si_pid) <= _namespace_depth(os.getpid()):
                return
            os.waitpid(dead.si_pid, os.WNOHANG)


def _namespace_depth(pid: int) -> int:
    return Path(f"/proc/{pid}/status").read_bytes().partition(b"\nNSpid:")[2].partition(b"\n")[0].count(b"\t")
