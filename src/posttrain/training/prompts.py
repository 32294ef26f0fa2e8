"""Prompts for a run: read and checked before any training, then dealt out epoch after epoch."""

import itertools
import json
import math
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any

from posttrain.training.tables import read_rows

PromptSource = str | PathLike[str] | Iterable[Mapping[str, Any]]

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")


@dataclass(frozen=True)
class PromptRow:
    place: str
    prompt: str | list[Mapping[str, Any]]
    teachers: Mapping[str, float]
    completion: Any = None


def read_prompts(source: PromptSource, default_weights: Mapping[str, float]) -> list[PromptRow]:
    """`default_weights` names every teacher, and serves the rows that name none."""
    rows = []
    for place, row in read_rows(source, "prompt"):
        with at_place(place):
            if "teachers" in row and "teacher" not in row:
                raise ValueError('the column is called "teacher", also for several')
            teachers = _teachers(row["teacher"], default_weights) if "teacher" in row else default_weights
            rows.append(PromptRow(place, _prompt(row["prompt"]), teachers, row.get("completion")))
    if not rows:
        raise ValueError(f"{source}: no prompts" if isinstance(source, str | PathLike) else "there are no prompts")
    return rows


def deal(count: int, seed: int, start: int = 0) -> Iterator[tuple[str, int]]:
    """From the `start`th on: a fresh id, and the number of a prompt. Each epoch has every prompt once, in a new order.

    The ids sort in the order in which they are dealt.
    """
    for epoch in itertools.count(start // count):
        order = random.Random(f"{seed}/{epoch}").sample(range(count), count)
        for position in range(max(start, epoch * count), (epoch + 1) * count):
            yield f"{position:012}-seed{seed}-prompt{order[position % count]}", order[position % count]


def check_weights(weights: Mapping[str, Any], teachers: Collection[str]) -> dict[str, float]:
    for name, weight in weights.items():
        if name not in teachers:
            raise ValueError(f"unknown teacher {name!r}; the teachers are {', '.join(teachers)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"the weight of teacher {name!r} must be a finite number, not negative; got {weight!r}")
    if not any(weights.values()):
        raise ValueError("no teacher has a weight above zero")
    return {name: float(weight) for name, weight in weights.items()}


def _teachers(value: Any, known: Mapping[str, float]) -> Mapping[str, float]:
    value = _from_cell(value, "{")
    if isinstance(value, str) and not value.strip():
        return known
    if isinstance(value, str | int) and not isinstance(value, bool):
        value = {value: 1.0}
    if not isinstance(value, Mapping):
        raise ValueError(f"teacher must be a name or an object of weights by name, got {value!r}")
    # Tables give every row every key, with nulls for those that it does not have.
    given = [(_spelling(str(name), known), weight) for name, weight in value.items() if weight is not None]
    if len(dict(given)) < len(given):
        raise ValueError(f"a teacher is named twice in {value!r}")
    return check_weights(dict(given), known) if given else known


def _spelling(name: str, known: Collection[str]) -> str:
    alike = [each for each in known if each.casefold() == name.strip().casefold()]
    return alike[0] if name not in known and len(alike) == 1 else name


def _prompt(value: Any) -> str | list[Mapping[str, Any]]:
    parsed = _from_cell(value, "[")
    if isinstance(value, str) and not (isinstance(parsed, list) and parsed and all(map(_is_message, parsed))):
        if not value.strip():
            raise ValueError("the prompt is blank")
        if _WRITTEN_MESSAGES.match(value):  # as pandas and datasets write a list into a CSV cell
            raise ValueError("the prompt looks like messages, but is not a JSON list of them; write it with json.dumps")
        value.encode()  # a lone surrogate, which JSON allows, fails here with its position
        return value
    if not isinstance(parsed, list | tuple) or not parsed or not all(map(_is_message, parsed)):
        raise ValueError('prompt must be text, or a list of messages that each have a "role" and a "content"')
    if parsed[-1]["role"] == "assistant":
        raise ValueError("the last message is the assistant's, so there is nothing to answer; remove it")
    return list(parsed)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or bool(value.get("tool_calls"))


def _from_cell(value: Any, opening: str) -> Any:
    """A CSV cell holds a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(opening) else value
    except (json.JSONDecodeError, RecursionError):
        return value


@contextmanager
def at_place(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
