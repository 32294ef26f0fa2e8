"""The losses' row steps as compiled code. Each fills the same `sums` [kinds, n, 1] as its counterpart in torch.

In torch a row step is up to twenty passes over the logits, and here it is three. `row_steps.cpp` includes nothing of
torch's, so it compiles in about a second, once for a machine.
"""

import ctypes
import hashlib
import logging
import math
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.internals import has_dispatch_mode
from posttrain_kernels.logits import ROW_ALIGNMENT, Logits

# Smaller jobs gain too little to wait for a compiler. Only sizes decide, so that the same input gives the same bits.
LEAST_LOGITS = 1 << 20

_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off"]
_VECTOR_FLAGS = {"AVX512": ["-mavx512f", "-mavx512dq"], "AVX2": ["-mavx2"]}


class _Rows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))


class _Logits(ctypes.Structure):
    _fields_ = (("products", _Rows), ("bias", ctypes.c_void_p), ("gain", ctypes.c_float))


class _Work(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int64) for name in ("rows", "vocab", "threads")), ("scratch", _Rows), ("sums", _Rows))


def takes(*sides: Logits) -> bool:
    products = sides[0].products
    suits = products.is_cpu and products.dtype == torch.float32 and products.numel() >= LEAST_LOGITS
    return suits and all(side.softcap is None for side in sides) and not has_dispatch_mode() and library() is not None


def kl(student: Logits, teacher: Logits, grad: Tensor | None, sums: Tensor, reverse: bool, mixed: bool) -> None:
    _run("kl", sums, student, _logits(teacher), _rows(grad), reverse, mixed)


def jsd(student: Logits, teacher: Logits, grad: Tensor | None, sums: Tensor, beta: float) -> None:
    _run("jsd", sums, student, _logits(teacher), _rows(grad), ctypes.c_double(beta))


def mix(
    teacher: Logits, into: Tensor, rows: Tensor | None, shares: Tensor, sums: Tensor, reverse: bool, overwrite: bool
) -> None:
    _run("mix", sums, teacher, _rows(into), _address(rows, torch.int64), _address(shares), reverse, overwrite)


def softmax(logits: Logits, sums: Tensor, write_masses: bool) -> None:
    _run("softmax", sums, logits, write_masses)


def _run(name: str, sums: Tensor, logits: Logits, *arguments: Any) -> None:
    rows, vocab = logits.products.shape
    # The workspace reserves a sixteenth for scratch.
    threads = max(1, min(torch.get_num_threads(), rows // 32))
    scratch = sums.new_empty((2 * threads, math.ceil(vocab / ROW_ALIGNMENT) * ROW_ALIGNMENT))
    work = _Work(rows, vocab, threads, _rows(scratch), _rows(sums.squeeze(2)))
    getattr(library(), name)(work, _logits(logits), *arguments)


def _logits(logits: Logits) -> _Logits:
    return _Logits(_rows(logits.products), _address(logits.bias), logits.scale / (logits.temperature * math.log(2)))


def _rows(matrix: Tensor | None) -> _Rows:
    return _Rows() if matrix is None else _Rows(_address(matrix), matrix.stride(0))


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> ctypes.c_void_p:
    assert tensor is None or (tensor.dtype == dtype and (tensor.stride(-1) == 1 or tensor.shape[-1] == 1))
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


@cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built or loaded."""
    vectors = _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    command = [os.environ.get("CXX", "c++"), *_FLAGS, *vectors]
    key = hashlib.sha256(repr((command, platform.machine(), platform.libc_ver(), _SOURCE.read_bytes())).encode())
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "posttrain"
        path = folder / f"row_steps-{key.hexdigest()[:16]}.so"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as building:  # other ranks may be building it too
                built = Path(building, path.name)
                subprocess.run([*command, _SOURCE, "-o", built], check=True, capture_output=True)
                built.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        logging.getLogger(__name__).info("the fused losses use torch's operators, which are slower: %s", error)
        return None
