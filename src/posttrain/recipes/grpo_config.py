"""The settings of a GRPO run, which are also the flags of `posttrain grpo`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from posttrain.training.sampling_config import SamplingConfig

Reward = str | Callable[..., Any]
# The report gives no values. These cost a reply that fills its window a fifth, a tenth or a fiftieth of a right answer.
EFFORT_PENALTIES = {"none": 0.2, "high": 0.1, "max": 0.02}
# The support is stored with a fixed width, so a nucleus needs some bound.
WIDEST_NUCLEUS = 1024


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(SamplingConfig):
    rewards: Sequence[Reward] | Mapping[str, Reward]
    """exact_match, math, unit_tests, judge, FILE.py:FUNCTION or MODULE:FUNCTION; in Python also the function itself."""
    reward_weights: Mapping[str, float] = field(default_factory=dict)
    """Weights by reward, for rows that name no reward. By default 1 each."""
    reward_timeout: float = 120.0
    """Seconds after which a reward has failed."""
    reward_patience: int | None = None
    """Stop after this many steps in a row of a dead reward. By default 5 if it fails, and 30 if it never varies."""

    batch_size: int = 32
    """Samples per step, over all ranks: a multiple of the group size."""
    group_size: int = 8
    """Samples of each prompt."""
    lr: float = 2e-6
    """AdamW's learning rate, at its peak."""
    top_p: float = 1.0
    """Sample from the likeliest tokens with this much probability, and train on the same ones."""
    top_k: int | None = None
    """Sample from at most this many tokens, and train on the same ones. With top_p, by default 1024."""
    replay_routing: bool = True
    """Train a mixture of experts on the experts that the sampler chose."""

    clip_low: float = 0.2
    """The ratio of probabilities is clipped at 1 minus this."""
    clip_high: float = 0.2
    """The ratio of probabilities is clipped at 1 plus this."""
    delta: float = 0.1
    """Mask a sample of negative advantage whose mean log-probability fell by more than this; inf masks none."""
    beta: float = 0.0
    """The weight of the KL to the reference."""
    reference: str | Path | None = None
    """The model for the KL. By default the student as it started."""
    reference_memory_gb: float | None = None
    """GiB for the reference's weights; what does not fit is streamed. By default the memory plan chooses."""

    length_penalty: float = 0.0
    """For rows without an effort: what a reply loses if it uses all the tokens that it may."""
    effort_length_penalties: Mapping[str, float] = field(default_factory=dict)
    """The same by effort. By default 0.2, 0.1 and 0.02."""
    length_penalty_cap: float = 1.0
    """The most that a reply loses for its length."""

    judge_votes: int = 4
    """With the reward judge, how often the student judges each response, in shuffled orders."""
    judge_new_tokens: int = 512
    """The most tokens in a judgement."""

    FREE: ClassVar[frozenset[str]] = SamplingConfig.FREE | {"reference_memory_gb", "reward_timeout", "reward_patience"}
    RECIPE: ClassVar[str] = "grpo"
    PLAIN_NEW_TOKENS: ClassVar[int] = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(2, "group_size")
        self._require_counts(1, "top_k", "judge_votes", "judge_new_tokens", "reward_patience")
        self._require_amounts("clip_low", "clip_high", "beta", "reference_memory_gb", "reward_timeout")
        self._require_amounts("length_penalty", "length_penalty_cap")
        for effort, weight in self._by_effort("effort_length_penalties"):
            if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
                raise ValueError(f"the length penalty of effort {effort!r} must be finite and not negative: {weight!r}")
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size})")
        if not self.temperature or self.top_k == 1:
            raise ValueError("greedy samples of a prompt are all the same, so GRPO would learn nothing from them")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p!r}")
        if not self.delta >= 0:
            raise ValueError(f"delta must not be negative, got {self.delta!r}")
        if self.reference is not None and not self.beta:
            raise ValueError("reference needs a beta above zero")
        if isinstance(self.rewards, str) or not isinstance(self.rewards, Sequence | Mapping):
            raise ValueError(f"rewards must be a list of rewards or map names to them, got {self.rewards!r}")

    @property
    def support_width(self) -> int | None:
        """The most tokens that a sample is drawn from, or None for the whole vocabulary."""
        return self.top_k or (WIDEST_NUCLEUS if self.top_p < 1 else None)

    def penalty_weight(self, effort: str | None) -> float:
        if effort is None:
            return self.length_penalty
        return self.effort_length_penalties.get(effort, EFFORT_PENALTIES[effort])
