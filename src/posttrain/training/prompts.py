"""Prompts to sample from: their tokens, the room that their replies have, and what their teachers read."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from posttrain.agents import DEFAULT_TOOLS, AgentConfig, Episode, Tool, tool_schemas
from posttrain.chat import DeepSeekFormat
from posttrain.columns import known_weights, weights_in
from posttrain.data import Sample
from posttrain.rewards import is_judging_row, judging_task
from posttrain.rollout import Request, Rollout, to_sample
from posttrain.rows import cells
from posttrain.rows.cells import Messages, at_place
from posttrain.rows.tables import read_rows
from posttrain.training.config import REFERENCE, Rows, SamplingConfig
from posttrain.training.dataset import Dataset


@dataclass(frozen=True)
class Row:
    place: str
    prompt: str | Messages
    tools: list[Mapping[str, Any]] | None
    effort: str | None
    columns: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Prompt:
    row: Row
    token_ids: np.ndarray
    new_tokens: int  # the most in one reply
    longest: int  # with the prompt, and for an agent with all its turns
    is_agent: bool
    teachers: Mapping[str, float]  # all above zero
    teacher_ids: Mapping[str, np.ndarray]  # for the teachers that have a system prompt
    completion: tuple[np.ndarray, np.ndarray] | None  # the row's own: the tokens before it, and its tokens
    best_position: int | None  # where a labelled judging row shows its best response

    @property
    def place(self) -> str:
        return self.row.place


class Job(NamedTuple):
    """One reply or episode to sample."""

    request: Request  # its id also decides the seed
    group: str  # shared by the jobs that one draw of a prompt gives
    number: int  # of the prompt, among the items
    prompt: Prompt

    @property
    def id(self) -> str:
        return self.request.id


@dataclass
class Trajectory:
    """What a job gave. Each turn's prompt extends the turn before it."""

    job: Job
    turns: Sequence[Rollout]
    episode: Episode | None = None  # an agent's
    reward: float | None = None
    rewards: Mapping[str, float] = field(default_factory=dict)  # by name
    error: str | None = None  # why it has no reward

    @property
    def length(self) -> int:
        """The sampled tokens."""
        return sum(len(turn.token_ids) for turn in self.turns)

    @property
    def response_ids(self) -> list[int]:
        """All that follows the prompt, an agent's tool results included."""
        return [*self.turns[-1].request.prompt_ids[len(self.turns[0].request.prompt_ids) :], *self.turns[-1].token_ids]

    def sample(self, **metadata: Any) -> Sample:
        """Only sampled tokens are trained. The field "logprobs" has the sampler's log-probabilities."""
        job, truncated = self.job, self.turns[-1].finish_reason == "length"
        scores = {"reward": self.reward, "rewards": self.rewards, "error": self.error}
        metadata = _metadata(job, self.length, truncated) | scores | metadata
        labels = {"teachers": job.prompt.teachers, "group": job.group, "reward": self.reward}
        return to_sample(job.id, self.turns, metadata=metadata, **labels)


