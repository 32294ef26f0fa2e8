"""How much memory is free, and how to get it without a page fault for every 4 KiB."""

import ctypes
import math
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

GIB = 1 << 30
_LEAST_MAPPED = 1 << 20
_LEAST_HUGE = 1 << 22  # from here on, numpy asks for huge pages
_CACHE_LINE = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_THRESHOLD = 32 << 20  # glibc raises the second to this by itself, and the first to twice that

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


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep what the whole process frees, until the block ends. Meant for around a training loop on CPU.

    By default it hands a step's activations back to the system, and the next step pays a fault for each of their pages.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_THRESHOLD)
        libc.malloc_trim(0)
