"""Reads rows from JSONL, JSON, CSV and Parquet files, each with its place for error messages."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from posttrain.columns import TOO_DEEP, CsvCell, TableRow, check_depth

Placed = Iterator[tuple[str, Any]]

_PARQUET_ROWS = 1024
# The columns that are written out for the model to read, where a stray null would show.
_RENDERED = ("messages", "conversations", "prompt", "completion", "tools")


def read_rows(
    source: str | PathLike[str] | Iterable[Mapping[str, Any]], *columns: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pairs of a place and a row, from a file or from rows in memory. Every row must have one of `columns`.

    Column names come out trimmed and in lower case. Empty cells, and rows that are all empty, are left out.
    """
    if isinstance(source, str | PathLike):
        rows = _read_file(Path(source).expanduser(), columns)
    else:
        rows = _numbered("", map(_unpadded, source) if hasattr(source, "features") else source)  # a datasets table
    for place, raw in rows:
        if not isinstance(raw, Mapping):
            raise ValueError(f'{place}: expected an object such as {{"{columns[0]}": ...}}, got {type(raw).__name__}')
        original = {key: _listed(value) for key, value in raw.items()}
        try:
            check_depth(original)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        row = TableRow({_name(key): value for key, value in original.items() if not _is_empty(value)}, original)
        if len({_name(key) for key in raw}) < len(raw):
            raise ValueError(f"{place}: two columns differ only in letter case or spacing: {list(raw)}")
        if row.keys().isdisjoint(columns):
            found = "it is empty" if _has_any(raw, columns) else f"the columns are {list(raw)}"
            raise ValueError(f"{place}: no {' or '.join(columns)}; {found}")
        yield place, row


def _read_file(path: Path, columns: Sequence[str]) -> Placed:
    """Only a JSON file that is not a row to a line is ever held whole."""
    kind = path.suffix.lower()
    try:
        if kind == ".parquet":
            yield from _numbered(f"{path}, ", _read_parquet(path))
        elif kind in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
            with path.open(encoding="utf-8-sig") as file:
                yield from _read_json(path, file) if "json" in kind else _read_csv(path, file, columns)
        else:
            raise ValueError(f"{path}: expected a .jsonl, .json, .csv, .tsv or .parquet file")
    except FileNotFoundError as error:
        raise ValueError(f"{path}: no such file") from error
    except UnicodeDecodeError as error:
        with path.open(encoding="utf-8", errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_parquet(path: Path) -> Iterator[Any]:
    for part in sorted(path.rglob("*.parquet")) if path.is_dir() else [path]:
        with pq.ParquetFile(part) as file:
            for batch in file.iter_batches(_PARQUET_ROWS):
                columns = [_as_written(column) for column in batch.columns]
                rows = pa.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist(maps_as_pydicts="strict")
                yield from map(_unpadded, rows)


def _as_written(column: pa.Array) -> pa.Array:
    """A 32-bit 0.1 would come out as 0.10000000149."""
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column


def _read_json(path: Path, file: TextIO) -> Placed:
    """One array, or objects one after another, whether or not each keeps to a line."""
    for line, text in enumerate(file, 1):
        try:
            yield from _json_rows(path, line, json.loads(text)) if text.strip() else ()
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
            raise ValueError(f"{path}, line {at}: not valid JSON ({error.msg})") from error
        except RecursionError:
            raise ValueError(f"{path}, line {line}: {TOO_DEEP}") from None
        yield from _json_rows(path, line, value)
        line += text.count("\n", start, position)


def _json_rows(path: Path, line: int, value: Any) -> Iterable[tuple[str, Any]]:
    return _numbered(f"{path}, ", value) if isinstance(value, list) else [(f"{path}, line {line}", value)]


def _read_csv(path: Path, file: TextIO, columns: Sequence[str]) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    # The header names the separator. Prompts are prose, so their own punctuation says nothing.
    first = next((line for line in file if line.strip(",;|\t \n")), "")
    separators = [mark for mark in ",;\t|" if _has_any(next(csv.reader([first], delimiter=mark), []), columns)]
    if not separators:
        wanted = " or ".join(columns)
        raise ValueError(f"{path}: the first row must be a header with a {wanted} column, got {first.strip()[:60]!r}")
    separator = "\t" if path.suffix.lower() == ".tsv" and "\t" in separators else separators[0]
    file.seek(0)
    spaced = first.count(f"{separator} ") == first.count(separator) > 0  # elsewhere a leading space belongs to the text
    reader = csv.reader(file, delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if not header:
                header = cells
                names = [_name(name) for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise ValueError(f"{place}: the header names a column twice")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(f"{place}: more cells than the header has; put quotes around text with {separator!r}")
            else:
                named = zip(header, cells, strict=False)
                yield place, {name: CsvCell(cell) or None for name, cell in named if name.strip()}
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _unpadded(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every object of a column every key: one tool's arguments turn up in another's call, as nulls."""
    return {key: _without_nulls(value) if _name(key) in _RENDERED else value for key, value in row.items()}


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
    return any(_name(name) in columns for name in names)


def _name(key: object) -> str:
    return str(key).strip().lower()
