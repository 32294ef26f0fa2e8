import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton

from posttrain import addresses
from posttrain.addresses import Arena

MIB = 1 << 20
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


def test_the_driver_is_called_as_its_header_says(tmp_path, monkeypatch):
    include, library = Path(triton.__file__).parent / "backends/nvidia/include", tmp_path / "driver.so"
    if not (shutil.which("cc") and (include / "cuda.h").exists()):
        pytest.skip("needs a C compiler and cuda.h")
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", library], check=True)
    driver, arena, device = ctypes.CDLL(library), Arena(torch.device("cpu")), torch.device("cuda", 3)

    def as_tensor(mapping, device):
        interface = mapping.__cuda_array_interface__ | {"version": 3}
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=mapping)))

    def held():
        return [ctypes.c_longlong.in_dll(driver, name).value // MIB for name in ("reserved", "created", "mapped")]

    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(addresses, "_driver", addresses._driver.__wrapped__)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    for name in ("synchronize", "empty_cache", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)
    arena._device = device
    check_addresses_return_unless_in_use(arena)
    tensors = arena.allocate(SPECS)
    assert held() == [4, 0, 4]
    del tensors
    with pytest.raises(torch.OutOfMemoryError):
        arena.allocate([((5 << 30,), torch.uint8)])
    del arena
    assert held() == [0, 0, 0]
