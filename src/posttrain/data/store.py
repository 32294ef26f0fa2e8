"""A folder of immutable shards. Its metadata is one small table, and rows of that table say what to read."""

import fcntl
import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from posttrain.data import shard
from posttrain.data.packing import Integers, check_count, members
from posttrain.data.sample import Sample
from posttrain.data.shard import Kind, Layout
from posttrain.disk import sync_path

_SCHEMA = pa.schema([*shard.LIGHT_COLUMNS, ("shard", pa.string()), ("start", pa.int64())])
_PARTIAL = ".partial"
_METADATA_BYTES = 512  # roughly what a sample's metadata takes while it waits


class Writer:
    """Holds up to `shard_bytes` of samples, then publishes them. Use one writer in each thread or process.

    Writers share nothing but the folder, so any number may run at once.
    With `durable`, a published shard survives a power cut; without, only the death of the process.
    """

    def __init__(self, folder: Path, shard_bytes: int, durable: bool) -> None:
        check_count("shard_bytes", shard_bytes)
        self._folder, self._shard_bytes, self._durable = folder, shard_bytes, durable
        self._pending: dict[tuple[tuple[str, Kind], ...], shard.Pending] = {}  # a shard's samples have the same fields
        self._held = 0
        folder.mkdir(parents=True, exist_ok=True)
        # Writers share the lock while they write, so whoever holds it alone sees only the leavings of dead ones.
        with suppress(BlockingIOError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for leftover in folder.glob(f".*{_PARTIAL}"):
                leftover.unlink()

    def append(self, sample: Sample) -> None:
        """Copies the sample. One that is refused leaves the writer as it was."""
        try:
            row, kinds, data = shard.encode(sample)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"sample {sample.id!r}: {error}") from error
        self._pending.setdefault(tuple(kinds.items()), shard.Pending(kinds)).append(row, data)
        self._held += sum(map(len, data.values())) + _METADATA_BYTES + len(row["metadata"] or "")
        if self._held >= self._shard_bytes:
            self.flush()

    def flush(self) -> None:
        """Publish what has been appended. If that fails, as on a full disk, the samples stay for another try."""
        for kinds in list(self._pending):
            self._publish(self._pending[kinds])
            del self._pending[kinds]
        self._held = 0
        if self._durable:
            sync_path(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def _publish(self, pending: shard.Pending) -> None:
        name = f"{time.time_ns():016x}{secrets.token_hex(4)}"
        partial = self._folder / f".{name}{_PARTIAL}"
        with self._locked(fcntl.LOCK_SH):
            try:
                with partial.open("xb") as file:
                    pending.write(file)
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


class Store:
    """Holds no state but its path, so every process makes its own.

    `rows`, below, is any selection of rows from `metadata()`: filtered, sorted, sliced or planned.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file, and a store is a folder")

    def writer(self, shard_bytes: int = 64 << 20, durable: bool = True) -> Writer:
        return Writer(self.folder, shard_bytes, durable)

    def write(self, samples: Iterable[Sample], durable: bool = True) -> None:
        with self.writer(durable=durable) as writer:
            for sample in samples:
                writer.append(sample)

    def metadata(self, columns: Sequence[str] = ()) -> pa.Table:
        """A row for each published sample. `columns` names keys of the samples' own metadata to add as columns."""
        if not self.folder.is_dir():
            raise ValueError(f"there is no store at {self.folder}")
        batches = []
        for path in sorted(self.folder.glob(f"[!.]*{shard.SUFFIX}")):
            with suppress(FileNotFoundError):  # another process has just dropped it
                batches.append(shard.read_light(path))
        table = pa.Table.from_batches(batches, _SCHEMA).combine_chunks()
        own = [json.loads(text or "{}") for text in table["metadata"].to_pylist()] if columns else []
        for name in columns:
            if name in table.column_names:
                raise ValueError(f"the table already has a column named {name!r}")
            if own and not any(name in values for values in own):
                raise ValueError(f"no sample has {name!r} in its metadata")
            try:
                table = table.append_column(name, pa.array([values.get(name) for values in own]))
            except (pa.ArrowException, OverflowError) as error:
                raise ValueError(f"the values of {name!r} do not make one column: {error}") from error
        return table

    def read(self, rows: pa.Table) -> list[Sample]:
        """Samples that view the mapped files: one copy for the whole machine, read only where it is touched.

        The mapping ends when the samples are dropped. Writing to a tensor changes this process's copy alone.
        """
        check_rows(rows, [name for name in _SCHEMA.names if name != "trained_tokens"])
        return shard.to_samples(rows, self._map(rows))

    def kinds(self, rows: pa.Table, fields: Sequence[str] | None = None) -> dict[str, Kind]:
        """The heavy columns of these samples, which must agree: ids, mask, and `fields` (by default all of them)."""
        layouts = {name: self._layout(name) for name in rows["shard"].unique().to_pylist()}
        if fields is None:
            names = list(dict.fromkeys(name for layout in layouts.values() for name in layout.kinds))
        else:
            names = [shard.FIELD_PREFIX + name for name in fields]
        kinds = {"token_ids": Kind(torch.int32, ()), "loss_mask": Kind(torch.bool, ())}
        for shard_name, layout in layouts.items():
            for name in names:
                kind = layout.kinds.get(name)
                if kind is None or kind != kinds.setdefault(name, kind):
                    id = rows["id"][rows["shard"].index(shard_name).as_py()].as_py()
                    problem = "missing" if kind is None else f"{kind}, not {kinds[name]},"
                    raise ValueError(
                        f"field {name.removeprefix(shard.FIELD_PREFIX)!r} is {problem} in sample {id!r}; "
                        "load only fields that all samples have alike"
                    )
        return kinds

    def gather(self, rows: pa.Table, kinds: Mapping[str, Kind], pinned: bool = False) -> dict[str, Tensor]:
        """Each heavy column, sample after sample: [tokens, ...]. A lone sample is mapped unless it must be pinned."""
        if len(rows) == 1 and not pinned:
            (mapped,) = self._map(rows)
            return {name: mapped[name] for name in kinds}
        starts, lengths = rows["start"].to_numpy(), rows["length"].to_numpy()
        places, tokens = lengths.cumsum() - lengths, int(lengths.sum())
        data = {
            name: torch.empty(tokens * kind.width, dtype=torch.uint8, pin_memory=pinned) for name, kind in kinds.items()
        }
        columns = [(name, kind.width, data[name].numpy().data) for name, kind in kinds.items()]
        shards = rows["shard"].combine_chunks().dictionary_encode()
        # Reads go straight from the page cache to their place. Through a mapping, each short sample would cost a
        # page fault and keep its neighbours resident, and a cold disk would hold the interpreter's lock.
        for shard_name, chosen in zip(shards.dictionary.to_pylist(), members(shards.indices.to_numpy()), strict=True):
            chosen = chosen[starts[chosen].argsort()]  # in the file's order, which caches and disks both prefer
            with self._existing(shard_name) as path, path.open("rb", buffering=0) as file:
                offsets = shard.read_layout(path).offsets
                for name, width, target in columns:
                    spans = offsets[name] + starts[chosen] * width, places[chosen] * width, lengths[chosen] * width
                    _read_into(target, file, *spans)
        return {name: kind.view(data[name], tokens) for name, kind in kinds.items()}

    def drop(self, rows: pa.Table) -> int:
        """Delete every shard whose samples are all in `rows`, and count them. Samples already read stay valid."""
        check_rows(rows, ("shard", "start"))
        seen = defaultdict(set)
        for name, start in zip(rows["shard"].to_pylist(), rows["start"].to_pylist(), strict=True):
            seen[self._path(name)].add(start)
        dropped = 0
        for path, starts in seen.items():
            with suppress(FileNotFoundError):  # another rank came first
                if len(starts) == shard.read_layout(path).samples:
                    path.unlink()
                    dropped += 1
        return dropped

    def _map(self, rows: pa.Table) -> list[dict[str, Tensor]]:
        files, samples = {}, []
        for name, start, length in zip(*(rows[key].to_pylist() for key in ("shard", "start", "length")), strict=True):
            if name not in files:
                with self._existing(name) as path:
                    layout = shard.read_layout(path)
                    if path.stat().st_size != layout.size:
                        raise ValueError(f"{path} is damaged: its size has changed")
                    files[name] = layout, torch.from_file(str(path), shared=False, size=layout.size, dtype=torch.uint8)
            layout, file = files[name]
            tensors = {}
            for column, kind in layout.kinds.items():
                data = file.narrow(0, layout.offsets[column] + start * kind.width, length * kind.width)
                tensors[column] = kind.view(data, length)
            samples.append(tensors)
        return samples

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{shard.SUFFIX}"

    def _layout(self, name: str) -> Layout:
        with self._existing(name) as path:
            return shard.read_layout(path)

    @contextmanager
    def _existing(self, name: str) -> Iterator[Path]:
        try:
            yield self._path(name)
        except FileNotFoundError as error:
            raise ValueError(f"{self._path(name)} has been dropped, or these rows are from another store") from error


def check_rows(rows: pa.Table, columns: Sequence[str] = ("shard", "start", "trained_tokens")) -> None:
    if missing := [name for name in columns if name not in rows.column_names]:
        raise ValueError(f"the table lacks the columns {missing}; it must be rows of a store's metadata()")


def _read_into(target: memoryview, file: FileIO, offsets: Integers, places: Integers, sizes: Integers) -> None:
    descriptor, read = file.fileno(), os.preadv
    spans = zip(offsets.tolist(), places.tolist(), (places + sizes).tolist(), strict=True)
    counts = np.array([read(descriptor, (target[low:high],), offset) for offset, low, high in spans])
    if (short := counts < sizes).any():  # one call reads at most 2 GiB
        if not counts[short].all():
            raise ValueError(f"{file.name} is damaged: it has been cut short")
        _read_into(target, file, *(array[short] for array in (offsets + counts, places + counts, sizes - counts)))
