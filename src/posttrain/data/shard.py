"""The shard format: an Arrow IPC file with one row for each sample. docs/data.md specifies it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from posttrain.data.sample import Sample

VERSION = 1
SUFFIX = ".arrow"
FIELD_PREFIX = "fields/"
LIGHT_COLUMNS = pa.schema(
    {
        "id": pa.large_string(),
        "length": pa.int64(),
        "trained_tokens": pa.int64(),
        "teachers": pa.map_(pa.string(), pa.float64()),
        "group": pa.large_string(),
        "reward": pa.float64(),
        "policy_version": pa.int64(),
        "metadata": pa.large_string(),
    }
)
_VERSION_KEY = b"posttrain.samples.version"


class Kind(NamedTuple):
    """What a heavy column holds for each token."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, data: Tensor, tokens: int) -> Tensor:
        if not self.width * tokens:
            return data.new_empty((tokens, *self.shape), dtype=self.dtype)
        if data.storage_offset() % self.dtype.itemsize:  # Arrow aligns to 8 bytes, and complex128 takes 16
            data = data.clone()
        return data.view(self.dtype).view(tokens, *self.shape)


class Layout(NamedTuple):
    """Token t of a heavy column starts at byte `offsets[name] + t * kinds[name].width` of the file."""

    samples: int
    size: int
    kinds: Mapping[str, Kind]
    offsets: Mapping[str, int]


def write(
    file: Any, rows: Sequence[Mapping[str, Any]], kinds: Mapping[str, Kind], data: Mapping[str, bytearray]
) -> None:
    batch = pa.RecordBatch.from_pylist(rows, LIGHT_COLUMNS)
    starts = np.concatenate([[0], batch["length"].to_numpy().cumsum()])
    for name, kind in kinds.items():
        description = {"dtype": str(kind.dtype).removeprefix("torch."), "shape": json.dumps(kind.shape)}
        buffers = [None, pa.py_buffer(starts * kind.width), pa.py_buffer(data[name])]
        column = pa.Array.from_buffers(pa.large_binary(), len(rows), buffers)
        batch = batch.append_column(pa.field(name, column.type, metadata=description), column)
    batch = batch.replace_schema_metadata({_VERSION_KEY: str(VERSION)})
    with pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def read_light(path: Path) -> pa.RecordBatch:
    """The light columns, then the shard's name and each sample's first token in it. No heavy page is touched."""
    with _opened(path) as (batch, _):
        light = batch.select(LIGHT_COLUMNS.names).replace_schema_metadata(None)
        light.validate(full=True)
        light = light.take(np.arange(len(light)))  # a copy, so that the mapping ends here
        lengths = light["length"].to_numpy()
        light = light.append_column("shard", pa.repeat(path.stem, len(light)))
        return light.append_column("start", pa.array(lengths.cumsum() - lengths))


@lru_cache(maxsize=1 << 14)  # a shard never changes, and its name is never used again
def read_layout(path: Path) -> Layout:
    kinds, offsets = {}, {}
    with _opened(path) as (batch, file):
        tokens = int(batch["length"].to_numpy().sum())
        for field in batch.schema:
            if field.name in ("token_ids", "loss_mask") or field.name.startswith(FIELD_PREFIX):
                dtype = vars(torch)[field.metadata[b"dtype"].decode()]
                kinds[field.name] = kind = Kind(dtype, tuple(json.loads(field.metadata[b"shape"])))
                data = batch[field.name].buffers()[2]
                offsets[field.name] = offset = data.address - file.address if tokens * kind.width else 0
                if not (tokens * kind.width <= data.size and 0 <= offset <= file.size - data.size):
                    raise ValueError(f"{path} is damaged or compressed: {field.name} does not lie in it whole")
        return Layout(len(batch), file.size, kinds, offsets)


def to_samples(rows: pa.Table, tensors: Sequence[Mapping[str, Tensor]]) -> list[Sample]:
    """Joins rows of metadata with their heavy columns."""
    names = ("id", "teachers", "group", "reward", "policy_version", "metadata")
    return [
        Sample(
            id,
            heavy["token_ids"],
            heavy["loss_mask"],
            fields_of(heavy),
            dict(teachers),
            group,
            reward,
            policy_version,
            json.loads(metadata) if metadata else {},
        )
        for heavy, id, teachers, group, reward, policy_version, metadata in zip(
            tensors, *(rows[name].to_pylist() for name in names), strict=True
        )
    ]


def fields_of(heavy: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(FIELD_PREFIX): each for name, each in heavy.items() if name.startswith(FIELD_PREFIX)}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[pa.RecordBatch, pa.Buffer]]:
    with pa.memory_map(str(path)) as mapping:
        file = mapping.read_buffer()
    try:
        reader = pa.ipc.open_file(file)
        version = (reader.schema.metadata or {}).get(_VERSION_KEY)
        if version is None:
            raise ValueError(f"{path} is not a shard of a sample store")
        if version != str(VERSION).encode():
            raise ValueError(f"{path} has format version {version.decode()}, and this release reads {VERSION}")
        yield reader.get_batch(0), file
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
