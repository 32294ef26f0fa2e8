import ctypes
import mmap
import re
import struct
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from posttrain import addresses
from posttrain.addresses import Arena

MIB, HANDLE = 1 << 20, 1 << 40
SPECS = [((3, 5), torch.bfloat16), ((), torch.float64), ((0, 4), torch.int32), ((3 * MIB,), torch.uint8)]


def places(tensors):
    return [tensor.data_ptr() for tensor in tensors if tensor.numel()]


def check_addresses_return_unless_in_use(arena):
    tensors = arena.allocate(SPECS)
    assert [(tensor.shape, tensor.dtype) for tensor in tensors] == SPECS
    assert [tensor.fill_(index).sum().item() for index, tensor in enumerate(tensors[:2])] == [0, 1]
    first = places(tensors)
    del tensors
    view = (tensors := arena.allocate(SPECS))[3][5:].fill_(7)
    assert places(tensors) == first
    del tensors
    others = [tensor.zero_() for tensor in arena.allocate(SPECS)]
    assert not set(places(others)) & set(first) and (view == 7).all()


def test_addresses_return_unless_they_are_in_use(hardware):
    check_addresses_return_unless_in_use(Arena(hardware))


def test_a_cpu_gets_its_pages_back():
    arena = Arena(torch.device("cpu"))
    arena.allocate(SPECS)[3].fill_(1)
    assert not arena.allocate(SPECS)[3].any()


@pytest.mark.gpu
def test_a_gpu_gets_its_memory_back():
    arena = Arena(torch.device("cuda"))
    tensors = arena.allocate([((1 << 32,), torch.uint8)])
    held = torch.cuda.mem_get_info()[0]
    del tensors
    assert torch.cuda.mem_get_info()[0] - held > 1 << 31  # other tests share the device


class FakeDriver:
    """The driver's virtual memory calls on the host's, for device 3, with the signatures and constants of cuda.h."""

    def __init__(self, header):
        self.held, self._ranges, self._header = Counter(), {}, header
        for name in [name for name in dir(self) if name.startswith("cu")]:
            parameters = re.search(rf"CUDAAPI {name}\((.*)\);", header)[1].split(",")
            is_narrow = [re.search(r"_flags ", parameter) for parameter in parameters]
            prototype = ctypes.CFUNCTYPE(ctypes.c_int, *(ctypes.c_int if n else ctypes.c_uint64 for n in is_narrow))
            setattr(self, name, prototype(getattr(self, name)))

    def _constant(self, name):
        return int(re.search(rf"\b{name}\s*= (\w+)", self._header)[1], 0)

    def _status(self, is_valid):
        return self._constant("CUDA_SUCCESS" if is_valid else "CUDA_ERROR_INVALID_VALUE")

    def _is_plain(self, properties):
        kind, place = self._constant("CU_MEM_ALLOCATION_TYPE_PINNED"), self._constant("CU_MEM_LOCATION_TYPE_DEVICE")
        return struct.unpack("iiiiPQ", ctypes.string_at(properties, 32)) == (kind, 0, place, 3, 0, 0)

    def cuMemGetAllocationGranularity(self, step, properties, option):
        ctypes.c_uint64.from_address(step).value = 2 * MIB
        return self._status(self._is_plain(properties) and option == self._constant("CU_MEM_ALLOC_GRANULARITY_MINIMUM"))

    def cuMemAddressReserve(self, address, size, *zeros):
        pages = np.frombuffer(mmap.mmap(-1, min(size, 4 * MIB)), np.uint8)
        self._ranges[pages.ctypes.data], ctypes.c_uint64.from_address(address).value = pages, pages.ctypes.data
        self.held["reserved"] += size
        return self._status(not size % (2 * MIB) and not any(zeros))

    def cuMemAddressFree(self, address, size):
        self.held["reserved"] -= size
        return self._status(self._ranges.pop(address, None) is not None)

    def cuMemCreate(self, handle, size, properties, flags):
        if size > 4 * MIB:
            return self._constant("CUDA_ERROR_OUT_OF_MEMORY")
        ctypes.c_uint64.from_address(handle).value = HANDLE + size
        self.held["created"] += size
        return self._status(self._is_plain(properties) and not size % (2 * MIB) and not flags)

    def cuMemRelease(self, handle):
        self.held["created"] -= handle - HANDLE
        return 0

    def cuMemMap(self, address, size, offset, handle, flags):
        self.held["mapped"] += size
        return self._status(address in self._ranges and handle == HANDLE + size and not offset and not flags)

    def cuMemSetAccess(self, address, size, access, count):
        wanted = self._constant("CU_MEM_LOCATION_TYPE_DEVICE"), 3, self._constant("CU_MEM_ACCESS_FLAGS_PROT_READWRITE")
        return self._status(struct.unpack("iii", ctypes.string_at(access, 12)) == wanted and count == 1)

    def cuMemUnmap(self, address, size):
        self.held["mapped"] -= size
        return self._status(address in self._ranges)


@pytest.fixture
def on_fake_driver(monkeypatch):
    """The driver, a maker of arenas on it, and a function that gives the MiB which are reserved, created and mapped."""
    if not (header := Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").exists():
        pytest.skip("needs Triton's copy of cuda.h")
    driver = FakeDriver(header.read_text())

    def make_arena():
        arena = Arena(torch.device("cpu"))
        arena._device = torch.device("cuda", 3)
        return arena

    def as_tensor(mapping, device):
        interface = mapping.__cuda_array_interface__ | {"version": 3}
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=mapping)))

    def held():
        return [driver.held[name] // MIB for name in ("reserved", "created", "mapped")]

    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(addresses, "_driver", addresses._driver.__wrapped__)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    for name in ("synchronize", "empty_cache", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    return driver, make_arena, held


def test_the_driver_is_called_as_its_header_says(on_fake_driver):
    _, make_arena, held = on_fake_driver
    arena = make_arena()
    check_addresses_return_unless_in_use(arena)
    tensors = arena.allocate(SPECS)
    assert held() == [4, 0, 4]
    del tensors
    with pytest.raises(torch.OutOfMemoryError):
        arena.allocate([((5 << 30,), torch.uint8)])
    del arena
    assert held() == [0, 0, 0]


@pytest.mark.parametrize("call", ["cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"])
def test_torch_allocates_where_the_driver_refuses(call, on_fake_driver, monkeypatch, caplog):
    (driver, make_arena, held), empty = on_fake_driver, torch.empty
    arena = make_arena()
    setattr(driver, call, lambda *_: driver._constant("CUDA_ERROR_NOT_SUPPORTED"))
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: empty(shape, dtype=dtype))
    for _ in range(2):
        assert [(tensor.shape, tensor.dtype) for tensor in arena.allocate(SPECS)] == SPECS
    assert caplog.text.count(f"{call} failed with error 801") == 1
    del arena
    assert held() == [0, 0, 0]
