"""GRPO's settings and advantages. Imports no torch, so that a command line can offer them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real


@dataclass(frozen=True)
class GRPOObjective:
    """DeepSeek-V3.2's objective, where r is the ratio of the policy's probability to the sampler's."""

    clip_low: float = 0.2
    """A token of negative advantage has no policy gradient once r is below 1 - clip_low."""
    clip_high: float = 0.2
    """A token of positive advantage has no policy gradient once r is above 1 + clip_high."""
    beta: float = 0.0
    """The weight of the KL to the reference model."""
    delta: float | None = 0.1
    """A sequence of negative advantage is masked once its mean of -log r is above this. None masks nothing."""

    def __post_init__(self) -> None:
        for name in ("clip_low", "clip_high", "beta", *(() if self.delta is None else ("delta",))):
            value = getattr(self, name)
            if not isinstance(value, Real) or not float(value) >= 0:
                raise ValueError(f"{name} must be a number that is not negative, got {value!r}")
        if self.beta == math.inf:
            raise ValueError("beta must be finite")


def group_advantages(rewards: Sequence[float | None], groups: Sequence[Hashable]) -> list[float | None]:
    """Each reward less the mean of its group. None, a reward that is missing, stays None and joins no mean."""
    if len(rewards) != len(groups):
        raise ValueError(f"rewards and groups must be equally long, got {len(rewards)} and {len(groups)}")
    members: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for index, (reward, group) in enumerate(zip(rewards, groups, strict=True)):
        if hasattr(group, "__dlpack__"):  # tensors hash by identity, so each would be a group of its own
            raise ValueError("groups must hold plain values, not tensors; pass groups.tolist()")
        if reward is None:
            continue
        if not isinstance(reward, Real) or not math.isfinite(reward):
            raise ValueError(f"rewards[{index}] must be a finite number or None, got {reward!r}")
        members[group][index] = float(reward)

    advantages: dict[int, float] = {}
    for scored in members.values():
        # Measured from one of them, equal rewards are exactly zero, and so is their mean.
        origin = min(scored.values())
        mean = math.fsum(reward - origin for reward in scored.values()) / len(scored)
        advantages.update({index: reward - origin - mean for index, reward in scored.items()})
    return [advantages.get(index) for index in range(len(rewards))]
