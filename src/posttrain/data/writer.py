"""Appends samples to a store. Writers share nothing but the folder, so any number may run at once."""

import fcntl
import json
import math
import operator
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from posttrain.data import shard
from posttrain.data.packing import check_count
from posttrain.data.sample import Sample
from posttrain.data.shard import Kind
from posttrain.disk import sync_path

_PARTIAL = ".partial"
_ROW_BYTES = 512  # roughly what a sample's metadata takes while it waits


@dataclass
class _Pending:
    rows: list[dict[str, Any]]
    data: dict[str, bytearray]


class Writer:
    """Holds up to `shard_bytes` of samples, then publishes them. Use one writer in each thread or process.

    With `durable`, a published shard survives a power cut; without, only the death of the process.
    """

    def __init__(self, folder: Path, shard_bytes: int, durable: bool) -> None:
        check_count("shard_bytes", shard_bytes)
        self._folder, self._shard_bytes, self._durable = folder, shard_bytes, durable
        self._pending: dict[tuple[tuple[str, Kind], ...], _Pending] = {}  # a shard's samples have the same fields
        self._held = 0
        folder.mkdir(parents=True, exist_ok=True)
        # Writers share the lock while they write, so whoever holds it alone sees only the leavings of dead ones.
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for leftover in folder.glob(f".*{_PARTIAL}"):
                leftover.unlink()

    def append(self, sample: Sample) -> None:
        """Copies the sample. One that is refused leaves the writer as it was."""
        try:
            tensors = _heavy_columns(sample)
            row = _light_columns(sample, tensors["loss_mask"])
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"sample {sample.id!r}: {error}") from error
        kinds = tuple((name, Kind(each.dtype, tuple(each.shape[1:]))) for name, each in tensors.items())
        data = {name: _as_bytes(tensor) for name, tensor in tensors.items()}
        if kinds not in self._pending:
            self._pending[kinds] = _Pending([], {name: bytearray() for name in tensors})
        pending = self._pending[kinds]
        pending.rows.append(row)
        for name, piece in data.items():
            try:
                pending.data[name] += piece
            except BufferError:  # the traceback of a failed flush still views the buffer, which therefore cannot grow
                pending.data[name] = pending.data[name] + piece
        self._held += sum(map(len, data.values())) + _ROW_BYTES + len(row["metadata"] or "")
        if self._held >= self._shard_bytes:
            self.flush()

    def flush(self) -> None:
        """Publish what has been appended. If that fails, as on a full disk, the samples stay for another try."""
        for kinds in list(self._pending):
            self._publish(dict(kinds), self._pending[kinds])
            del self._pending[kinds]
        self._held = 0
        if self._durable:
            sync_path(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def _publish(self, kinds: dict[str, Kind], pending: _Pending) -> None:
        name = f"{time.time_ns():016x}{secrets.token_hex(4)}"
        partial = self._folder / f".{name}{_PARTIAL}"
        with self._locked(fcntl.LOCK_SH):
            try:
                with partial.open("xb") as file:
                    shard.write(file, pending.rows, kinds, pending.data)
                    if self._durable:
                        file.flush()
                        os.fsync(file.fileno())
                partial.rename(self._folder / f"{name}{shard.SUFFIX}")
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        with (self._folder / ".lock").open("a+b") as lock:
            fcntl.flock(lock, mode)
            yield


def _heavy_columns(sample: Sample) -> dict[str, Tensor]:
    ids, mask = sample.token_ids.cpu(), sample.loss_mask.cpu()
    if not len(sample):
        raise ValueError("it has no tokens")
    if ids.numpy().min() < 0 or int(ids.numpy().max()) >= 1 << 31:
        raise ValueError("token ids must lie between 0 and 2**31 - 1")
    if mask.numpy()[0]:
        raise ValueError("its first token is marked as trained, but nothing comes before it to predict it")
    fields = {shard.FIELD_PREFIX + _text("a field's name", name): each for name, each in sample.fields.items()}
    return {"token_ids": ids.to(torch.int32), "loss_mask": mask} | dict(sorted(fields.items()))


def _light_columns(sample: Sample, mask: Tensor) -> dict[str, Any]:
    """Checked here, because a value that Arrow refused would take its whole shard with it."""
    teachers = sorted((_text("a teacher's name", name), float(weight)) for name, weight in sample.teachers.items())
    if not all(math.isfinite(weight) for _, weight in teachers):
        raise ValueError(f"teachers' weights must be finite, got {dict(teachers)}")
    metadata = {_text("a metadata key", key): value for key, value in sample.metadata.items()}
    version = sample.policy_version
    return {
        "id": _text("id", sample.id),
        "length": len(sample),
        "trained_tokens": np.count_nonzero(mask.numpy()),
        "teachers": teachers,
        "group": None if sample.group is None else _text("group", sample.group),
        "reward": None if sample.reward is None else float(sample.reward),
        "policy_version": None if version is None else np.int64(operator.index(version)),
        "metadata": json.dumps(metadata, default=_plain) if metadata else None,
    }


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be a string, got {value!r}")
    value.encode()  # refuses lone surrogates
    return value


def _plain(value: object) -> object:
    if not isinstance(value, np.generic):
        raise ValueError(f"metadata must be JSON values, got {type(value).__name__}; tensors belong in fields")
    return value.item()


def _as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous whatever its stride, and a view as bytes needs a stride of 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data
