"""A safetensors checkpoint where it lies (a folder, the hub, or an fsspec URL), read by byte ranges."""

import hashlib
import json
import math
import random
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import list_repo_files
from torch import Tensor

from posttrain.internals import cached_file_or_none
from posttrain.memory import allocate

_ALIGNMENT = 64
_LARGEST_HEADER = 100_000_000  # the format's own limit
_SAMPLED_TENSORS = 64
_LARGEST_READ = 64 << 20
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
# org/name@revision/subfolder, as the hub's own file system spells it
_HUB_SOURCE = re.compile(r"(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<subfolder>[^@]*?))?/?")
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


class Encoded(NamedTuple):
    """A weight whose values `decode` makes, in a given dtype, from the tensors stored as `sources`."""

    sources: tuple[str, ...]
    shape: tuple[int, ...]
    decode: Callable[[list[Tensor], torch.dtype], Tensor]


@contextmanager
def explained(what: str, source: str | Path, *also: type[Exception]) -> Iterator[None]:
    """Turn an OSError, a ValueError or any of `also` into a ValueError that names the source."""
    kinds: tuple[type[Exception], ...] = (OSError, ValueError, *also)
    try:
        yield
    except kinds as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if isinstance(error, FileNotFoundError | KeyError):
            reason = f"not found: {reason}"
        raise ValueError(f"cannot load {what} from {source}: {reason}") from error


