"""Fills a reward's parameters by name, for one attempt or, in TRL's style, for a list of them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from posttrain.rewards.attempt import Attempt, Row

_FIELDS = tuple(each.name for each in fields(Attempt))
_TRL_LISTS: dict[str, Callable[[Attempt], Any]] = {
    "prompts": lambda attempt: attempt.prompt,
    "completions": lambda attempt: attempt.completion if isinstance(attempt.prompt, str) else attempt.replies,
    "completion_ids": lambda attempt: list(attempt.token_ids),
}
_TRL_LOGGERS = dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)


class Binding:
    """A function and what its signature asks for."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise ValueError(f"reward {name!r} must be a Python function, got {function!r}") from None
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise ValueError(f"reward {name!r} has positional-only parameters, but they are filled by name")
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._name, self._function = name, function
        self._names = {each.name for each in named}
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.takes_lists = "completion" not in self._names and bool(self._names & _TRL_LISTS.keys())

    def check(self, row: Row) -> None:
        given = {*_FIELDS, *(_TRL_LISTS | _TRL_LOGGERS if self.takes_lists else ()), *_columns(row)}
        if missing := [name for name in self._required if name not in given]:
            raise ValueError(
                f"reward {self._name!r} needs the column {missing[0]!r}, but the row has only"
                f" {', '.join(map(repr, _columns(row))) or 'empty ones'}"
            )

    def call_for(self, attempts: Sequence[Attempt]) -> Callable[[], Any]:
        """Takes one attempt unless the function `takes_lists`."""
        if self.takes_lists:
            columns = {name for attempt in attempts for name in attempt.row}
            values: dict[str, Any] = {name: [getattr(attempt, name) for attempt in attempts] for name in _FIELDS}
            values |= {name: [attempt.row.get(name) for attempt in attempts] for name in columns}
            values |= {name: list(map(read, attempts)) for name, read in _TRL_LISTS.items()} | _TRL_LOGGERS
        else:
            (attempt,) = attempts
            values = _columns(attempt.row) | {name: getattr(attempt, name) for name in _FIELDS}
        wanted = {name: value for name, value in values.items() if self._takes_all or name in self._names}
        return partial(self._function, **wanted)


def _columns(row: Row) -> dict[str, Any]:
    """Tables give every row every column, with nulls for those that it does not have."""
    return {name: value for name, value in row.items() if value is not None}
