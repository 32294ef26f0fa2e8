"""The memory that this process may use: the host's, or less where a cgroup sets a limit. It loads no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")


class _Files(NamedTuple):
    limit: str
    usage: str
    page_cache: tuple[str, str]  # lines of memory.stat; the kernel reclaims these pages, so they count as free


# By the type of the mount: version 2 and version 1.
_CGROUP_FILES = {
    "cgroup2": _Files("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def available_memory() -> int:
    """Bytes that can still be taken without swapping, and without passing the limit of any cgroup above us."""
    available = psutil.virtual_memory().available
    for limit, folder, files in _limited_cgroups():
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / files.usage).read_text()) - sum(int(statistics.get(name, 0)) for name in files.page_cache)
        available = min(available, limit - used)
    return max(available, 0)


def total_memory() -> int:
    """Bytes that there would be if nothing were in use."""
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _limited_cgroups())])


def _limited_cgroups() -> Iterator[tuple[int, Path, _Files]]:
    """This process's memory cgroup and those above it, as far as they are mounted and have a limit."""
    if not (_PROCESS / "cgroup").exists():
        return
    own = {}
    for line in (_PROCESS / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        (root, mount_point), kind = mount.split()[3:5], filesystem.split()[0]
        if kind not in own or not own[kind].is_relative_to(root):
            continue
        inside, files = own[kind].relative_to(root), _CGROUP_FILES[kind]
        for folder in (mount_point / part for part in (inside, *inside.parents)):
            if (folder / files.limit).exists() and (limit := (folder / files.limit).read_text().strip()).isdigit():
                yield int(limit), folder, files
