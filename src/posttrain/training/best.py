"""Which of a run's steps is best, by the held-out metric that `keep_best` names."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

_LOWER_IS_BETTER = re.compile(r"(loss|kl|penalty|truncated|length)(?![a-z])")
_HIGHER_IS_BETTER = re.compile(r"(rewards?|accuracy|score|pass|maj)(?![a-z])")


@dataclass(frozen=True)
class Criterion:
    metric: str  # without eval_
    sign: int  # 1 if higher is better

    @classmethod
    def parse(cls, text: str) -> Self:
        """Such as reward, eval_kl/math or min:NAME."""
        direction, metric = (text[:3], text[4:]) if text[:4] in ("min:", "max:") else (None, text)
        metric = metric.removeprefix("eval_")
        if direction is None and not (_LOWER_IS_BETTER.match(metric) or _HIGHER_IS_BETTER.match(metric)):
            raise ValueError(
                f"keep_best does not know which way {metric!r} is better; say min:{metric} or max:{metric}"
            )
        return cls(metric, -1 if direction == "min" or (direction is None and _LOWER_IS_BETTER.match(metric)) else 1)

    def value(self, row: Mapping[str, Any]) -> float | None:
        """A name such as kl stands for the mean of kl/a, kl/b and so on, if the row lacks the name itself."""
        name = f"eval_{self.metric}"
        values = [row[name]] if name in row else [value for key, value in row.items() if key.startswith(f"{name}/")]
        return fmean(values) if values else None

    def best_step(self, rows: Iterable[Mapping[str, Any]], steps: Collection[int]) -> int | None:
        """Among `steps`; the first of equals."""
        values = ((self.value(row), row["step"]) for row in rows if row["step"] in steps)
        ranked = [(-self.sign * value, step) for value, step in values if value is not None and not math.isnan(value)]
        return min(ranked)[1] if ranked else None
