"""How much memory is free, for budgets that the user did not set."""

from pathlib import Path

import psutil
import torch

GIB = 1 << 30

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
