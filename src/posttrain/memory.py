"""How much memory is free, and how to get it without a page fault for every 4 KiB."""

import ctypes
import math
import mmap
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from posttrain.addresses import peak_with_arenas
from posttrain.host import available_memory, total_memory

GIB = 1 << 30
_LEAST_MAPPED = 1 << 20
_LEAST_HUGE = 1 << 22  # from here on, numpy asks for huge pages
_CACHE_LINE = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_THRESHOLD = 32 << 20  # glibc raises the second to this by itself, and the first to twice that


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return available_memory()


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return total_memory()


def peak_bytes(device: torch.device) -> int:
    """Since the process began: of its tensors on a GPU, and of all its resident memory on a CPU."""
    if device.type == "cuda":
        return max(torch.cuda.max_memory_allocated(device), peak_with_arenas(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_cached_memory(device: torch.device) -> None:
    """Between phases, so that what one has freed can serve the next whatever its sizes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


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
