"""A GRPO run's prompts and rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from posttrain.columns import TableRow
from posttrain.recipes.grpo_config import GRPOConfig, Reward
from posttrain.rewards import (
    Judge,
    JudgeConfig,
    Scorer,
    UnitTests,
    is_judging_row,
    judging_task,
    load_reward,
    unit_tests,
)
from posttrain.rollout import Request, Rollout
from posttrain.training.cells import at_place
from posttrain.training.prompt_inputs import Prompt, PromptInputs
from posttrain.training.prompts import PromptRow

REFERENCE = "reference"
_JUDGE = "judge"
_MOST_FAULTS = 10


@dataclass(frozen=True, eq=False)
class RewardedPrompt(Prompt):
    best_position: int | None  # where a labelled judging row shows its best response

    def content(self) -> list[Any]:
        return [*super().content(), self.row.columns]


class GRPOInputs(PromptInputs[RewardedPrompt]):
    _config: GRPOConfig

    def __init__(self, config: GRPOConfig) -> None:
        self._rewards = _by_name(config.rewards)
        super().__init__(config, {REFERENCE: config.reference or config.student} if config.beta else {})
        tests = replace(unit_tests, sandbox=self.agents)  # so that single replies are tested where agents run
        self._rewards = {name: tests if each is unit_tests else each for name, each in self._rewards.items()}
        self._check_rows([*self._rows, *self._held_out_rows])
        self._encode_rows()

    def scorer(self, generate: Callable[[list[Request]], list[Rollout]]) -> Scorer:
        """`generate` is the student's, for the reward that it judges itself."""
        config = self._config

        def judge() -> Judge:
            settings = JudgeConfig(
                config.judge_votes,
                max_new_tokens=config.judge_new_tokens,
                context=self.context,
                top_k=config.support_width,
            )
            return Judge(generate, self.chat, settings)

        rewards = {name: judge() if each is None else each for name, each in self._rewards.items()}
        return Scorer(rewards, config.reward_weights, config.reward_timeout)

    def as_dealt(self, number: int, group: str) -> RewardedPrompt:
        """A judging row shows its responses in a new order each time, so that their places teach nothing."""
        prompt = self.items[number]
        if prompt.best_position is None:
            return prompt
        with at_place(prompt.row.place):
            return self._posed(prompt.row, group)

    def _check_rows(self, rows: Sequence[PromptRow]) -> None:
        """Names several bad rows at once, since a public data set seldom has only one."""
        tables = [row.columns for row in rows if isinstance(row.columns, TableRow)]
        blank = {name: None for table in tables for name in table.original}
        for table in tables:  # TRL gives a function every column of the data set, for every row
            table.original = {**blank, **table.original}
        for reward in self._rewards.values():
            if isinstance(reward, UnitTests):
                reward.check_ahead(row.columns for row in rows)
        scorer, faults = self.scorer(lambda requests: []), []
        for row in rows:
            try:
                scorer.check(row.columns)
            except ValueError as error:
                faults.append((row.place, error))
                if len(faults) == _MOST_FAULTS:
                    break
        if faults:
            (place, first), others = faults[0], "; ".join(place.rpartition(", ")[2] for place, _ in faults[1:])
            raise ValueError(f"{place}: {first}" + (f" (the next bad rows: {others})" if others else "")) from first

    def _is_agent(self, row: PromptRow) -> bool:
        return not is_judging_row(row.columns) and super()._is_agent(row)

    def _by_content(self, rows: str) -> dict[str, Any]:
        # Rewards count by name, so that a faulty one can be mended between starts.
        reference = self.frozen[REFERENCE].content_digest() if self.frozen else None
        return {"prompts": rows, "rewards": sorted(self._rewards), "reference": reference}

    def _encode(self, row: PromptRow, trains: bool) -> RewardedPrompt:
        return self._posed(row, "")

    def _posed(self, row: PromptRow, seed: str) -> RewardedPrompt:
        if is_judging_row(row.columns):
            messages, best = judging_task(row.columns, seed)
            row = replace(row, prompt=list(messages), tools=None)
        else:
            best = None
        ids = self._ids(row, row.prompt)
        readers = {f"the {name}": (len(ids), each.context_length) for name, each in self.frozen.items()}
        return RewardedPrompt(**vars(self._fit(row, ids, readers)), best_position=best)


def _by_name(rewards: Any) -> dict[str, Callable[..., Any] | None]:
    """None stands for the judge."""
    named = list(rewards.items()) if isinstance(rewards, Mapping) else [(_name(each), each) for each in rewards]
    if len(dict(named)) < len(named):
        raise ValueError(f"two rewards have the same name: {', '.join(name for name, _ in named)}")
    return {name: None if each == _JUDGE else _function(each) for name, each in named}


def _name(reward: Reward) -> str:
    if isinstance(reward, str):
        return reward.rpartition(":")[2]
    return getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)


def _function(reward: Reward) -> Callable[..., Any]:
    if isinstance(reward, str):
        return load_reward(reward)
    if not callable(reward):
        raise ValueError(f"a reward must be a function or the name of one, got {reward!r}")
    return reward
