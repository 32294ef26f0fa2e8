"""GRPO: the student samples groups of replies, rewards score them, and it moves towards the better of each group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from posttrain.agents import DEFAULT_TOOLS, AnyTool
from posttrain.data import Sample
from posttrain.losses import GRPOObjective, Head, group_advantages
from posttrain.recipes.configs import GRPOConfig
from posttrain.recipes.evaluation import held_out_accuracy
from posttrain.rewards import JudgeConfig, LengthPenalty
from posttrain.training import (
    Batch,
    Prompts,
    Rewards,
    Rollouts,
    Run,
    Trajectory,
    open_run,
    read_prompts,
    reward_metrics,
    sample_key,
    trained,
)

LogProbs = Mapping[str, Tensor]  # by sample id

_LARGEST_ADVANTAGE = 1e15  # the square of its gradient must fit in fp32


def grpo(
    config: GRPOConfig, *, engine: Any = None, tools: Sequence[AnyTool] = DEFAULT_TOOLS, optimizer: Any = None
) -> Path:
    prompts, rewards = read(config, tools)
    with open_run(config, prompts, optimizer) as run:
        rollouts = Rollouts(
            run,
            engine=engine,
            rewards=rewards,
            group_size=config.group_size,
            top_k=config.support_width,
            top_p=config.top_p,
            keep_routing=config.replay_routing,
        )
        # Here the sampler's log-probabilities are the trainer's but for their last bits, which depend on what else it
        # decoded at the time. The trainer's own take their place, so that a resumed run has the same bits.
        is_cpu_fp32 = run.world.device.type == "cpu" and run.policy.dtype == torch.float32
        differs = config.max_staleness or config.fp8_sampler or config.fp8_kv_cache
        is_exact = is_cpu_fp32 and not engine and config.engine == "local" and not differs
        for step in run.steps(partial(held_out_rewards, run, config, rollouts, rewards) if prompts.held_out else None):
            if rollouts.are_due(step):
                batches = run.distribute_steps(
                    with_advantages(config, rollouts.generate(step)), config.batch_size, sliced=True
                )
                old = own_log_probs(run, rollouts, batches) if is_exact else {}
                reference = run.teacher_log_probs("reference", batches) if config.beta else {}

            batch = batches[step % config.steps_per_rollout]
            rewards.check(run, batch)
            check_advantages(prompts, batch)
            is_on_policy = is_exact and batch is batches[0]
            loss_fn = partial(loss, run, config, batch, None if is_on_policy else old, reference)
            sums = run.forward_backward(batch, loss_fn)
            metrics = reward_metrics(batch.metadata) | {
                "tokens": sum(sample["length"] for sample in batch.metadata if sample["reward"] is not None),
                "no_advantage_share": fmean(not sample["advantage"] for sample in batch.metadata),
                "off_policy": int(sums.get("off_policy", 0)),
            }
            run.optim_step(metrics | rollouts.metrics(step), checkpoint=not rewards.may_be_dead)
    return run.out / "model"


def read(config: GRPOConfig, tools: Sequence[AnyTool] = DEFAULT_TOOLS) -> tuple[Prompts, Rewards]:
    reference = (config.reference or config.student) if config.beta else None
    prompts = read_prompts(config, reference=reference, tools=tools, rewarded=True)
    judge = JudgeConfig(config.judge_votes, max_new_tokens=config.judge_new_tokens, top_k=config.support_width)
    options: dict[str, Any] = {"timeout": config.reward_timeout, "patience": config.reward_patience, "judge": judge}
    return prompts, Rewards(prompts, config.rewards, config.reward_weights, **options)


def with_advantages(config: GRPOConfig, trajectories: Sequence[Trajectory]) -> list[Sample]:
    penalties = [length_penalty(config, trajectory) for trajectory in trajectories]
    rewards = [trajectory.reward for trajectory in trajectories]
    returns = [None if reward is None else reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
    advantages = group_advantages(returns, [trajectory.job.group for trajectory in trajectories])
    samples = []
    for trajectory, penalty, advantage in zip(trajectories, penalties, advantages, strict=True):
        sample = trajectory.sample(advantage=advantage, penalty=penalty, effort=trajectory.job.prompt.row.effort)
        if advantage is None or not (advantage or config.beta):  # it gives no gradient, so its first token stands in
            fields = {name: values[:1] for name, values in sample.fields.items()}
            sample = replace(sample, token_ids=sample.token_ids[:1], loss_mask=sample.loss_mask[:1], fields=fields)
        samples.append(sample)
    return samples


def length_penalty(config: GRPOConfig, trajectory: Trajectory) -> float:
    """All sampled tokens count, or thinking aloud in the answer would be a way round it."""
    prompt = trajectory.job.prompt
    penalty = LengthPenalty(config.penalty_weight(prompt.row.effort), config.length_penalty_cap)
    return penalty(trajectory.length, prompt.longest - len(prompt.token_ids))


def loss(
    run: Run,
    config: GRPOConfig,
    batch: Batch,
    old: LogProbs | None,
    reference: LogProbs,
    hidden: Tensor,
    head: Head,
    samples: Sequence[Sample],
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the mean over all ranks' samples that have a reward.

    `old` is None on-policy. Where it lacks a sample, the sampler's log-probabilities serve.
    """
    sampled = old_log_probs = trained(samples, hidden.device, "logprobs")
    if old and all(sample.id in old for sample in samples):
        old_log_probs = torch.cat([old[sample.id] for sample in samples])
    delta = None if math.isinf(config.delta) else config.delta
    output = run.grpo(
        hidden,
        head,
        samples,
        None if old is None else old_log_probs,
        torch.cat([reference[sample.id] for sample in samples]) if config.beta else None,
        GRPOObjective(config.clip_low, config.clip_high, config.beta, delta),
        1 / sum(sample["reward"] is not None for sample in batch.metadata),
    )
    if config.beta:
        run.replies.note_kl(samples, output.kl)
    gaps = (output.log_probs - sampled).abs()
    means = {"entropy": output.entropy, "clipped_share": output.clipped, "logprob_gap": gaps}
    means |= {"kl": output.kl} if config.beta else {}
    metrics = {name: values.double() / batch.trained_tokens for name, values in means.items()}
    return output.loss, metrics | {"off_policy": output.masked.sum()}


