"""How much memory is free, and memory that really is free again once it is dropped."""

import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

GIB = 1 << 30
_LEAST_MAPPED = 1 << 20

# A container's limit and its statistics, under cgroup v2 and v1. Page cache can be reclaimed, so it counts as free.
_CGROUPS = [
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
]


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    for limit_file, used in _CGROUPS:
        if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
            statistics = dict(line.split() for line in limit_file.with_name("memory.stat").read_text().splitlines())
            free = min(free, int(limit) - int(statistics.get(used, 0)))
    return max(free, 0)


def returnable_bytes(size: int, device: torch.device) -> torch.Tensor:
    """A uint8 tensor. On CPU it bypasses malloc, whose heap keeps growing as layers come and go."""
    if device.type != "cpu" or size < _LEAST_MAPPED:
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # huge pages are quicker to touch, where the system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
