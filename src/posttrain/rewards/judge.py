"""A generative reward model: a language model, often the actor itself, scores each group's responses by a rubric."""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from posttrain.rewards.attempt import Attempt, Row
from posttrain.rewards.calling import Failure
from posttrain.rewards.judging import (
    DEFAULT_INSTRUCTIONS,
    DEFAULT_RUBRIC,
    HIGHEST_SCORE,
    LOWEST_SCORE,
    judging_messages,
    parse_verdict,
    rubric_of,
    transcript,
)
from posttrain.rollout import Request, Rollout

if TYPE_CHECKING:
    from posttrain.chat import ChatFormat


@dataclass(frozen=True)
class JudgeConfig:
    """How the judge is asked."""

    votes: int = 2
    """How often each response is scored. Each pair of votes sees a new order and its reverse."""
    responses_per_prompt: int = 4
    """The most responses that one judging prompt compares."""
    max_new_tokens: int = 1024
    """The most tokens of a judgement, reasoning included. One that is cut off is no vote."""
    temperature: float = 0.7
    """The judge's sampling temperature."""
    effort: str = "none"
    """The judge's reasoning effort."""
    context: int | None = None
    """The most tokens of a judging prompt and its judgement. Longer prompts are split; no response is ever cut."""
    rubric: str = DEFAULT_RUBRIC
    """For rows without a "rubric"."""
    instructions: str = DEFAULT_INSTRUCTIONS
    """What opens each judging prompt."""

    def __post_init__(self) -> None:
        for name in ("votes", "responses_per_prompt", "max_new_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"the judge's {name} must be at least 1, got {getattr(self, name)}")
        if not self.temperature >= 0:
            raise ValueError(f"the judge's temperature must be at least 0, got {self.temperature}")
        if self.context is not None and self.context <= self.max_new_tokens:
            raise ValueError(f"the judge's context of {self.context} leaves no room before its max_new_tokens")


class Judge:
    """A reward from 0 to 1: the mean of an attempt's valid votes. Give it to a Scorer like any function."""

    def __init__(
        self, generate: Callable[[list[Request]], list[Rollout]], chat: "ChatFormat", config: JudgeConfig | None = None
    ) -> None:
        self._generate, self._chat, self.config = generate, chat, config or JudgeConfig()

    def check(self, row: Row) -> None:
        rubric_of(row)

    def score(self, attempts: Sequence[Attempt]) -> list[float | Failure]:
        """Judges all groups in one call of `generate`. The order of `attempts` changes no request."""
        groups = defaultdict(list)
        for attempt in sorted(attempts, key=lambda each: each.id):
            groups[attempt.group].append(attempt)
        if len({attempt.id for attempt in attempts}) < len(attempts):
            raise ValueError("each attempt needs its own id")
        panels = [
            panel for group in groups.values() for vote in range(self.config.votes) for panel in self._ask(group, vote)
        ]
        rollouts = self._generate([request for request, _ in panels]) if panels else []
        judged = {rollout.request_id: rollout for rollout in rollouts}
        votes: dict[str, list[int]] = defaultdict(list)
        reasons: dict[str, str] = defaultdict(lambda: f"it does not fit the judge's context of {self.config.context}")
        for request, shown in panels:
            try:
                for attempt, score in zip(shown, self._read(judged[request.id], shown), strict=True):
                    votes[attempt.id].append(score)
            except ValueError as error:
                reasons |= {attempt.id: f"no valid vote: {error}" for attempt in shown}
        return [
            (fmean(votes[each.id]) - LOWEST_SCORE) / (HIGHEST_SCORE - LOWEST_SCORE)
            if each.id in votes
            else Failure(reasons[each.id])
            for each in attempts
        ]

    def _ask(self, group: list[Attempt], vote: int) -> Iterator[tuple[Request, list[Attempt]]]:
        order = random.Random(f"{group[0].id}/{vote // 2}").sample(group, len(group))
        parts = -(-len(order) // self.config.responses_per_prompt)
        for part in range(parts):  # of even sizes, since a response that is judged alone is judged differently
            yield from self._fitting(order[part::parts][:: -1 if vote % 2 else 1], vote)

    def _fitting(self, shown: list[Attempt], vote: int) -> Iterator[tuple[Request, list[Attempt]]]:
        config, first = self.config, shown[0]
        rubric = rubric_of(first.row, config.rubric)
        messages = judging_messages(first.prompt, _texts(shown), rubric, config.instructions)
        prompt_ids = self._chat.prompt(messages, effort=config.effort)
        if config.context is None or len(prompt_ids) + config.max_new_tokens <= config.context:
            digest = hashlib.sha256(json.dumps([each.id for each in shown]).encode()).hexdigest()[:16]
            id = f"judge/{first.group}/{vote}/{digest}"  # the seed is a hash of it
            yield (
                Request(id, prompt_ids, config.max_new_tokens, config.temperature, stop_ids=self._chat.stop_ids),
                shown,
            )
        elif len(shown) > 1:
            yield from self._fitting(shown[: len(shown) // 2], vote)
            yield from self._fitting(shown[len(shown) // 2 :], vote)

    def _read(self, rollout: Rollout, shown: list[Attempt]) -> list[int]:
        if rollout.finish_reason != "stop":  # "1" may be the start of "10"
            raise ValueError(f"the judgement was cut off at {self.config.max_new_tokens} tokens")
        reply = self._chat.reply(rollout.token_ids, effort=self.config.effort)
        return parse_verdict(reply.message["content"], _texts(shown))


def _texts(attempts: Sequence[Attempt]) -> list[str]:
    return [transcript(each.replies) if each.messages else each.completion for each in attempts]
