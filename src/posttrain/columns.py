"""Reads the values in a row's columns, as JSON, CSV and Parquet files hold them."""

import json
import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

Row = Mapping[str, Any]

_DEEPEST = 100
TOO_DEEP = f"lists and objects are nested too deeply, over {_DEEPEST} levels"


class CsvCell(str):
    """Text from a CSV file, which has no types: it may stand for a number or a list."""

    __slots__ = ()


class TableRow(dict[str, Any]):
    """A row's filled cells by their tidied names. `original` has all its cells, by the names that its source gives."""

    def __init__(self, cells: Mapping[str, Any], original: Mapping[str, Any]) -> None:
        super().__init__(cells)
        self.original = original

    def __or__(self, changes: Mapping[str, Any]) -> "TableRow":  # type: ignore[override]
        return TableRow({**self, **changes}, self.original)


def from_cell(value: Any, opening: str | tuple[str, ...] = ("[", "{")) -> Any:
    """A CSV cell holds a list or an object as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) and value.lstrip().startswith(opening) else value
    except json.JSONDecodeError:
        return value
    except RecursionError:
        if value.count("[") + value.count("{") > value.count("]") + value.count("}"):  # text, then
            return value
        raise ValueError(TOO_DEEP) from None
    check_depth(parsed)
    return parsed


def check_depth(value: Any) -> None:
    """Raises ValueError for nesting that would exhaust the stack of whatever reads the value later."""
    level = [value]
    for _ in range(_DEEPEST):
        nests = [item for item in level if isinstance(item, dict | list | tuple)]
        if not (level := [item for nest in nests for item in (nest.values() if isinstance(nest, dict) else nest)]):
            return
    raise ValueError(TOO_DEEP)


def weights_in(cell: Any, kind: str, known: Collection[str]) -> dict[str, float]:
    """A name has weight 1, and an object gives weights by name. Empty if the cell names no teacher or other `kind`."""
    value = from_cell(cell)
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if isinstance(value, str | int) and not isinstance(value, bool):
        value = {value: 1.0}
    if not isinstance(value, Mapping):
        raise ValueError(f"{kind} must be a name or an object of weights by name, got {value!r}")
    # Tables give every row every key, with nulls for those that it does not have.
    given = [(_spelling(str(name), known), weight) for name, weight in value.items() if weight is not None]
    if len(dict(given)) < len(given):
        raise ValueError(f"a {kind} is named twice in {value!r}")
    return known_weights(dict(given), kind, known)


def known_weights(weights: Mapping[str, Any], kind: str, known: Collection[str]) -> dict[str, float]:
    """Raises ValueError unless each name is known and each weight is a finite number."""
    for name, weight in weights.items():
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; the {kind}s are {', '.join(known)}")
        if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight):
            raise ValueError(f"the weight of {kind} {name!r} must be a finite number, got {weight!r}")
    return {name: float(weight) for name, weight in weights.items()}


def _spelling(name: str, known: Collection[str]) -> str:
    alike = [spelling for spelling in known if spelling.casefold() == name.strip().casefold()]
    return alike[0] if name not in known and len(alike) == 1 else name
