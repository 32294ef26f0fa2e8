"""Reads rows from JSONL, JSON, CSV and Parquet files, each with its place for error messages."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Rows = Iterator[tuple[str, Any]]


def read_rows(
    source: str | PathLike[str] | Iterable[Mapping[str, Any]], *columns: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pairs of a place and a row, from a file or from rows in memory. Every row must have one of `columns`.

    Column names come out trimmed and in lower case. Empty cells, and rows that are all empty, are left out.
    """
    rows = _read_file(Path(source), columns) if isinstance(source, str | PathLike) else _numbered("", source)
    for place, raw in rows:
        if not isinstance(raw, Mapping):
            raise ValueError(f'{place}: expected an object such as {{"{columns[0]}": ...}}, got {type(raw).__name__}')
        row = {_name(key): value for key, value in raw.items() if value is not None and value != ""}
        if len({_name(key) for key in raw}) < len(raw):
            raise ValueError(f"{place}: two columns differ only in letter case or spacing: {list(raw)}")
        if row.keys().isdisjoint(columns):
            found = "it is empty" if _has_any(raw, columns) else f"the columns are {list(raw)}"
            raise ValueError(f"{place}: no {' or '.join(columns)}; {found}")
        yield place, row


def _read_file(path: Path, columns: Sequence[str]) -> Rows:
    kind = path.suffix.lower()
    try:
        if kind == ".parquet":
            yield from _numbered(f"{path}, ", pq.read_table(path).to_pylist(maps_as_pydicts="strict"))
        elif kind in (".jsonl", ".ndjson", ".json"):
            yield from _read_json(path, path.read_text(encoding="utf-8-sig"))
        elif kind in (".csv", ".tsv"):
            yield from _read_csv(path, path.read_text(encoding="utf-8-sig"), columns)
        else:
            raise ValueError(f"{path}: expected a .jsonl, .json, .csv, .tsv or .parquet file")
    except FileNotFoundError as error:
        raise ValueError(f"{path}: no such file") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_json(path: Path, text: str) -> Rows:
    """One array, or objects one after another, whether or not each keeps to a line."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An object that is never closed fails only on the next row's line.
            at = error.lineno if text[start] == "[" else line
            raise ValueError(f"{path}, line {at}: not valid JSON ({error.msg})") from error
        if isinstance(value, list):
            yield from _numbered(f"{path}, ", value)
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, position)


def _read_csv(path: Path, text: str, columns: Sequence[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # The header names the separator. Prompts are prose, so their own punctuation says nothing.
    first = next((line for line in io.StringIO(text) if line.strip(",;|\t \n")), "")
    separators = [each for each in ",;\t|" if _has_any(next(csv.reader([first], delimiter=each), []), columns)]
    if not separators:
        wanted = " or ".join(columns)
        raise ValueError(f"{path}: the first row must be a header with a {wanted} column, got {first.strip()[:60]!r}")
    separator = "\t" if path.suffix.lower() == ".tsv" and "\t" in separators else separators[0]
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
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
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from error


def _numbered(prefix: str, rows: Iterable[Any]) -> Rows:
    return ((f"{prefix}row {number}", row) for number, row in enumerate(rows, 1))


def _has_any(names: Iterable[object], columns: Sequence[str]) -> bool:
    return any(_name(name) in columns for name in names)


def _name(key: object) -> str:
    return str(key).strip().lower()
