"""A safetensors checkpoint where it lies (a folder, the hub, or an fsspec URL), read by byte ranges."""

import hashlib
import json
import math
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor
from transformers.utils import cached_file

from posttrain.memory import allocate
from posttrain.models.errors import explained

_ALIGNMENT = 64
_LARGEST_HEADER = 100_000_000  # the format's own limit
_SAMPLED_TENSORS = 64
_LARGEST_READ = 64 << 20
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class StoredTensor(NamedTuple):
    path: str
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint:
    """Opening one reads only headers, and proves that every file is there and whole.

    `local_files` is where transformers finds the config and the tokenizer. For a PEFT adapter, `adapter_config` is
    its config and the tensors are the adapter's.
    """

    def __init__(self, source: str | Path, storage_options: Mapping[str, Any] | None = None) -> None:
        self.source = self.local_files = str(source)
        self._fs, self._root = LocalFileSystem(), ""
        self.tensors: dict[str, StoredTensor] = {}
        self._versions: dict[str, str] = {}
        with explained("a model", source, Exception):  # every storage library has its own errors
            self._locate(storage_options or {})
            self.adapter_config = self.read_json("adapter_config.json")
            for path in self._weight_files():
                self._versions[path] = self._version(path)
                self.tensors |= self._read_header(path)
        self.fingerprint = hashlib.sha256(json.dumps(self._versions).encode()).hexdigest()

    @property
    def address(self) -> str:
        """The source, in a form that holds from any working directory."""
        return self.source if "://" in self.source else self.local_files

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def read_json(self, name: str) -> Any:
        """None where there is no such file."""
        path = self._find(name)
        return None if path is None else json.loads(self._fs.cat_file(path))

    def content_digest(self) -> str:
        """Tells checkpoints apart wherever they lie, from their layout and a sample of their bytes."""
        names = sorted(self.tensors)
        digest = hashlib.sha256(str([(name, *self.tensors[name][2:]) for name in names]).encode())
        for name in random.Random(0).sample(names, min(len(names), _SAMPLED_TENSORS)):
            stored = self.tensors[name]
            if stored.nbytes:
                start = stored.start + stored.nbytes // 2
                digest.update(
                    self._fs.cat_file(stored.path, start=start, end=min(start + 4096, stored.start + stored.nbytes))
                )
        return digest.hexdigest()

    def span(self, names: Sequence[str]) -> int:
        """The length of the byte string that holds these tensors, each aligned."""
        return sum(aligned(self.tensors[name].nbytes) for name in names)

    def read(self, names: Sequence[str], share: int = 0, shares: int = 1, pinned: bool = False) -> tuple[Tensor, int]:
        """One of `shares` equal pieces of that byte string, and the number of bytes read from storage."""
        size = aligned(-(-self.span(names) // shares))
        cpu = torch.device("cpu")
        piece = (
            torch.empty(size, dtype=torch.uint8, pin_memory=True)
            if pinned
            else allocate((size,), torch.uint8, cpu, returnable=True)
        )
        total = 0
        for path, ranges in self._ranges(names, share * size, size).items():
            with self._fs.open(path, "rb", cache_type="none") as file:
                for start, offset, length in ranges:
                    file.seek(start)
                    for part in piece[offset : offset + length].split(_LARGEST_READ):
                        if file.readinto(memoryview(part.numpy())) != len(part):
                            raise OSError(f"{path} has changed since it was opened: it is truncated")
                    total += length
            if self._version(path) != self._versions[path]:  # asked afterwards, so that no change can slip between
                raise OSError(f"{path} has changed since it was opened")
        return piece, total

    def unpack(self, names: Sequence[str], data: Tensor) -> dict[str, Tensor]:
        """Views of the tensors in their whole byte string."""
        return {
            name: data[offset : offset + stored.nbytes].view(stored.dtype).view(stored.shape)
            for name, stored, offset in self._layout(names)
        }

    def _layout(self, names: Sequence[str]) -> Iterator[tuple[str, StoredTensor, int]]:
        offset = 0
        for name in sorted(names, key=lambda name: self.tensors[name][:2]):
            yield name, self.tensors[name], offset
            offset += aligned(self.tensors[name].nbytes)

    def _ranges(self, names: Sequence[str], first: int, size: int) -> dict[str, list[list[int]]]:
        """By file: [start in the file, offset in the piece, length], with neighbours joined into one request."""
        files: dict[str, list[list[int]]] = {}
        for _, stored, offset in self._layout(names):
            low, high = max(offset, first), min(offset + stored.nbytes, first + size)
            if low < high:
                ranges, start = files.setdefault(stored.path, []), stored.start + low - offset
                if ranges and (start, low - first) == (ranges[-1][0] + ranges[-1][2], ranges[-1][1] + ranges[-1][2]):
                    ranges[-1][2] += high - low
                else:
                    ranges.append([start, low - first, high - low])
        return files

    def _locate(self, storage_options: Mapping[str, Any]) -> None:
        if "://" in self.source:
            self._fs, self._root = fsspec.core.url_to_fs(self.source, **storage_options)
            self._copies = tempfile.TemporaryDirectory(prefix="posttrain-")
            self.local_files = self._copies.name
            self._fs.invalidate_cache(self._root)
            for path in self._fs.ls(self._root, detail=False):
                if path.endswith(_SMALL_FILES):
                    Path(self.local_files, Path(path).name).write_bytes(self._fs.cat_file(path))
        elif (folder := Path(self.source).expanduser()).is_dir():
            self._root = self.local_files = str(folder.resolve())
        elif folder.exists() or self.source.startswith((".", "/", "~")) or self.source.count("/") > 1:
            raise ValueError("there is no such folder")

    def _find(self, name: str) -> str | None:
        if not self._root:
            return cached_file(self.source, name, _raise_exceptions_for_missing_entries=False)
        path = f"{self._root.rstrip('/')}/{name}"
        return path if self._fs.isfile(path) else None

    def _weight_files(self) -> list[str]:
        stem = "model" if self.adapter_config is None else "adapter_model"
        if single := self._find(f"{stem}.safetensors"):
            return [single]
        if not (index := self.read_json(f"{stem}.safetensors.index.json")):
            if not self._root and not self.has("config.json"):
                raise ValueError("there is no such folder, and the hub has no such model")
            raise ValueError(f"there is no {stem}.safetensors, and weights in pickles are never loaded")
        paths = []
        for name in sorted(set(index["weight_map"].values())):
            if Path(name).name != name or not (path := self._find(name)):
                raise ValueError(f"the index names {name}, which is missing")
            paths.append(path)
        return paths

    def _read_header(self, path: str) -> dict[str, StoredTensor]:
        size, name = self._fs.size(path), Path(path).name
        length = int.from_bytes(self._fs.cat_file(path, start=0, end=8), "little") if size >= 8 else size
        if length > min(size - 8, _LARGEST_HEADER):
            raise ValueError(f"{name} is truncated, or is not a safetensors file")
        tensors = {}
        for key, entry in json.loads(self._fs.cat_file(path, start=8, end=8 + length)).items():
            if key != "__metadata__":
                if entry["dtype"] not in _DTYPES:
                    raise ValueError(f"{key} in {name} has the unsupported dtype {entry['dtype']}")
                start, stop = (8 + length + offset for offset in entry["data_offsets"])
                tensors[key] = StoredTensor(path, start, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
                if stop > size:
                    raise ValueError(f"{name} is truncated: it has {size} bytes, and {key} ends at {stop}")
                if stop - start != tensors[key].nbytes:
                    raise ValueError(f"{name} is damaged: the size of {key} does not match its shape")
        return tensors

    def _version(self, path: str) -> str:
        self._fs.invalidate_cache(path)
        info = self._fs.info(path)
        return str([info.get(key) for key in ("size", "mtime", "ETag", "etag", "generation", "blob_id")])


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