class Prompts(Dataset[Prompt]):
    """Made by `read_prompts`."""

    config: SamplingConfig

    def __init__(
        self,
        config: SamplingConfig,
        frozen: Mapping[str, str | Path],
        weights: Mapping[str, float],
        system_prompts: Mapping[str, str],
        tools: Sequence[Tool],
        rewarded: bool,
    ) -> None:
        super().__init__(config, frozen)
        self.tools, self._weights, self._system_prompts, self._rewarded = tools, weights, system_prompts, rewarded
        self.agents = AgentConfig(
            max_turns=max(1, config.agent_turns),
            substrate=config.sandbox_substrate,
            image=config.sandbox_image,
            command_timeout=config.sandbox_timeout,
        )

    def posed(self, number: int, seed: str) -> Prompt:
        """A judging row shows its responses in a new order for each seed, so that their places teach nothing."""
        prompt = self.items[number]
        return prompt if prompt.best_position is None else self.encode(prompt.row, seed=seed)

    def check_rows(self, check: Callable[[list[Row]], None], key: Any = None, forks: bool = False) -> None:
        """Give all rows to `check`, which raises for a bad one."""
        check([prompt.row for prompt in self.items])

    def given_sample(self, job: Job, completion: Sequence[int] | None = None) -> Sample:
        """Of tokens that the student did not draw: these, or the row's own. Their log-probabilities are NaN."""
        prompt = job.prompt
        before, ids = (prompt.token_ids, completion) if completion else prompt.completion  # type: ignore[misc]
        return Sample.from_completion(
            job.id,
            before.tolist(),
            [int(token) for token in ids],
            fields={"logprobs": torch.tensor([0.0] * len(before) + [torch.nan] * len(ids))},
            teachers=prompt.teachers,
            group=job.group,
            metadata=_metadata(job, len(ids), int(ids[-1]) not in self.end_ids),
        )

    def seen_by(self, teacher: str, sample: Sample) -> Sample:
        """All that follows the prompt, after the teacher's own prompt."""
        if teacher not in self._system_prompts:
            return sample
        if "number" not in sample.metadata:
            raise ValueError(f"teacher {teacher!r} has a system prompt, and sample {sample.id!r} is of no prompt's job")
        prompt = self.items[sample.metadata["number"]]
        own = prompt.teacher_ids[teacher]
        # A token that spans the prompt and a given completion takes the place of the prompt's last ones.
        start = len(os.path.commonprefix([prompt.token_ids.tolist(), sample.token_ids.tolist()]))  # noqa: RUF071
        before = torch.from_numpy(own[: len(own) - (len(prompt.token_ids) - start)])
        token_ids, loss_mask = sample.token_ids[start:], sample.loss_mask[start:]
        return Sample(sample.id, torch.cat([before, token_ids]), torch.cat([before < 0, loss_mask]))

    def encode(self, row: Row, with_own_completion: bool = False, seed: str = "") -> Prompt:
        with at_place(row.place):
            best, is_agent = None, self._is_agent(row)
            if self._rewarded and is_judging_row(row.columns):
                messages, best = judging_task(row.columns, seed)
                row = replace(row, prompt=list(messages), tools=None)
            tools = tool_schemas(self.tools) if is_agent else row.tools
            weights = teachers_of(row.columns, self._weights) if self._weights else {}
            teachers = {name: weight for name, weight in sorted(weights.items()) if weight}
            ids = self.checked(self.chat.prompt(row.prompt, tools, row.effort))
            own = {
                name: self.checked(self.chat.prompt(cells.with_system(row.prompt, text), tools, row.effort))
                for name, text in self._system_prompts.items()
                if name in teachers
            }
            has_completion = with_own_completion and row.columns.get("completion")
            completion = self._completion(row, tools, teachers) if has_completion else None
            limits = {name: (len(ids), limit) for name, limit in self.limits(row.effort).items()}
            for name in teachers or self.teachers:
                if context := self.teachers[name].context_length:
                    reader = f"teacher {name!r}" if teachers else f"the {name}"
                    limits[f"the context of {reader}"] = len(own.get(name, ids)), context
            given = sum(map(len, completion)) - len(ids) if completion else 0
            new_tokens, room = self._room(row, limits, given)
            longest = len(ids) + (room if is_agent else max(given, new_tokens))
            return Prompt(row, ids, new_tokens, longest, is_agent, teachers, own, completion, best)

    def content(self, prompt: Prompt) -> list[Any]:
        """What must stay the same for a run to resume. A plain row's room follows from the run's settings."""
        content = [prompt.token_ids.tolist(), *[prompt.row.columns] * prompt.is_agent]
        content += [prompt.longest] * (prompt.is_agent or prompt.row.effort is not None)
        if prompt.teachers:
            content += [sorted(prompt.teachers.items()), prompt.completion and prompt.completion[1].tolist()]
        return content + [prompt.row.columns] * self._rewarded

    def _is_agent(self, row: Row) -> bool:
        if not self.config.agent_turns or (self._rewarded and is_judging_row(row.columns)):
            return False
        if (choice := str(row.columns.get("agent", True)).strip().lower()) in ("false", "0"):
            return False
        if choice not in ("true", "1"):
            raise ValueError(f"agent must be true or false, got {row.columns['agent']!r}")
        if not isinstance(self.chat, DeepSeekFormat):
            raise ValueError("an agent needs the deepseek-v4 chat format; `posttrain add-tokens` prepares a model")
        if isinstance(row.prompt, str) or row.tools:
            raise ValueError('an agent\'s prompt is messages, with no tools of its own; or give the row "agent": false')
        self.agents.check(row.columns)
        return True

    def _completion(self, row: Row, tools: Any, teachers: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that `sft` would train."""
        completion = cells.text_or_messages(row.columns["completion"], "completion")
        if isinstance(row.prompt, str):
            if not isinstance(completion, str):
                raise ValueError("after a prompt that is text, the completion must be text")
            closing_ids, heaviest = self.vocabulary.closing_ids, max(teachers, key=teachers.__getitem__, default="")
            end = closing_ids.get(heaviest, self.tokenizer.eos_token_id)
            sequence = self.chat.text_sequence(row.prompt, completion, end)
        elif isinstance(completion, str) or len(completion) == 1:
            [sequence] = self.chat.sequences(cells.with_completion(row.prompt, completion), tools, row.effort)
        else:
            raise ValueError(f"the completion must be text or one reply, got {len(completion)} messages")
        trained = self.checked(list(itertools.compress(sequence.token_ids, sequence.loss_mask)))
        return self.checked(sequence.token_ids[: sequence.loss_mask.index(True)]), trained

    def _room(self, row: Row, limits: Mapping[str, tuple[int, int]], given: int) -> tuple[int, int]:
        """For one reply, and for all that follows the prompt. A limit comes with the prompt's length under it."""
        config = self.config
        needed = max(given, config.plain_new_tokens if row.effort is None else 1)
        for name, (read, limit) in limits.items():
            if read + needed > limit:
                raise ValueError(f"{read} prompt tokens and up to {needed} new ones do not fit {name} ({limit} tokens)")
        room = min((limit - read for read, limit in limits.values()), default=config.window("high"))
        return config.plain_new_tokens if row.effort is None else min(room, config.max_new_tokens or room), room


def read_prompts(
    config: SamplingConfig,
    *,
    teachers: Mapping[str, str | Path] | None = None,
    teacher_weights: Mapping[str, float] | None = None,
    teacher_system_prompts: Mapping[str, str] | None = None,
    reference: str | Path | None = None,
    tools: Sequence[Tool] = DEFAULT_TOOLS,
    completions: bool = False,
    rewarded: bool = False,
) -> Prompts:
    """`config.prompts` and `config.eval_prompts`.

    A row's column "teacher" chooses among `teachers`; a `reference` is one frozen model that scores every row. `tools`
    are an agent's. With `completions`, a row's own is tokenized too. With `rewarded`, a row's other columns count as
    its content, and a judging row becomes a prompt to judge.
    """
    if teachers and reference:
        raise ValueError("give teachers or a reference, not both")
    rows = prompt_rows(config.prompts, config.effort)
    held_out = [] if config.eval_prompts is None else prompt_rows(config.eval_prompts, config.effort)
    weights: dict[str, float] = {}
    if teachers:
        with at_place("teacher_weights"):
            given = teacher_weights or dict.fromkeys(teachers, 1 / len(teachers))
            weights = dict.fromkeys(teachers, 0.0) | _checked_weights(given, teachers)
    frozen = {REFERENCE: reference} if reference else teachers or {}
    prompts = Prompts(config, frozen, weights, teacher_system_prompts or {}, tools, rewarded)
    prompts.items = [prompts.encode(row, with_own_completion=completions) for row in rows]
    prompts.items += [prompts.encode(row) for row in held_out]
    prompts.training_count = len(rows)
    prompts.record_rows("prompts", prompts.content)
    if not teachers:
        prompts.settings[REFERENCE] = prompts.settings.pop("teachers", {}).get(REFERENCE)
    return prompts


def prompt_rows(source: Rows, default_effort: str | None = None) -> list[Row]:
    rows = []
    for place, row in read_rows(source, "prompt"):
        with at_place(place):
            prompt = cells.with_system_column(row, cells.text_or_messages(row["prompt"], "prompt"))
            if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and "task" not in prompt[-1]:
                raise ValueError("the last message is the assistant's, so there is nothing to answer; remove it")
            tools, effort = cells.tools_of(row), cells.effort_of(row, default_effort)
            rows.append(Row(place, prompt, tools, effort, row | {"prompt": prompt}))
    if not rows:
        raise ValueError(f"{source}: no prompts" if isinstance(source, str | os.PathLike) else "there are no prompts")
    return rows


def teachers_of(row: Mapping[str, Any], defaults: Mapping[str, float]) -> Mapping[str, float]:
    """`defaults` names every teacher, and serves the rows that name none."""
    if "teachers" in row and "teacher" not in row:
        raise ValueError('the column is called "teacher", also for several')
    given = weights_in(row.get("teacher"), "teacher", defaults)
    return _checked_weights(given, defaults) if given else defaults


def _checked_weights(weights: Mapping[str, Any], teachers: Mapping[str, Any]) -> dict[str, float]:
    checked = known_weights(weights, "teacher", teachers)
    for name, weight in checked.items():
        if weight < 0:
            raise ValueError(f"the weight of teacher {name!r} must not be negative, got {weight:g}")
    if not any(checked.values()):
        raise ValueError("no teacher has a weight above zero")
    return checked


def _metadata(job: Job, length: int, truncated: bool) -> dict[str, Any]:
    """Every rank can read it of every sample."""
    return {"number": job.number, "prompt_length": len(job.prompt.token_ids), "length": length, "truncated": truncated}
