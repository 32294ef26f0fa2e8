"""How much memory is free, and how to get it without a page fault for every 4 KiB."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

GIB = 1 << 30
_LEAST_MAPPED = 1 << 20
_LEAST_HUGE = 1 << 22  # from here on, numpy asks for huge pages
_CACHE_LINE = 64
# M_TRIM_THRESHOLD: never. M_MMAP_THRESHOLD: the most that glibc would raise it to by itself.
_MALLOC_OPTIONS = {-1: -1, -3: 32 << 20}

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


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, returnable: bool = False) -> Tensor:
    """`torch.empty`, on CPU in huge pages, which cost a fraction as much to touch first.

    `returnable` memory bypasses malloc, whose heap keeps growing as layers come and go, and is never used twice.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < (_LEAST_MAPPED if returnable else _LEAST_HUGE):
        return torch.empty(shape, dtype=dtype, device=device)
    if returnable:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # not every system has them
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
    else:
        memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    # Detached, because autograd forbids changing in place a view that an operator returned.
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape).detach()


def keep_freed_memory() -> None:
    """Make glibc keep what this process frees, for good. Meant for a program that trains on CPU, not for a library.

    By default it hands a step's activations back to the system, and the next step pays a fault for each of their pages.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
