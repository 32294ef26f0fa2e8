"""A source's rows as tokens. A large source is tokenized on all cores, once, into a cache that is read item by item."""

import base64
import datetime
import fcntl
import hashlib
import itertools
import json
import multiprocessing
import os
import shutil
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import constants
from torch.utils import data

from posttrain.columns import CsvCell
from posttrain.disk import UNFINISHED, checksum, json_checksum, read_json, sync_path
from posttrain.rows.sources import Source
from posttrain.training.metrics import say

_FORMAT = 1
# Less is done before processes or a cache would have paid off.
_FEW_ROWS, _FEW_CHARACTERS = 2048, 4 << 20
_ROWS_PER_CHUNK = 128
_MOST_WORKERS = 64  # more would wait for the one process that reads
_SECONDS_PER_NOTICE = 10
_INDEX = np.dtype([("start", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("lengths", "<i4", 3)])
_INDEX_ROWS_AT_ONCE = 1 << 14
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "pyarrow", "datasets")
_TAG = "\0"  # the key of a value that JSON has no form for


class Item(NamedTuple):
    record: Any  # JSON values and arrays, from which the data set makes the item
    content: Any  # as JSON, what must stay the same for a run to resume
    lengths: tuple[int, int, int]  # of its longest sample: the least, that without a reply, and the most
    facts: Mapping[str, int] = {}  # the summary has the largest of each


class Note(NamedTuple):
    """That a row was skipped or cut."""

    summary: str  # fits after a number of rows
    error: str  # with its place
    refused_from: float | None = None  # the share of a source's rows at which that error is raised


class Encoded(NamedTuple):
    """What one row gave."""

    items: Sequence[Item]
    columns: Sequence[str] = ()
    note: Note | None = None


@dataclass
class Summary:
    rows: int = 0
    items: int = 0
    digest: str = ""
    columns: dict[str, None] = field(default_factory=dict)
    facts: dict[str, int] = field(default_factory=dict)
    notes: dict[str, list[Any]] = field(default_factory=dict)  # by summary: the count, the first error, `refused_from`


Encode = Callable[[tuple[str, Any]], Encoded]


class InMemory:
    folder = None

    def __init__(self, rows: Iterable[Encoded]) -> None:
        self.summary = Summary()
        items = [(item.record, item.lengths) for item in _summed(rows, self.summary)]
        self._records = [record for record, _ in items]
        self._lengths = np.array([lengths for _, lengths in items], np.int32).reshape(-1, 3)

    def record(self, number: int) -> Any:
        return self._records[number]

    def lengths(self) -> Iterator[np.ndarray]:
        yield self._lengths


class Cached:
    """Raises OSError or ValueError unless the folder is whole. It is read, not mapped, so no page stays resident."""

    def __init__(self, folder: Path) -> None:
        stored = read_json(folder / "summary.json")
        self.folder, self.summary = folder, Summary(**stored["summary"])
        if stored["checks"] != _checks(folder, stored["summary"]):
            raise ValueError(f"{folder} is damaged")
        self._records, self._index = (os.open(folder / name, os.O_RDONLY) for name in ("records", "index"))
        for descriptor in self._records, self._index:
            weakref.finalize(self, os.close, descriptor)

    def record(self, number: int) -> Any:
        (entry,) = self._entries(number, 1)
        text = os.pread(self._records, int(entry["size"]), int(entry["start"]))
        if zlib.crc32(text) != entry["crc32"]:
            (self.folder / "summary.json").unlink(missing_ok=True)
            raise OSError(f"the tokens in {self.folder} are damaged; the same command tokenizes the rows again")
        return json.loads(text, object_hook=_untagged)

    def lengths(self) -> Iterator[np.ndarray]:
        for start in range(0, self.summary.items, _INDEX_ROWS_AT_ONCE):
            yield self._entries(start, _INDEX_ROWS_AT_ONCE)["lengths"]

    def _entries(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._index, count * _INDEX.itemsize, start * _INDEX.itemsize), _INDEX)


class _NotStorable(ValueError):
    pass


