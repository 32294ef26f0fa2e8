"""Reads rows from JSONL, JSON, CSV, Parquet and Arrow files, each with its place for error messages."""

import csv
import io
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TextIO

import fsspec.compression
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posttrain.columns import TOO_DEEP, CsvCell, TableRow, check_depth

Placed = Iterator[tuple[str, Any]]

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_ARROW_CODECS = {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_FSSPEC_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_ARROW_FILE = b"ARROW1"
_BATCH_ROWS = 1024
_LONGEST_CELL = 2**31 - 1
# The columns that are written out for the model to read, where a stray null would show.
_RENDERED = ("messages", "conversations", "conversation", "prompt", "teacher_prompt", "completion", "chosen", "tools")


class File(NamedTuple):
    label: str  # what the user calls it. Its suffixes say what it holds
    path: Path


def file_kind(name: str) -> str | None:
    """Its suffix, under that of any compression. None if it is no table."""
    path = PurePath(name.lower())
    kind = PurePath(path.stem).suffix if path.suffix in _ARROW_CODECS | _FSSPEC_CODECS else path.suffix
    return kind if kind in _KINDS else None


def table_row(raw: Any) -> TableRow:
    """With its column names trimmed and in lower case, and without its empty cells."""
    if not isinstance(raw, Mapping):
        raise ValueError(f'expected an object such as {{"prompt": ...}}, got {type(raw).__name__}')
    original = {key: _listed(value) for key, value in raw.items()}
    check_depth(original)
    if len({column_name(key) for key in raw}) < len(raw):
        raise ValueError(f"two columns differ only in letter case or spacing: {list(raw)}")
    return TableRow({column_name(key): value for key, value in original.items() if not _is_empty(value)}, original)


def read_table(prefix: str, rows: Iterable[Any]) -> Placed:
    """Of rows in memory, or of a `datasets` table."""
    return _numbered(prefix, map(_unpadded, rows) if hasattr(rows, "features") else rows)


def read_file(file: File, columns: Sequence[str]) -> Placed:
    """Only a JSON file that is not a row to a line is ever held whole. A CSV header must have one of `columns`."""
    label, kind = file.label, file_kind(file.label)
    if kind is None:
        raise ValueError(f"{label}: expected a .jsonl, .json, .csv, .tsv, .parquet or .arrow file, compressed or not")
    try:
        with _opened(file) as stream:
            if kind in (".parquet", ".arrow"):
                yield from _numbered(f"{label}, ", _read_batches(stream, kind))
            else:
                text = io.TextIOWrapper(stream, encoding="utf-8-sig")
                yield from _read_json(label, text) if "json" in kind else _read_csv(label, text, columns)
    except UnicodeDecodeError as error:
        with _opened(file) as stream:
            lines = enumerate(io.TextIOWrapper(stream, encoding="utf-8", errors="replace"), 1)
            line = next((number for number, text in lines if "\ufffd" in text), 1)
        raise ValueError(f"{label}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except Exception as error:  # every codec has errors of its own
        if isinstance(error, MemoryError) or type(error) is ValueError:
            raise
        raise ValueError(f"{label}: {error}") from error


def count_rows(file: File) -> int | None:
    """For showing progress. None where it would take a parser."""
    suffix = PurePath(file.label).suffix.lower()
    if suffix == ".parquet":
        return pq.read_metadata(file.path).num_rows
    if suffix != ".jsonl":
        return None
    with file.path.open("rb") as stream:
        return sum(1 for _ in stream)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    suffix = PurePath(file.label).suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(file.path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(names) > 1:  # fsspec would read only the first
            raise ValueError(f"{file.label}: the archive has several entries; unpack it, and give the folder")
    with file.path.open("rb") as stream:
        if suffix in _ARROW_CODECS:
            yield pa.CompressedInputStream(stream, _ARROW_CODECS[suffix])
        else:
            yield fsspec.compression.compr[_FSSPEC_CODECS.get(suffix)](stream, mode="rb")


def _read_batches(stream: Any, kind: str) -> Iterator[Any]:
    source = stream if stream.seekable() else pa.BufferReader(stream.read())
    if kind == ".parquet":
        batches = pq.ParquetFile(source).iter_batches(_BATCH_ROWS)
    else:  # Arrow has two formats: `datasets` writes streams, and pandas and polars write files
        is_file = source.read(len(_ARROW_FILE)) == _ARROW_FILE
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    for batch in batches:
        columns = [_as_written(column) for column in batch.columns]
        rows = pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist(maps_as_pydicts="strict")
        yield from map(_unpadded, rows)


def _as_written(column: pa.Array) -> pa.Array:
    """A 32-bit 0.1 would come out as 0.10000000149."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column


def _read_json(label: str, file: TextIO) -> Placed:
    """One array, or objects one after another, whether or not each keeps to a line."""
    for line, text in enumerate(file, 1):
        try:
            yield from _json_rows(label, line, json.loads(text)) if text.strip() else ()
        except (json.JSONDecodeError, RecursionError):
            break
    else:
        return
    text, decoder, position = text + file.read(), json.JSONDecoder(), 0
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An object that is never closed fails only on the next row's line.
            at = line + text.count("\n", start, error.pos) if text[start] == "[" else line
            raise ValueError(f"{label}, line {at}: not valid JSON ({error.msg})") from error
        except RecursionError:
            raise ValueError(f"{label}, line {line}: {TOO_DEEP}") from None
        yield from _json_rows(label, line, value)
        line += text.count("\n", start, position)


def _json_rows(label: str, line: int, value: Any) -> Iterable[tuple[str, Any]]:
    return _numbered(f"{label}, ", value) if isinstance(value, list) else [(f"{label}, line {line}", value)]


def _read_csv(label: str, file: TextIO, columns: Sequence[str]) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    # The header names the separator. Prompts are prose, so their own punctuation says nothing.
    blank, first = next(((at, line) for at, line in enumerate(file) if line.strip(",;|\t \n")), (0, ""))
    separators = [mark for mark in ",;\t|" if _has_any(next(csv.reader([first], delimiter=mark), []), columns)]
    if not separators:
        raise ValueError(
            f"{label}: the first row must be a header with a prompt column, or a question, messages or "
            f"a column that --column or --prompt-template names; got {first.strip()[:60]!r}"
        )
    separator = "\t" if file_kind(label) == ".tsv" and "\t" in separators else separators[0]
    spaced = first.count(f"{separator} ") == first.count(separator) > 0  # elsewhere a leading space belongs to the text
    reader = csv.reader(chain(["\n"] * blank, [first], file), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{label}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if not header:
                header = cells
                names = [column_name(name) for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise ValueError(f"{place}: the header names a column twice")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{place}: more cells than the header has; put quotes around text with {separator!r}")
            else:
                named = zip(header, cells, strict=False)
                yield place, {name: CsvCell(cell) or None for name, cell in named if name.strip()}
    except csv.Error as error:
        raise ValueError(f"{label}, line {line}: not valid CSV ({error})") from error


def _unpadded(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every object of a column every key: one tool's arguments turn up in another's call, as nulls."""
    return {key: _without_nulls(value) if column_name(key) in _RENDERED else value for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_empty(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _numbered(prefix: str, rows: Iterable[Any]) -> Placed:
    return ((f"{prefix}row {number}", row) for number, row in enumerate(rows, 1))


def _has_any(names: Iterable[object], columns: Sequence[str]) -> bool:
    return any(column_name(name) in columns for name in names)


def column_name(key: object) -> str:
    return str(key).strip().lower()