class Checkpoint:
    """Opening one reads only headers, and proves that every file is there and whole.

    `stored` is what the files hold, and `tensors` what reading gives: they differ after `decode_on_read`.
    `local_files` and `hub_options` tell transformers where the config and the tokenizer are. For a PEFT adapter,
    `adapter_config` is its config and the tensors are the adapter's.
    """

    def __init__(self, source: str | Path, storage_options: Mapping[str, Any] | None = None) -> None:
        self.source = self.local_files = str(source)
        self._fs, self._root = LocalFileSystem(), ""
        self.hub_options: dict[str, str] = {}
        self.stored: dict[str, StoredTensor] = {}
        self.encoded: dict[str, Encoded] = {}
        self.resized_from: int | None = None  # the rows of its embedding and head, if an adapter changed their number
        self._versions: dict[str, str] = {}
        with explained("a model", source, Exception):  # every storage library has its own errors
            self._locate(storage_options or {})
            self.adapter_config = self.read_json("adapter_config.json")
            for path in self._weight_files():
                self._versions[path] = self._version(path)
                self.stored |= self._read_header(path)
        self.tensors = self.stored
        self.fingerprint = hashlib.sha256(json.dumps(self._versions).encode()).hexdigest()

    @property
    def address(self) -> str:
        """The source, in a form that holds from any working directory."""
        return self.source if "://" in self.source or not self._root else self.local_files

    @property
    def hub_name(self) -> str | None:
        """org/name, if it is on the hub."""
        return None if self._root else self.local_files

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def file_names(self) -> list[str]:
        """Of every kind, relative to the model's folder, down to one level of subfolders."""
        filesystem, root = self._fs, self._root
        if not root:
            subfolder = self.hub_options.get("subfolder", "")
            try:
                paths = map(Path, list_repo_files(self.local_files, revision=self.hub_options.get("revision")))
                inside = [path.relative_to(subfolder) for path in paths if path.is_relative_to(subfolder)]
                return sorted(name.as_posix() for name in inside if len(name.parts) <= 2)
            except Exception as error:  # which kinds a lost connection raises depends on the hub library's release
                warnings.warn(f"only the cached files of {self.source} are known: {error}", stacklevel=2)
                root = str(Path(next(iter(self._versions))).parent)
        root = root.rstrip("/") + "/"
        names = (path.removeprefix(root) for path in filesystem.find(root, maxdepth=2) if filesystem.isfile(path))
        return sorted(name for name in names if not name.startswith("/") and ".." not in name.split("/"))

    def read_bytes(self, name: str) -> bytes | None:
        """None where there is no such file."""
        path = self._find(name)
        return None if path is None else self._fs.cat_file(path)

    def read_text(self, name: str) -> str | None:
        content = self.read_bytes(name)
        return None if content is None else content.decode()

    def read_json(self, name: str) -> Any:
        content = self.read_bytes(name)
        return None if content is None else json.loads(content)

    def decode_on_read(self, weights: Mapping[str, Encoded], hidden: Collection[str]) -> None:
        """These weights take the place of their sources in `tensors`, so that none can be read without the others."""
        self.encoded = dict(weights)
        gone = {*hidden, *self._stored_names(list(weights))}
        self.tensors = {name: tensor for name, tensor in self.stored.items() if name not in gone}
        for name, weight in weights.items():
            self.tensors[name] = self.stored[weight.sources[0]]._replace(dtype=torch.bfloat16, shape=weight.shape)

    def meta_tensors(self) -> dict[str, Tensor]:
        return {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in self.tensors.items()
        }

    def content_digest(self) -> str:
        """Tells checkpoints apart wherever they lie, from their layout and a sample of their bytes."""
        names = sorted(self.stored)
        digest = hashlib.sha256(str([(name, *self.stored[name][2:]) for name in names]).encode())
        for name in random.Random(0).sample(names, min(len(names), _SAMPLED_TENSORS)):
            stored = self.stored[name]
            if stored.nbytes:
                start = stored.start + stored.nbytes // 2
                digest.update(
                    self._fs.cat_file(stored.path, start=start, end=min(start + 4096, stored.start + stored.nbytes))
                )
        return digest.hexdigest()

    def span(self, names: Sequence[str]) -> int:
        """The length of the byte string that holds these tensors, each aligned."""
        return sum(aligned(self.stored[name].nbytes) for name in self._stored_names(names))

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

    def unpack(self, names: Sequence[str], data: Tensor) -> Callable[[str, torch.dtype], Tensor]:
        """Gives each tensor from their whole byte string: as a view, or if it is encoded, decoded into the dtype."""
        views = {
            name: data[offset : offset + stored.nbytes].view(stored.dtype).view(stored.shape)
            for name, stored, offset in self._layout(names)
        }

        def tensor(name: str, dtype: torch.dtype) -> Tensor:
            if (weight := self.encoded.get(name)) is None:
                return views[name]
            return weight.decode([views[source] for source in weight.sources], dtype)

        return tensor

    def load(self, names: Sequence[str]) -> dict[str, Tensor]:
        """On the host, in the dtypes that `tensors` states."""
        tensor = self.unpack(names, self.read(names)[0])
        return {name: tensor(name, self.tensors[name].dtype) for name in names}

    def _stored_names(self, names: Sequence[str]) -> list[str]:
        return [key for name in names for key in (self.encoded[name].sources if name in self.encoded else [name])]

    def _layout(self, names: Sequence[str]) -> Iterator[tuple[str, StoredTensor, int]]:
        offset = 0
        for name in sorted(self._stored_names(names), key=lambda name: self.stored[name][:2]):
            yield name, self.stored[name], offset
            offset += aligned(self.stored[name].nbytes)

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
            for name in self.file_names():
                if name.endswith(".jinja" if "/" in name else _SMALL_FILES):  # named chat templates have a folder
                    copy = Path(self.local_files, name)
                    copy.parent.mkdir(exist_ok=True)
                    copy.write_bytes(self.read_bytes(name) or b"")
        elif (folder := Path(self.source).expanduser()).is_dir():
            self._root = self.local_files = str(folder.resolve())
        elif folder.exists() or _is_spelt_as_path(self.source):
            raise ValueError("there is no such folder")
        elif match := _HUB_SOURCE.fullmatch(self.source):
            self.local_files = match["repo"]
            self.hub_options = {key: unquote(match[key]) for key in ("revision", "subfolder") if match[key]}
        else:
            raise ValueError("there is no such folder, and a model on the hub is spelt org/name@revision/subfolder")

    def _find(self, name: str) -> str | None:
        if not self._root:
            return cached_file_or_none(self.local_files, name, **self.hub_options)
        path = f"{self._root.rstrip('/')}/{name}"
        return path if self._fs.isfile(path) else None

    def _weight_files(self) -> list[str]:
        stem = "model" if self.adapter_config is None else "adapter_model"
        if single := self._find(f"{stem}.safetensors"):
            return [single]
        if not (index := self.read_json(f"{stem}.safetensors.index.json")):
            if not self._root and not self.has("config.json"):
                raise ValueError("there is no such folder, and the hub has no such model")
            if self.has("run.json") or self.has("state.json"):
                raise ValueError("it is a run or a run's checkpoint; `posttrain export` makes a model of it")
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


def _is_spelt_as_path(source: str) -> bool:
    """A mistyped path is not sent to the hub."""
    parts = Path(source).parts
    return source.startswith((".", "/", "~")) or (len(parts) > 2 and Path(parts[0]).is_dir())


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
