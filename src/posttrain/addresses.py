"""Memory that goes back to the system when it is freed, and returns at the same address. CUDA graphs need that.

An arena reserves a range of addresses, and backs it with memory only while its tensors exist: through the driver's
virtual memory calls on a GPU, and through `madvise` on a CPU.
"""

import ctypes
import logging
import math
import mmap
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_log = logging.getLogger(__name__)

_ALIGNMENT = 512  # that of torch's CUDA allocator

# From cuda.h.
_PINNED, _ON_DEVICE, _READ_WRITE, _OUT_OF_MEMORY = 1, 1, 3, 2

# torch's statistics leave this memory out. Bytes by device.
_mapped: Counter[torch.device] = Counter()
_peaks: Counter[torch.device] = Counter()


class Arena:
    """For tensors that are made and freed together, again and again."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device  # with its index
        self._range: _HostRange | _DeviceRange | None = None
        self._can_map = self._device.type == "cpu" or (self._device.type == "cuda" and torch.version.cuda is not None)

    def allocate(self, specs: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
        """`torch.empty` for each shape and dtype. Their memory is freed with the last of them.

        They lie where the same call put them before, unless a tensor of the previous call is still alive.
        """
        device, sizes = self._device, [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        *starts, total = accumulate((_round_up(size, _ALIGNMENT) for size in sizes), initial=0)
        if (memory := self._map(total) if total and self._can_map else None) is None:
            return [torch.empty(tuple(shape), dtype=dtype, device=device) for shape, dtype in specs]
        return [
            memory[start : start + size].view(dtype).view(tuple(shape)).detach()
            for start, size, (shape, dtype) in zip(starts, sizes, specs, strict=True)
        ]

    def _map(self, size: int) -> Tensor | None:
        """None if the driver refuses, as it does on some virtual GPUs."""
        try:
            if self._range is None or self._range.is_mapped() or self._range.size < size:
                self._range = _HostRange(size) if self._device.type == "cpu" else _DeviceRange(size, self._device)
            return self._range.map(size)
        except _DriverError as error:
            _log.warning("CUDA graphs may have to be captured again for each rollout, because %s", str(error))
            self._can_map = False
            return None


class _DriverError(RuntimeError):
    pass


def peak_with_arenas(device: torch.device) -> int:
    """The most that arenas and torch's tensors together took on this GPU, whenever an arena was allocated."""
    return _peaks[torch.empty(0, device=device).device]


class _HostRange:
    def __init__(self, size: int) -> None:
        self.size, self._pages = size, mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # not every system has them
            self._pages.madvise(mmap.MADV_HUGEPAGE)

    def map(self, size: int) -> Tensor:
        array = np.frombuffer(self._pages, np.uint8, size)
        self._unmap = weakref.finalize(array, self._pages.madvise, mmap.MADV_DONTNEED)
        self._unmap.atexit = False
        return torch.from_numpy(array)

    def is_mapped(self) -> bool:
        return self._unmap.alive


class _Properties(ctypes.Structure):
    """CUmemAllocationProp"""

    _fields_ = (
        ("type", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_type", ctypes.c_int),
        ("location_id", ctypes.c_int),
        ("win32_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_uint8 * 8),
    )


class _Mapping:
    """A tensor that is made from it keeps it alive."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}


class _DeviceRange:
    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._properties = device, _Properties(_PINNED, 0, _ON_DEVICE, device.index)
        granularity, address = ctypes.c_size_t(), ctypes.c_uint64()
        torch.cuda.synchronize(device)  # which starts the driver
        _call("cuMemGetAllocationGranularity", ctypes.byref(granularity), ctypes.byref(self._properties), 0)
        self._granularity, self.size, self._is_mapped = granularity.value, _round_up(size, granularity.value), False
        _call("cuMemAddressReserve", ctypes.byref(address), self.size, 0, 0, 0)
        self._address = address.value
        weakref.finalize(self, _call, "cuMemAddressFree", self._address, self.size).atexit = False

    def map(self, size: int) -> Tensor:
        device, size, handle = self._device, _round_up(size, self._granularity), ctypes.c_uint64()
        torch.cuda.synchronize(device)  # which gives this thread the driver's context
        torch.cuda.empty_cache()  # the driver cannot take what torch has set aside
        _call("cuMemCreate", ctypes.byref(handle), size, ctypes.byref(self._properties), 0)
        try:
            _call("cuMemMap", self._address, size, 0, handle.value, 0)
        finally:
            _call("cuMemRelease", handle.value)  # the memory lasts for as long as it is mapped
        mapping, self._is_mapped = _Mapping(self._address, size), True
        _mapped[device] += size
        weakref.finalize(mapping, self._unmap, size).atexit = False
        access = (ctypes.c_int * 3)(_ON_DEVICE, device.index, _READ_WRITE)  # CUmemAccessDesc
        _call("cuMemSetAccess", self._address, size, access, 1)
        _peaks[device] = max(_peaks[device], torch.cuda.memory_allocated(device) + _mapped[device])
        return torch.as_tensor(mapping, device=device)

    def is_mapped(self) -> bool:
        return self._is_mapped

    def _unmap(self, size: int) -> None:
        torch.cuda.synchronize(self._device)  # kernels may still be using it
        _call("cuMemUnmap", self._address, size)
        self._is_mapped = False
        _mapped[self._device] -= size


@cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    pointer, number, wide = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64
    driver.cuMemGetAllocationGranularity.argtypes = pointer, pointer, number
    driver.cuMemAddressReserve.argtypes = pointer, wide, wide, wide, wide
    driver.cuMemAddressFree.argtypes = driver.cuMemUnmap.argtypes = wide, wide
    driver.cuMemCreate.argtypes = pointer, wide, pointer, wide
    driver.cuMemMap.argtypes = wide, wide, wide, wide, wide
    driver.cuMemRelease.argtypes = (wide,)
    driver.cuMemSetAccess.argtypes = wide, wide, pointer, wide
    return driver


def _call(name: str, *arguments: object) -> None:
    if (status := getattr(_driver(), name)(*arguments)) == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {name}")
    if status:
        raise _DriverError(f"the CUDA driver's {name} failed with error {status}")


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
