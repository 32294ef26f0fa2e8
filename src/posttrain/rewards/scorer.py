"""Scores attempts with several rewards. What cannot be computed is None, never zero."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from numbers import Real
from typing import Any

from posttrain.columns import known_weights, weights_in
from posttrain.rewards.attempt import Attempt, Row
from posttrain.rewards.binding import Binding
from posttrain.rewards.calling import Caller, Failure
from posttrain.rewards.judge import Judge
from posttrain.rewards.judging import is_judging_row, judging_reward

Reward = Callable[..., Any] | Judge

_JUDGING = "judging"
_LARGEST: Any = 3e38  # what float32 holds


@dataclass(frozen=True)
class Scores:
    """`totals` and each list of `by_name` have one entry for each attempt."""

    totals: list[float | None]  # the weighted sum; None where a reward with a weight failed
    by_name: dict[str, list[float | None]]  # unweighted; None where it failed, or where the row did not pick it
    errors: list[str]  # one for each reward that failed on an attempt


class Scorer:
    """A reward's weight is 1 unless `weights` or the row's "reward" says otherwise.

    `timeout` is in seconds for each call of a function, and `concurrency` is how many calls of an async one overlap.
    A reward may have its own `concurrency` attribute, and a `check(row)` that is called before training.
    """

    def __init__(
        self,
        rewards: Mapping[str, Reward],
        weights: Mapping[str, float] | None = None,
        timeout: float | None = 120.0,
        concurrency: int = 64,
    ) -> None:
        if (timeout is not None and not 0 < timeout < math.inf) or concurrency < 1:
            raise ValueError(f"timeout and concurrency must be finite and above 0, got {timeout} and {concurrency}")
        self._rewards: dict[str, Reward] = {**rewards, _JUDGING: rewards.get(_JUDGING, judging_reward)}
        self._weights = dict.fromkeys(rewards, 1.0) | known_weights(weights or {}, "reward", self._rewards)
        self._bindings = {
            name: Binding(name, each) for name, each in self._rewards.items() if not isinstance(each, Judge)
        }
        self._timeout, self._concurrency = timeout, concurrency

    def weights_for(self, row: Row) -> dict[str, float]:
        """The rewards that score this row."""
        weights = weights_in(row.get("reward"), "reward", self._rewards)
        weights = weights or ({_JUDGING: 1.0} if is_judging_row(row) else dict(self._weights))
        if not any(weights.values()):
            raise ValueError("no reward with a weight other than zero scores this row")
        return weights

    def check(self, row: Row) -> None:
        """Raises ValueError if the row picks an unknown reward, or lacks what one of its rewards needs."""
        for name in self.weights_for(row):
            if name in self._bindings:
                self._bindings[name].check(row)
            if check := getattr(self._rewards[name], "check", None):
                check(row)

    def score(self, attempts: Sequence[Attempt]) -> Scores:
        """Raises only what a judge's `generate` raises, such as Preempted: that is no fault of a sample."""
        weights = [self.weights_for(attempt.row) for attempt in attempts]
        places = {name: [i for i, each in enumerate(weights) if name in each] for name in self._rewards}
        values = self._values({name: [attempts[i] for i in own] for name, own in places.items() if own})
        by_name: dict[str, list[float | None]] = {name: [None] * len(attempts) for name in self._weights | values}
        errors = []
        for name, own in values.items():
            for place, value in zip(places[name], map(_number, own), strict=True):
                if isinstance(value, Failure):
                    errors.append(f"reward {name!r} failed on {attempts[place].id}: {value.reason}")
                else:
                    by_name[name][place] = value
        totals = [
            _total([(weight, by_name[name][place]) for name, weight in each.items() if weight])
            for place, each in enumerate(weights)
        ]
        return Scores(totals, by_name, errors)

    def _values(self, work: Mapping[str, list[Attempt]]) -> dict[str, list[Any]]:
        started: dict[str, list[Future[Any]]] = {name: [] for name in work if name in self._bindings}
        try:
            for name, futures in started.items():
                binding = self._bindings[name]
                caller = Caller(self._timeout, getattr(self._rewards[name], "concurrency", self._concurrency))
                for part in [work[name]] if binding.takes_lists else [[attempt] for attempt in work[name]]:
                    futures.append(caller.start(binding.call_for(part)))
            judges = {name: judge for name in work if isinstance(judge := self._rewards[name], Judge)}
            values: dict[str, list[Any]] = {name: judge.score(work[name]) for name, judge in judges.items()}
            for name, futures in started.items():
                results = [future.result() for future in futures]
                values[name] = _spread(results[0], len(work[name])) if self._bindings[name].takes_lists else results
            return values
        finally:
            for futures in started.values():
                for future in futures:
                    future.cancel()


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _spread(values: Any, count: int) -> list[Any]:
    values = _plain(values)
    if isinstance(values, list | tuple) and len(values) == count:
        return list(values)
    wrong = Failure(f"it must return a list of {count} values, got {repr(values)[:100]}")
    return [values if isinstance(values, Failure) else wrong] * count


def _number(value: Any) -> float | Failure:
    value = _plain(value)
    if isinstance(value, Real) and abs(value) <= _LARGEST:  # false for NaN
        return float(value)
    return value if isinstance(value, Failure) else Failure(f"it returned {repr(value)[:100]}, not a finite number")


def _total(terms: list[tuple[float, float | None]]) -> float | None:
    products = [weight * value for weight, value in terms if value is not None]
    return math.fsum(products) if len(products) == len(terms) else None