def own_log_probs(run: Run, rollouts: Rollouts, batches: Sequence[Batch]) -> LogProbs:
    """The trainer's, for a rollout batch's steps after the first. They are saved, since those weights will be gone."""

    def measure(hidden: Tensor, head: Head, samples: Sequence[Sample]) -> dict[str, list[float]]:
        pieces = run.log_probs(hidden, head, samples).nan_to_num().split([sample.trained_tokens for sample in samples])
        return {key(sample): piece.tolist() for sample, piece in zip(samples, pieces, strict=True)}

    def key(sample: Sample) -> str:
        return sample_key(sample.id, sample.token_ids.numpy()) + str(getattr(sample, "rank", ""))  # of a slice

    if len(batches) > 1 and run.step % len(batches) == 0:
        parts = [part for batch in batches[1:] for part in run.forward(batch, measure)]
        rollouts.save(run.step, "log-probs", {name: values for part in parts for name, values in part.items()})
    saved = rollouts.saved(run.step, "log-probs")
    later = (sample for batch in batches[1:] for sample in batch.samples)
    return {sample.id: torch.tensor(saved[key(sample)]) for sample in later if key(sample) in saved}


def check_advantages(prompts: Prompts, batch: Batch) -> None:
    largest = max(batch.metadata, key=lambda sample: abs(sample["advantage"] or 0))
    if abs(advantage := largest["advantage"] or 0) > _LARGEST_ADVANTAGE:
        place = prompts.items[largest["number"]].place
        raise FloatingPointError(f"the gradient would overflow; the largest advantage is {advantage:g}, for {place}")


def held_out_rewards(run: Run, config: GRPOConfig, rollouts: Rollouts, rewards: Rewards) -> dict[str, float]:
    trajectories = rollouts.held_out()
    own = [
        trajectory.sample(penalty=length_penalty(config, trajectory), effort=trajectory.job.prompt.row.effort).metadata
        for trajectory in trajectories
    ]
    return held_out_accuracy(run, rewards, trajectories) | reward_metrics(run.world.gather(own))
