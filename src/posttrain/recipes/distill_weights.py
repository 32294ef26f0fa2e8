"""The weights that a row, or the run, gives its teachers."""

from collections.abc import Collection, Mapping
from typing import Any

from posttrain.columns import known_weights, weights_in


def teachers_of(row: Mapping[str, Any], defaults: Mapping[str, float]) -> Mapping[str, float]:
    """`defaults` names every teacher, and serves the rows that name none."""
    if "teachers" in row and "teacher" not in row:
        raise ValueError('the column is called "teacher", also for several')
    given = weights_in(row.get("teacher"), "teacher", defaults)
    return check_weights(given, defaults) if given else defaults


def check_weights(weights: Mapping[str, Any], teachers: Collection[str]) -> dict[str, float]:
    checked = known_weights(weights, "teacher", teachers)
    for name, weight in checked.items():
        if weight < 0:
            raise ValueError(f"the weight of teacher {name!r} must not be negative, got {weight:g}")
    if not any(checked.values()):
        raise ValueError("no teacher has a weight above zero")
    return checked