def tokenize(source: Source, columns: Sequence[str], encode: Encode, key: Callable[[], Any]) -> InMemory | Cached:
    """`key()` gives, as JSON, all else that `encode` depends on."""
    content = source.digest()
    if content is None or not os.access(cache_folder() / content, os.F_OK):
        head, rest = _first_rows(source.read(columns))
        if rest is None:
            return InMemory(map(encode, head))
        if content is None:
            return InMemory(_encode_all(source, itertools.chain(head, rest), encode, workers(shared=True)))
        del head, rest
    try:
        folder = cache_folder() / content / _digest([_code_version(), columns, key()])
        return _cached(folder, partial(_write, source, columns, encode, content))
    except (OSError, _NotStorable) as error:
        if is_main():
            say(f"warning: the tokens of {source.where} cannot be cached, and stay in memory: {error}")
        return InMemory(_encode_all(source, source.read(columns), encode, workers(shared=True)))


def once(tokens: InMemory | Cached, key: Any, check: Callable[[], object]) -> None:
    """Make the call, unless the tokens are cached and it has returned on some rank before, under the same key."""
    if tokens.folder is None or key is None:
        check()
        return
    passed = tokens.folder / f"passed-{_digest(key)}"
    with _locked(tokens.folder):
        if not passed.exists():
            check()
            with suppress(OSError):
                passed.touch()


def cache_folder() -> Path:
    """Each user has one, since it holds copies of the rows."""
    root = os.environ.get("POSTTRAIN_CACHE") or Path(constants.HF_ASSETS_CACHE, "posttrain")
    return Path(root).expanduser() / f"tokens-v{_FORMAT}-user{os.getuid()}"


