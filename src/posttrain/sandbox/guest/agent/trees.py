"""Finds and kills all that a command started, however it detached itself.

Each command is born into a UTS namespace of its own. Its descendants inherit that, and unlike a session, a process
group or a parent, they cannot shed it without a capability that they lack.
"""

# ruff: noqa: PTH116, PTH208  (pathlib is slow to import)

import os
import time

from . import linux

_ROUNDS = 1000  # other commands may fork for ever, so the search must end
_DYING_SECONDS = 5.0


def processes() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def has_ended(pid: int) -> bool:
    return _namespace(pid) is None and _status(pid)[0] in b"ZX"


class Tree:
    """The next process that the agent starts, and its descendants."""

    def __init__(self) -> None:
        linux.call("unshare", linux.NEWUTS)
        self._pin = os.open("/proc/self/ns/uts", os.O_RDONLY)  # keeps the namespace's number from being used again

    def close(self) -> None:
        os.close(self._pin)

    def kill(self, spared: frozenset[int]) -> None:
        """Returns once they are dead. The processes in `spared` and their descendants live on."""
        namespace = os.fstat(self._pin).st_ino
        seen, killed = {os.getpid()}, []
        for _ in range(_ROUNDS):
            settled = True
            for pid in sorted(processes() - seen, reverse=True):
                seen.add(pid)
                found = _namespace(pid)
                if found == namespace and not (spared and _descends(pid, spared)):
                    linux.kill(pid)
                    killed.append(pid)
                elif found is not None:
                    continue
                settled = False  # it may have forked since the listing
            if settled:
                break
        deadline = time.monotonic() + _DYING_SECONDS
        for pid in killed:
            while not has_ended(pid) and time.monotonic() < deadline:
                time.sleep(0.0005)


def _namespace(pid: int) -> int | None:
    """None for a process that has ended. Its first thread may have ended before the others."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            try:
                return os.stat(f"/proc/{pid}/task/{thread}/ns/uts").st_ino
            except OSError:
                continue
    except OSError:
        pass
    return None


def _status(pid: int) -> tuple[bytes, int]:
    """State and parent."""
    try:
        state, parent = linux.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[:2]
    except (OSError, ValueError):
        return b"X", 0
    return state, int(parent)


def _descends(pid: int, ancestors: frozenset[int]) -> bool:
    """Orphans become the agent's children, so the line ends there."""
    while pid not in (0, os.getpid()):
        if pid in ancestors:
            return True
        pid = _status(pid)[1]
    return False
