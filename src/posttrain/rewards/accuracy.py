"""pass@k, maj@k and a confidence interval, from several scored replies to each prompt."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import NormalDist, fmean, variance
from typing import Any, NamedTuple

from posttrain.rewards.math.answers import matches, read_gold
from posttrain.rewards.math.text import final_answer

_Z = NormalDist().inv_cdf(0.975)


class Reply(NamedTuple):
    text: str  # without its reasoning
    reward: float | None  # None if it could not be computed
    passes: bool
    length: int
    truncated: bool


class Outcome(NamedTuple):
    """Of one prompt's replies. It is small and holds plain values, since ranks exchange it."""

    source: str
    replies: int
    passed: int
    majority: float  # the chance that their vote picks one that passes
    rewards: list[float]
    tokens: int
    truncated: int


def outcome(source: str, replies: Sequence[Reply]) -> Outcome:
    rewards = [reply.reward for reply in replies if reply.reward is not None]
    tokens, truncated = sum(reply.length for reply in replies), sum(reply.truncated for reply in replies)
    passed = sum(reply.passes for reply in replies)
    majority = passed / len(replies) if passed in (0, len(replies)) else _majority(replies)
    return Outcome(source, len(replies), passed, majority, rewards, tokens, truncated)


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Over all the prompts, which have equally many replies, and under "sources" over those of each source."""
    by_source = defaultdict(list)
    for prompt in outcomes:
        by_source[prompt.source].append(prompt)
    return _summary(outcomes) | {"sources": {source: _summary(by_source[source]) for source in sorted(by_source)}}


def as_metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    """A summary as a run's metrics. Where there are several sources, each has its own accuracy."""
    metrics = {name: value for name, value in summary.items() if "@" in name}
    for source, own in summary["sources"].items() if len(summary["sources"]) > 1 else ():
        metrics |= {f"{name}/{source}": value for name, value in own.items() if "@" in name}
    return metrics


def pass_at(k: int, replies: int, passed: int) -> float:
    """The chance that k of the replies, drawn without replacement, include one that passes (Chen et al., 2021)."""
    return 1 - math.comb(replies - passed, k) / math.comb(replies, k)


def _summary(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    count = outcomes[0].replies
    replies, rewards = count * len(outcomes), [reward for prompt in outcomes for reward in prompt.rewards]
    ks = sorted({*(2**power for power in range(count.bit_length())), count})
    low, high = _interval([prompt.passed / count for prompt in outcomes], count)
    return {
        **{f"pass@{k}": fmean(pass_at(k, count, prompt.passed) for prompt in outcomes) for k in ks},
        f"maj@{count}": fmean(prompt.majority for prompt in outcomes),
        "pass@1_low": low,
        "pass@1_high": high,
        "reward": fmean(rewards) if rewards else None,
        "length_mean": sum(prompt.tokens for prompt in outcomes) / replies,
        "truncated_share": sum(prompt.truncated for prompt in outcomes) / replies,
        "failed_rewards": replies - len(rewards),
        "prompts": len(outcomes),
    }


def _interval(shares: Sequence[float], replies: int) -> tuple[float, float]:
    """Wilson's 95% interval. A prompt's replies are alike, so they count only as far as the prompts' spread shows."""
    mean, size = fmean(shares), float(len(shares))
    if len(shares) > 1 and 0 < mean < 1:
        worth = mean * (1 - mean) / max(variance(shares), 1e-12)
        size *= min(max(worth, 1), replies)
    center = (mean + _Z**2 / (2 * size)) / (1 + _Z**2 / size)
    half = _Z * math.sqrt(mean * (1 - mean) / size + (_Z / (2 * size)) ** 2) / (1 + _Z**2 / size)
    return max(0.0, min(mean, center - half)), min(1.0, max(mean, center + half))


def _majority(replies: Sequence[Reply]) -> float:
    """Replies vote with their marked final answers, or if none has one, with their whole text. Ties count equally."""
    marked = [final_answer(reply.text) for reply in replies]
    answers = marked if any(marked) else [reply.text.strip() for reply in replies]
    votes: dict[str, list[bool]] = {}
    for answer, reply in zip(answers, replies, strict=True):
        if answer:
            is_new = any(marked) and answer not in votes
            same = next((known for known in votes if _is_equivalent(known, answer)), answer) if is_new else answer
            votes.setdefault(same, []).append(reply.passes)
    if not votes:
        return fmean(reply.passes for reply in replies)
    most = max(map(len, votes.values()))
    return fmean(fmean(passes) for passes in votes.values() if len(passes) == most)


def _is_equivalent(known: str, answer: str) -> bool:
    with suppress(ValueError):  # it is no mathematics
        return matches(read_gold(known), answer)
    return False
