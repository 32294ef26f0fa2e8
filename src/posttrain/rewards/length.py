"""The length penalty of a reasoning effort."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LengthPenalty:
    """What to subtract from a reward: `weight` for a reply that fills the window, and never more than `cap`."""

    weight: float = 0.0
    cap: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf or not self.cap >= 0:
            raise ValueError(f"a length penalty's weight must be finite, and neither it nor its cap negative: {self}")

    def __call__(self, sampled_tokens: int, window: int) -> float:
        if sampled_tokens < 0 or window < 1:
            raise ValueError(f"cannot weigh {sampled_tokens} tokens against a window of {window}")
        return min(self.cap, self.weight * sampled_tokens / window)