def is_main() -> bool:
    """Rows are read before the ranks have joined."""
    return (torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def _cached(folder: Path, write: Callable[[Path], None]) -> Cached:
    """The first rank or run to get here writes it, and the others wait. A kill leaves only a folder to sweep up."""
    damage = (OSError, ValueError, KeyError, TypeError)
    with suppress(*damage):
        return Cached(folder)
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.parent.mkdir(exist_ok=True)
    with _locked(folder) as is_alone:
        with suppress(*damage):
            return Cached(folder)
        for leftover in [folder, *folder.parent.glob(f"{folder.name}.*{UNFINISHED}")] if is_alone else ():
            shutil.rmtree(leftover, ignore_errors=True)
        new = folder.with_name(f"{folder.name}.{os.urandom(8).hex()}{UNFINISHED}")
        try:
            new.mkdir()
            write(new)
            with suppress(OSError):  # without locks, another may have been first
                new.rename(folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)
        return Cached(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Gives False on a file system without locks."""
    descriptor, is_locked = None, False
    with suppress(OSError):
        descriptor = os.open(f"{folder}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        is_locked = True
    try:
        yield is_locked
    finally:
        if descriptor is not None:
            if is_locked:  # closing is not enough while a forked worker lives
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _write(source: Source, columns: Sequence[str], encode: Encode, content: str, folder: Path) -> None:
    def serialized(placed: tuple[str, Any]) -> Encoded:
        row = encode(placed)
        items = [item._replace(record=json.dumps(_tagged(item.record)).encode()) for item in row.items]
        return row._replace(items=[item._replace(content=_content_bytes(item.content)) for item in items])

    summary, start = Summary(), 0
    rows = _encode_all(source, source.read(columns), serialized, workers(shared=False), f", into {folder.parent}")
    with (folder / "records").open("wb") as records, (folder / "index").open("wb") as index:
        for item in _summed(rows, summary):
            index.write(np.array((start, len(item.record), zlib.crc32(item.record), item.lengths), _INDEX).tobytes())
            start += records.write(item.record)
    if source.digest() != content:
        raise ValueError(f"{source.where} changed while it was read")
    stored = json.loads(json.dumps(asdict(summary)))
    (folder / "summary.json").write_text(json.dumps({"summary": stored, "checks": _checks(folder, stored)}))
    for path in folder.iterdir():
        sync_path(path)


def _checks(folder: Path, summary: Any) -> list[int]:
    """Each record has a checksum of its own, in the index."""
    return [json_checksum(summary), checksum(folder / "index"), (folder / "records").stat().st_size]


def _summed(rows: Iterable[Encoded], summary: Summary) -> Iterator[Item]:
    digest = hashlib.sha256()
    for items, columns, note in rows:
        summary.rows += 1
        summary.items += len(items)
        summary.columns |= dict.fromkeys(columns)
        if note:
            summary.notes.setdefault(note.summary, [0, note.error, note.refused_from])[0] += 1
        for item in items:
            digest.update(_content_bytes(item.content))
            for name, value in item.facts.items():
                summary.facts[name] = max(value, summary.facts.get(name, value))
            yield item
    summary.digest = digest.hexdigest()


def _content_bytes(content: Any) -> bytes:
    return content if isinstance(content, bytes) else json.dumps(content, sort_keys=True, default=str).encode()


def _first_rows(rows: Iterator[Any]) -> tuple[list[Any], Iterator[Any] | None]:
    """And the rest, unless they are few."""
    head, characters = [], 0
    for row in rows:
        head.append(row)
        with suppress(RecursionError):  # it is refused later
            characters += len(str(row))
        if len(head) > _FEW_ROWS or characters > _FEW_CHARACTERS:
            return head, rows
    return head, None


def _encode_all(source: Source, rows: Iterator[Any], encode: Encode, cores: int, into: str = "") -> Iterator[Encoded]:
    speaks, total, began = bool(into) or is_main(), None, time.monotonic()
    if speaks:
        say(f"tokenizing {source.where} on {cores} core{'s' * (cores > 1)}{into}")
        with suppress(OSError, ValueError):  # reading it will name the fault
            total = source.count()
    said = began
    for count, row in enumerate(parallel_map(encode, rows, cores, _ROWS_PER_CHUNK), 1):
        if speaks and (now := time.monotonic()) > said + _SECONDS_PER_NOTICE:
            said, rate = now, count / (now - began)
            left = f" of {total:,} rows, {max(0, total - count) / rate:.0f} s to go" if total else " rows"
            say(f"tokenized {count:,}{left}, at {rate:,.0f} rows/s")
        yield row


def parallel_map(function: Callable[[Any], Any], items: Iterable[Any], cores: int, chunk_size: int) -> Iterator[Any]:
    """In order, reading only a little ahead. A ValueError arrives as it was."""
    items = iter(items)
    # The workers inherit what the first call has found out about the chat template.
    yield from map(function, itertools.islice(items, 1) if cores > 1 else items)
    chunks = iter(lambda: list(itertools.islice(items, chunk_size)), [])
    if first := next(chunks, None):
        # Unlike a pool's, a DataLoader's workers end when their parent is killed. Forking spares users a main guard.
        for results in data.DataLoader(
            _Applied(function),
            batch_size=None,
            sampler=itertools.chain([first], chunks),
            num_workers=cores,
            collate_fn=lambda results: results,
            multiprocessing_context="fork",
            generator=torch.Generator(),
        ):
            if isinstance(results, ValueError):
                raise results
            yield from results


class _Applied(data.Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, chunk: list[Any]) -> list[Any] | ValueError:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        try:
            return list(map(self._function, chunk))
        except ValueError as error:  # the loader would put a traceback into its message
            return error if isinstance(error, _NotStorable) else ValueError(str(error))


def workers(shared: bool) -> int:
    """The machine's cores, or if `shared` this rank's part of them."""
    if multiprocessing.current_process().daemon or not hasattr(os, "sched_getaffinity"):
        return 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if shared else 1
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // ranks))


@cache
def _code_version() -> list[str]:
    """By our files' content, since the version number stays the same between releases."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")]):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(metadata.version, _LIBRARIES)]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


_WRITTEN_AS_TEXT: dict[type, Callable[[str], Any]] = {
    CsvCell: CsvCell,
    Decimal: Decimal,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
_READERS: dict[str, Callable[..., Any]] = {kind.__name__: read for kind, read in _WRITTEN_AS_TEXT.items()} | {
    "bytes": base64.b64decode,
    "array": lambda dtype, text: np.frombuffer(bytearray(base64.b64decode(text)), dtype),
    "tuple": tuple,
    "dict": dict,
}


def _tagged(value: Any) -> Any:
    """As JSON that gives the same types back, since rewards get the cells."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return list(map(_tagged, value))
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: _tagged(inner) for key, inner in value.items()}
    if kind in (dict, tuple):
        return {_TAG: [kind.__name__, _tagged(list(value.items() if kind is dict else value))]}
    if kind is np.ndarray and value.ndim == 1 and value.dtype.kind in "biuf":
        return {_TAG: ["array", value.dtype.str, base64.b64encode(value.tobytes()).decode()]}
    if kind is bytes or kind in _WRITTEN_AS_TEXT:
        return {_TAG: [kind.__name__, base64.b64encode(value).decode() if kind is bytes else str(value)]}
    raise _NotStorable(f"a cell holds a {kind.__name__}")


def _untagged(value: dict[str, Any]) -> Any:
    return _READERS[value[_TAG][0]](*value[_TAG][1:]) if _TAG in value else value
