"""Turns the student's groups of replies into samples with advantages."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerState

from posttrain.data import Sample
from posttrain.losses import group_advantages
from posttrain.models.routing import has_routing
from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.grpo_inputs import GRPOInputs, RewardedPrompt
from posttrain.recipes.grpo_saved import LOG, REWARDS, SavedValues, sample_key
from posttrain.rewards import Attempt, LengthPenalty
from posttrain.rollout import Rollout, RolloutClient, to_sample
from posttrain.training.progress import say
from posttrain.training.run import Run
from posttrain.training.sampling import Completion, Job, StudentSampler


class Scored(NamedTuple):
    reward: float | None  # None where it could not be computed
    by_name: dict[str, float]
    error: str | None  # then, the first failure of its batch


class Outcome(NamedTuple):
    """What a step's metrics need of a sample. It travels as the sample's metadata, which every rank can read."""

    reward: float | None
    by_name: dict[str, float]
    error: str | None
    number: int  # of its prompt, among the inputs' items
    penalty: float
    prompt_length: int
    length: int
    truncated: bool
    effort: str | None
    advantage: float | None = None


class GroupSource:
    """Each method returns this rank's share."""

    def __init__(self, run: Run, config: GRPOConfig, inputs: GRPOInputs) -> None:
        self._run, self._config, self._inputs = run, config, inputs
        keep_routing = config.replay_routing and has_routing(run.student.model)
        self._student = StudentSampler(run, config, inputs, config.support_width, config.top_p, keep_routing)

    def training(self, after_step: int) -> list[Sample]:
        """The rollout batch for the `steps_per_rollout` steps that follow `after_step`."""
        config = self._config
        dealt = map(self._posed, self._student.dealt(after_step, config.batch_size // config.group_size))
        groups = [[job._replace(id=f"{job.id}-{index:04}") for index in range(config.group_size)] for job in dealt]
        last_step = after_step + config.steps_per_rollout
        return self._student.sample(last_step, LOG, groups, partial(self._samples, after_step))

    def held_out(self) -> list[Outcome]:
        log, jobs = self._student.held_out()
        return self._student.sample(self._run.step, log, [[self._posed(job)] for job in jobs], self._evaluated)

    def _posed(self, job: Job) -> Job:
        return job._replace(prompt=self._inputs.as_dealt(job.number, job.group))

    def _evaluated(self, client: RolloutClient, completions: list[Completion]) -> list[Outcome]:
        return list(map(self._outcome, completions, self._score(self._run.step, client, completions)))

    def _samples(self, after_step: int, client: RolloutClient, completions: list[Completion]) -> list[Sample]:
        outcomes = list(map(self._outcome, completions, self._score_once(after_step, client, completions)))
        returns = [None if each.reward is None else each.reward - each.penalty for each in outcomes]
        advantages = group_advantages(returns, [each.job.group for each in completions])
        samples = []
        for (job, turns, _), outcome, advantage in zip(completions, outcomes, advantages, strict=True):
            metadata = outcome._replace(advantage=advantage)._asdict()
            sample = to_sample(job.id, turns, group=job.group, reward=outcome.reward, metadata=metadata)
            gives_gradient = advantage is not None and (advantage or self._config.beta)
            samples.append(sample if gives_gradient else _placeholder(sample))
        return samples

    def _score_once(self, after_step: int, client: RolloutClient, completions: list[Completion]) -> list[Scored]:
        """A reward may be random, keep state or cost money, so a resumed run reads what it first gave."""
        saved = SavedValues(self._run.folder.path, after_step + self._config.steps_per_rollout, REWARDS)
        keys = [sample_key(job.id, _response_ids(turns)) for job, turns, _ in completions]
        known = saved.load()
        if not all(key in known for key in keys):
            known = dict(zip(keys, self._score(after_step, client, completions), strict=True)) | known
            saved.save({key: known[key] for key in keys})
        return [Scored(*known[key]) for key in keys]

    def _score(self, step: int, client: RolloutClient, completions: list[Completion]) -> list[Scored]:
        config = self._config
        lost = {job.id: episode.error for job, _, episode in completions if episode and episode.error}
        attempts = [self._attempt(completion) for completion in completions if completion.job.id not in lost]
        epochs_per_step = config.batch_size // config.group_size / self._inputs.training_count
        state = TrainerState(
            epoch=step * epochs_per_step,
            global_step=step,
            max_steps=config.steps,
            num_train_epochs=math.ceil(config.steps * epochs_per_step),
            is_world_process_zero=self._run.world.leads,
        )
        scores = self._inputs.scorer(client.generate).score(attempts, state)
        if errors := [*(f"the sandbox of {name} failed: {error}" for name, error in lost.items()), *scores.errors]:
            say(f"warning: {errors[0]}" + (f" (and {len(errors) - 1} more)" if errors[1:] else ""))
        scored = {name: Scored(None, {}, errors[0]) for name in lost}
        for place, (attempt, total) in enumerate(zip(attempts, scores.totals, strict=True)):
            by_name = {name: value for name, values in scores.by_name.items() if (value := values[place]) is not None}
            scored[attempt.id] = Scored(total, by_name, errors[0] if total is None else None)
        return [scored[completion.job.id] for completion in completions]

    def _outcome(self, completion: Completion, scored: Scored) -> Outcome:
        job, turns, _ = completion
        prompt = job.prompt
        # All sampled tokens count, or thinking aloud in the answer would be a way round the penalty.
        length = sum(len(turn.token_ids) for turn in turns)
        penalty = LengthPenalty(self._config.penalty_weight(prompt.row.effort), self._config.length_penalty_cap)
        return Outcome(
            *scored,
            number=job.number,
            penalty=penalty(length, prompt.longest - len(prompt.token_ids)),
            prompt_length=len(prompt.token_ids),
            length=length,
            truncated=turns[-1].finish_reason == "length",
            effort=prompt.row.effort,
        )

    def _attempt(self, completion: Completion) -> Attempt:
        job, turns, episode = completion
        assert isinstance(job.prompt, RewardedPrompt)
        row = job.prompt.row
        raw = self._inputs.tokenizer.decode(_response_ids(turns), skip_special_tokens=True)
        if episode is not None:
            return replace(episode.attempt(job.group), raw_completion=raw)
        (turn,) = turns
        attempt = Attempt(
            job.id,
            job.group,
            row.prompt,
            completion="",
            token_ids=turn.token_ids,
            finish_reason=turn.finish_reason,
            effort=row.effort,
            row=row.columns,
            best_position=job.prompt.best_position,
            raw_completion=raw,
            parsed_message=None if isinstance(row.prompt, str) else self._parsed_message(turn),
        )
        if isinstance(row.prompt, str):
            ids = turn.token_ids[: -1 if turn.finish_reason == "stop" else None]
            return replace(attempt, completion=self._inputs.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        try:
            message, reasoning_tokens = self._inputs.chat.reply(turn.token_ids, row.effort)
        except ValueError:  # reasoning that never ends, or a broken call, is the student's fault and is no answer
            return attempt
        return replace(
            attempt,
            completion=message["content"],
            reasoning=message.get("reasoning_content") or "",
            reasoning_tokens=reasoning_tokens,
            messages=[*row.prompt, message] if message.get("tool_calls") else (),
        )

    def _parsed_message(self, turn: Rollout) -> dict[str, Any] | None:
        """What TRL gives its rewards if the tokenizer says how to parse a reply."""
        tokenizer = self._inputs.tokenizer
        if getattr(tokenizer, "response_template", None) is None:
            return None
        try:
            message = tokenizer.parse_response(turn.token_ids, prefix=list(turn.request.prompt_ids))
            content = message.get("content") or ""
        except (ValueError, TypeError, AttributeError):  # it is malformed
            return None
        return message | {"content": content.removesuffix(tokenizer.eos_token) if isinstance(content, str) else content}


def _response_ids(turns: Sequence[Rollout]) -> list[int]:
    """All that follows the prompt, an agent's tool results included."""
    return [*turns[-1].request.prompt_ids[len(turns[0].request.prompt_ids) :], *turns[-1].token_ids]


def _placeholder(sample: Sample) -> Sample:
    """Its first token alone, which keeps the sample's place in the step and costs no pass."""
    fields = {name: values[:1] for name, values in sample.fields.items()}
    return replace(sample, token_ids=sample.token_ids[:1], loss_mask=sample.loss_mask[:1], fields=fields)


def reward_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Means over the samples whose reward could be computed."""
    scored = [each for each in outcomes if each.reward is not None]
    values: dict[str, list[Any]] = {"reward": [each.reward for each in scored]}
    for outcome in scored:
        for name, value in outcome.by_name.items():
            values.setdefault(f"reward/{name}", []).append(value)
        values.setdefault("penalty", []).append(outcome.penalty)
        if outcome.effort is not None:
            values.setdefault(f"length_mean/{outcome.effort}", []).append(outcome.length)
    return {name: fmean(each) for name, each in values.items() if each} | {
        "failed_rewards": len(outcomes) - len(scored)
    }
