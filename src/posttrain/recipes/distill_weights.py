"""The weights that a row, or the run, gives its teachers."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from posttrain.training.cells import from_cell


def teachers_of(row: Mapping[str, Any], defaults: Mapping[str, float]) -> Mapping[str, float]:
    """`defaults` names every teacher, and serves the rows that name none."""
    if "teachers" in row and "teacher" not in row:
        raise ValueError('the column is called "teacher", also for several')
    value = from_cell(row.get("teacher", ""), "{")
    if isinstance(value, str) and not value.strip():
        return defaults
    if isinstance(value, str | int) and not isinstance(value, bool):
        value = {value: 1.0}
    if not isinstance(value, Mapping):
        raise ValueError(f"teacher must be a name or an object of weights by name, got {value!r}")
    # Tables give every row every key, with nulls for those that it does not have.
    given = [(_spelling(str(name), defaults), weight) for name, weight in value.items() if weight is not None]
    if len(dict(given)) < len(given):
        raise ValueError(f"a teacher is named twice in {value!r}")
    return check_weights(dict(given), defaults) if given else defaults


def check_weights(weights: Mapping[str, Any], teachers: Collection[str]) -> dict[str, float]:
    for name, weight in weights.items():
        if name not in teachers:
            raise ValueError(f"unknown teacher {name!r}; the teachers are {', '.join(teachers)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"the weight of teacher {name!r} must be a finite number, not negative; got {weight!r}")
    if not any(weights.values()):
        raise ValueError("no teacher has a weight above zero")
    return {name: float(weight) for name, weight in weights.items()}


def _spelling(name: str, known: Collection[str]) -> str:
    alike = [each for each in known if each.casefold() == name.strip().casefold()]
    return alike[0] if name not in known and len(alike) == 1 else name
