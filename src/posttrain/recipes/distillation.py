"""On-policy distillation: the student samples, its teachers score, and the fused KL trains."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.agents import DEFAULT_TOOLS, AnyTool
from posttrain.data import Sample
from posttrain.losses import Head, fused_jsd, fused_log_probs
from posttrain.recipes.configs import DistillConfig
from posttrain.recipes.evaluation import held_out_accuracy, teachers_accuracy
from posttrain.training import Job, Prompts, Rewards, Rollouts, Run, open_run, read_prompts

_NEXT_TO_NOTHING = 1e-4


def distill(
    config: DistillConfig, *, engine: Any = None, tools: Sequence[AnyTool] = DEFAULT_TOOLS, optimizer: Any = None
) -> Path:
    prompts = read(config, tools)
    options: dict[str, Any] = {"timeout": config.reward_timeout, "held_out_only": True}
    rewards = Rewards(prompts, config.rewards, config.reward_weights, **options) if config.rewards else None
    with open_run(config, prompts, optimizer) as run:
        rollouts = Rollouts(run, engine=engine)
        evaluate = partial(held_out_metrics, run, config, rollouts, rewards, {})
        for step in run.steps(evaluate if prompts.held_out else None):
            if not step and not config.teacher_warmup_steps:
                warn_of_unreachable_end_tokens(run, prompts)

            if rollouts.are_due(step):
                samples, jobs = warm_up(run, config, prompts, rollouts)
                samples += [trajectory.sample() for trajectory in rollouts.generate(step, jobs)]
                batches = run.distribute_steps(samples, config.batch_size, sliced=True)
                with run.timed("teachers", len(batches)):
                    # Also the steps that an earlier start has done, or the rounding would depend on where it stopped.
                    run.teachers.clear()
                    run.teachers.score(sample for batch in batches for sample in batch.samples)

            batch = batches[step % config.steps_per_rollout]
            beta = 0.0 if step < config.teacher_warmup_steps else config.beta_of_jsd
            run.teachers.expect(filter(None, batch.micro_batches))
            run.forward_backward(batch, partial(divergence, run, config, beta, batch.trained_tokens))
            run.optim_step(rollouts.metrics(step))
    return run.out / "model"


def read(config: DistillConfig, tools: Sequence[AnyTool] = DEFAULT_TOOLS) -> Prompts:
    return read_prompts(
        config,
        teachers=config.teachers,
        teacher_weights=config.teacher_weights,
        teacher_system_prompts=config.teacher_system_prompts,
        tools=tools,
        completions=bool(config.teacher_warmup_steps),
    )


def divergence(
    run: Run, config: DistillConfig, beta: float, tokens: int, hidden: Tensor, head: Head, samples: Sequence[Sample]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the mean over all ranks' `tokens`. A beta of 1 is the reverse KL, and 0 the forward."""
    weight = hidden.new_full((len(hidden),), 1 / tokens, dtype=torch.float32)
    output = run.teachers.loss(
        fused_jsd, hidden, head, samples, beta=beta, token_weight=weight, temperature=config.kl_temperature
    )
    return output.loss, {"loss": output.per_token.double() / tokens, "entropy": output.entropy.double() / tokens}


def warm_up(
    run: Run, config: DistillConfig, prompts: Prompts, rollouts: Rollouts
) -> tuple[list[Sample], list[Job] | None]:
    """This rank's samples for the rollout batch's steps of warm-up, and the jobs that are left for the student.

    They are the rows' own completions, or else those of one of a row's teachers, drawn by weight. After the warm-up
    there are none, and the rollouts choose the jobs.
    """
    first_step = run.step - run.step % config.steps_per_rollout
    if first_step >= config.teacher_warmup_steps:
        return [], None
    jobs, count = rollouts.jobs(run.step), (config.teacher_warmup_steps - first_step) * config.batch_size
    answered = [job for job in jobs[:count] if job.prompt.completion]
    samples = [prompts.given_sample(job) for job in answered[run.world.rank :: run.world.size]]
    asked: dict[str, list[Job]] = {}
    for job in jobs[:count]:
        if not job.prompt.completion:
            (teacher,) = random.Random(job.id).choices(list(job.prompt.teachers), list(job.prompt.teachers.values()))
            asked.setdefault(teacher, []).append(job)
    for teacher in sorted(asked):
        replies = rollouts.from_teacher(run.step, teacher, asked[teacher])
        samples += [prompts.given_sample(reply.job, reply.response_ids) for reply in replies]
    return samples, jobs[count:]


def held_out_metrics(
    run: Run, config: DistillConfig, rollouts: Rollouts, rewards: Rewards | None, of_teachers: dict[str, float]
) -> dict[str, float]:
    """The teachers do not change, so their scores are kept in `of_teachers`."""
    if rewards and not of_teachers:
        of_teachers |= teachers_accuracy(run, rollouts, rewards)
    trajectories = rollouts.held_out(rewards=rewards)
    scores = held_out_accuracy(run, rewards, trajectories) if rewards else {}
    return held_out_kl(run, config, [trajectory.sample() for trajectory in trajectories]) | scores | of_teachers


def held_out_kl(run: Run, config: DistillConfig, samples: Sequence[Sample]) -> dict[str, float]:
    """By teacher, the mean KL per token over the samples that give it weight."""
    results = {}
    for name in sorted(config.teachers):
        batch = run.distribute(
            [replace(sample, teachers={name: 1.0}) for sample in samples if name in sample.teachers], sliced=True
        )
        run.teachers.score(batch.samples)
        run.teachers.expect(filter(None, batch.micro_batches))
        if sums := run.measure(batch, partial(divergence, run, config, config.beta_of_jsd, batch.trained_tokens)):
            results[f"kl/{name}"] = sums["loss"]
    return results


def warn_of_unreachable_end_tokens(run: Run, prompts: Prompts) -> None:
    """Of each teacher's end token that the student would not sample after a short, finished reply."""
    own, size = prompts.student.end_ids(prompts.tokenizer), prompts.vocabulary.size
    foreign = {name: end for name, end in prompts.vocabulary.closing_ids.items() if end is not None and end not in own}
    if not foreign:
        return
    question = "What is two plus two?"
    prompt = [{"role": "user", "content": question}] if prompts.tokenizer.chat_template else question
    try:
        ids = prompts.chat.prompt(prompt) + prompts.chat.completion("Two plus two is four.")
    except ValueError:  # a tokenizer or a template that is not made for such text
        ids = prompts.items[0].token_ids.tolist()

    def probabilities(hidden: Tensor, head: Head, _: Sequence[Sample]) -> list[float]:
        ends = torch.tensor(list(foreign.values()), device=hidden.device)
        return fused_log_probs(hidden.expand(len(ends), -1), head, ends, vocab_size=size).exp().tolist()

    probe = Sample.from_completion("probe", [id for id in ids if id < size], [0])
    (found,) = run.policy.forward([probe], probabilities)
    for (name, end), probability in zip(foreign.items(), found, strict=True):
        if probability < _NEXT_TO_NOTHING:
            run.warn(
                f"the student gives {prompts.tokenizer.convert_ids_to_tokens(end)}, the end token of teacher {name!r}, "
                f"a probability of {probability:.0e} after a finished reply. The reverse KL cannot teach a token that "
                "is never sampled; if the student should learn to end with it, begin with --teacher-warmup-steps."
            )
