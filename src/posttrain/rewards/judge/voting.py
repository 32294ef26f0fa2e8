"""A generative reward model: a language model, often the actor itself, scores each group's responses by a rubric."""

import hashlib
import json
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from posttrain.columns import Row
from posttrain.rewards.calling import Failure
from posttrain.rewards.functions import Attempt
from posttrain.rewards.judge import prompt
from posttrain.rewards.shortening import shorten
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
    """The most tokens of a judging prompt and its judgement. Longer ones are split; a lone response is shortened."""
    rubric: str = prompt.DEFAULT_RUBRIC
    """For rows without a "rubric"."""
    instructions: str = prompt.DEFAULT_INSTRUCTIONS
    """What opens each judging prompt."""
    top_k: int | None = None
    """Sample from at most this many tokens. A server that keeps the support needs it."""

    def __post_init__(self) -> None:
        for name in ("votes", "responses_per_prompt", "max_new_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"the judge's {name} must be at least 1, got {getattr(self, name)}")
        if not self.temperature >= 0:
            raise ValueError(f"the judge's temperature must be at least 0, got {self.temperature}")
        if self.context is not None and self.context <= self.max_new_tokens:
            raise ValueError(f"the judge's context of {self.context} leaves no room before its max_new_tokens")


class _Panel(NamedTuple):
    """One judging prompt."""

    request: Request
    shown: list[Attempt]
    texts: list[str]


class Judge:
    """A reward from 0 to 1: the mean of an attempt's valid votes. Give it to a Scorer like any function."""

    def __init__(
        self, generate: Callable[[list[Request]], list[Rollout]], chat: "ChatFormat", config: JudgeConfig | None = None
    ) -> None:
        self._generate, self._chat, self.config = generate, chat, config or JudgeConfig()

    def check(self, row: Row) -> None:
        prompt.rubric_of(row)

    def score(self, attempts: Sequence[Attempt]) -> list[float | Failure]:
        """Judges all groups in one call of `generate`. The order of `attempts` changes no request.

        Attempts that got no valid vote are judged alone in a second call, since one response can derail a whole prompt.
        One that derails the judge there too scores lowest, unless the judge scored none of its group.
        """
        if len({attempt.id for attempt in attempts}) < len(attempts):
            raise ValueError("each attempt needs its own id")
        ordered, groups = sorted(attempts, key=lambda attempt: attempt.id), defaultdict(list)
        for attempt in ordered:
            groups[attempt.group].append(attempt)
        votes: dict[str, list[int]] = defaultdict(list)
        reasons: dict[str, str] = defaultdict(lambda: f"its task fills the judge's context of {self.config.context}")

        def poll(groups: Iterable[list[Attempt]], stage: str) -> None:
            numbers = range(self.config.votes)
            panels = [panel for group in groups for vote in numbers for panel in self._ask(group, vote, stage)]
            rollouts = self._generate([panel.request for panel in panels]) if panels else []
            for panel, rollout in zip(panels, rollouts, strict=True):
                try:
                    for attempt, score in zip(panel.shown, self._read(rollout, panel.texts), strict=True):
                        votes[attempt.id].append(score)
                except ValueError as error:
                    reasons.update({attempt.id: f"no valid vote: {error}" for attempt in panel.shown})

        poll(groups.values(), "judge")
        poll([[attempt] for attempt in ordered if attempt.id not in votes], "rejudge")
        # Were such a response masked, a bad one would do best to derail the judge.
        judged = {attempt.group for attempt in attempts if attempt.id in votes}
        lowest, highest = prompt.LOWEST_SCORE, prompt.HIGHEST_SCORE
        return [
            (fmean(votes.get(attempt.id, [lowest])) - lowest) / (highest - lowest)
            if attempt.group in judged
            else Failure(reasons[attempt.id])
            for attempt in attempts
        ]

    def _ask(self, group: list[Attempt], vote: int, stage: str) -> Iterator[_Panel]:
        order = random.Random(f"{group[0].id}/{vote // 2}").sample(group, len(group))
        parts = -(-len(order) // self.config.responses_per_prompt)
        for part in range(parts):  # of even sizes, since a response that is judged alone is judged differently
            yield from self._fitting(order[part::parts][:: -1 if vote % 2 else 1], vote, stage)

    def _fitting(self, shown: list[Attempt], vote: int, stage: str) -> Iterator[_Panel]:
        config, first, texts = self.config, shown[0], list(map(_text, shown))
        room = sys.maxsize if config.context is None else config.context - config.max_new_tokens

        def encode(*texts: str) -> list[int]:
            rubric = prompt.rubric_of(first.row, config.rubric)
            messages = prompt.judging_messages(first.prompt, texts, rubric, config.instructions)
            return self._chat.prompt(messages, effort=config.effort)

        prompt_ids = encode(*texts)
        if len(prompt_ids) > room and len(shown) == 1:  # were it masked, rambling on would escape every penalty
            texts = [shorten(texts[0], room, encode)]
            prompt_ids = encode(*texts)
        if len(prompt_ids) <= room:
            content = json.dumps([[attempt.id for attempt in shown], prompt_ids])
            digest = hashlib.sha256(content.encode()).hexdigest()[:16]
            id = f"{stage}/{first.group}/{vote}/{digest}"  # the seed is a hash of it
            id += f"/top{config.top_k}" if config.top_k else ""  # a log refuses another request under a known id
            request = Request(
                id,
                prompt_ids,
                config.max_new_tokens,
                config.temperature,
                stop_ids=self._chat.stop_ids,
                top_k=config.top_k,
            )
            yield _Panel(request, shown, texts)
        elif len(shown) > 1:
            yield from self._fitting(shown[: len(shown) // 2], vote, stage)
            yield from self._fitting(shown[len(shown) // 2 :], vote, stage)

    def _read(self, rollout: Rollout, texts: list[str]) -> list[int]:
        if rollout.finish_reason != "stop":  # "1" may be the start of "10"
            raise ValueError(f"the judgement was cut off at {self.config.max_new_tokens} tokens")
        reply = self._chat.reply(rollout.token_ids, self.config.effort, tools=[])  # it may quote an agent's call
        return prompt.parse_verdict(reply.message["content"], texts)


def _text(attempt: Attempt) -> str:
    text = prompt.transcript(attempt.replies) if attempt.messages else attempt.completion
    return text.encode(errors="replace").decode()  # JSON in a call can hold a lone surrogate, which no tokenizer takes
