"""Turns the student's groups of replies into samples with advantages."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from posttrain.data import Sample
from posttrain.losses import group_advantages
from posttrain.models.routing import has_routing
from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.grpo_inputs import GRPOInputs, RewardedPrompt
from posttrain.rewards import Attempt, LengthPenalty
from posttrain.rollout import RolloutClient, to_sample
from posttrain.training.progress import say
from posttrain.training.run import Run
from posttrain.training.sampling import Completion, Job, StudentSampler


class Outcome(NamedTuple):
    """What a step's metrics need of a sample. It travels as the sample's metadata, which every rank can read."""

    reward: float | None  # None where it could not be computed
    by_name: dict[str, float]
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
        return self._student.sample(after_step + config.steps_per_rollout, "student", groups, self._samples)

    def held_out(self) -> list[Outcome]:
        log, jobs = self._student.held_out()
        return self._student.sample(self._run.step, log, [[self._posed(job)] for job in jobs], self._outcomes)

    def _posed(self, job: Job) -> Job:
        return job._replace(prompt=self._inputs.as_dealt(job.number, job.group))

    def _samples(self, client: RolloutClient, completions: list[Completion]) -> list[Sample]:
        outcomes = self._outcomes(client, completions)
        returns = [None if each.reward is None else each.reward - each.penalty for each in outcomes]
        advantages = group_advantages(returns, [each.job.group for each in completions])
        samples = []
        for (job, turns, _), outcome, advantage in zip(completions, outcomes, advantages, strict=True):
            metadata = outcome._replace(advantage=advantage)._asdict()
            sample = to_sample(job.id, turns, group=job.group, reward=outcome.reward, metadata=metadata)
            gives_gradient = advantage is not None and (advantage or self._config.beta)
            samples.append(sample if gives_gradient else _placeholder(sample))
        return samples

    def _outcomes(self, client: RolloutClient, completions: list[Completion]) -> list[Outcome]:
        lost = {each.job.id: each.episode.error for each in completions if each.episode and each.episode.error}
        attempts = [self._attempt(each) for each in completions if each.job.id not in lost]
        scores = self._inputs.scorer(client.generate).score(attempts)
        if errors := [*(f"the sandbox of {name} failed: {error}" for name, error in lost.items()), *scores.errors]:
            say(f"warning: {errors[0]}" + (f" (and {len(errors) - 1} more)" if errors[1:] else ""))
        places = {attempt.id: place for place, attempt in enumerate(attempts)}
        outcomes = []
        for job, turns, _ in completions:
            prompt, place = job.prompt, places.get(job.id)
            values = {} if place is None else {name: each[place] for name, each in scores.by_name.items()}
            # All sampled tokens count, or thinking aloud in the answer would be a way round the penalty.
            length = sum(len(turn.token_ids) for turn in turns)
            penalty = LengthPenalty(self._config.penalty_weight(prompt.row.effort), self._config.length_penalty_cap)
            outcomes.append(
                Outcome(
                    reward=None if place is None else scores.totals[place],
                    by_name={name: value for name, value in values.items() if value is not None},
                    penalty=penalty(length, prompt.longest - len(prompt.token_ids)),
                    prompt_length=len(prompt.token_ids),
                    length=length,
                    truncated=turns[-1].finish_reason == "length",
                    effort=prompt.row.effort,
                )
            )
        return outcomes

    def _attempt(self, completion: Completion) -> Attempt:
        job, turns, episode = completion
        assert isinstance(job.prompt, RewardedPrompt)
        row = job.prompt.row
        if episode is not None:
            return episode.attempt(job.group)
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
