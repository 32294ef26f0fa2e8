"""GRPO: the student samples groups of replies, rewards score them, and it moves towards the better of each group."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Sample
from posttrain.losses import GRPOObjective, Head, fused_grpo, fused_log_probs
from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.grpo_inputs import REFERENCE, GRPOInputs
from posttrain.recipes.grpo_samples import GroupSource, Outcome, reward_metrics
from posttrain.teachers import TeacherConfig, TeacherPool
from posttrain.training.frozen import open_frozen
from posttrain.training.run import Run, open_run
from posttrain.training.statistics import length_metrics
from posttrain.training.student import trained

_IDLE_STEPS = 5


def grpo(config: GRPOConfig) -> Path:
    inputs = GRPOInputs(config)
    with open_run(config, inputs) as run:
        if run.has_work():
            budget = TeacherConfig(memory_gb=config.reference_memory_gb)
            with open_frozen(run, budget) if config.beta else nullcontext() as pool:
                _train(run, config, inputs, pool)
        return run.save_model()


def _train(run: Run, config: GRPOConfig, inputs: GRPOInputs, pool: TeacherPool | None) -> None:
    source, reference = GroupSource(run, config, inputs), dict[str, Tensor]()
    idle: list[dict[str, float]] = []  # the latest steps in a row that gave no policy gradient
    with run.training(lambda: _evaluate(run, source)):
        while run.step < config.steps:
            # An earlier start may have done some steps of this batch, whose samples the log still holds.
            start = run.step - run.step % config.steps_per_rollout
            with run.timed("rollout", config.steps_per_rollout):
                loader = run.share_out(source.training(start), grouped=True)
            if pool is not None:
                with run.timed("reference", config.steps_per_rollout):
                    micro_batches = [each for batch in loader for each in _trainable(batch)]
                    reference = _reference_log_probs(run, config, pool, micro_batches)
            for batch in run.remaining(loader, start):
                with run.timed("train"):
                    metrics = _gather_gradients(run, config, batch, reference)
                run.update(metrics)
                idle = [*idle, metrics] if metrics["no_advantage_share"] == 1 else []
                if len(idle) == min(_IDLE_STEPS, config.steps):
                    run.warn(_why_idle(idle, config.batch_size))
                    idle = []


def _why_idle(steps: Sequence[dict[str, float]], batch_size: int) -> str:
    failed, cut = (
        sum(step[name] for step in steps) / (len(steps) * batch_size) for name in ("failed_rewards", "truncated")
    )
    return (
        f"nothing was learnt from the last {len(steps)} steps: no group had two different rewards. "
        f"{failed:.0%} of the rewards failed, and {cut:.0%} of the replies ran out of tokens"
    )


def _gather_gradients(
    run: Run, config: GRPOConfig, batch: LoadedBatch, reference: dict[str, Tensor]
) -> dict[str, float]:
    """The loss is a mean over the step's samples that have a reward, on all ranks."""
    outcomes = [Outcome(**json.loads(each)) for each in batch.plan.samples()["metadata"].to_pylist()]
    scored = [each for each in outcomes if each.reward is not None]
    delta = None if math.isinf(config.delta) else config.delta
    objective, device = GRPOObjective(config.clip_low, config.clip_high, config.beta, delta), run.world.device
    sums = torch.zeros(6, dtype=torch.float64, device=device)

    def loss_of(samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
        old = trained(samples, device, "logprobs")
        output = fused_grpo(
            hidden,
            head,
            trained(samples, device),
            [sample.trained_tokens for sample in samples],
            [sample.metadata["advantage"] for sample in samples],
            old,
            torch.cat([old[:0], *(reference[sample.id] for sample in samples)]) if config.beta else None,
            objective,
            sequence_weight=[1 / len(scored) for _ in samples],
            **_distribution(run, config, samples),
        )
        parts = output.loss, output.entropy, output.kl, output.clipped, (output.log_probs - old).abs(), output.masked
        sums.add_(torch.stack([part.detach().sum(dtype=torch.float64) for part in parts]))
        return output.loss

    run.backward(run.passes(_trainable(batch)), loss_of, batch)
    loss, *per_token, masked = run.world.sum(sums.tolist())
    means = dict(zip(("entropy", "kl", "clipped_share", "logprob_gap"), per_token, strict=True))
    if not config.beta:  # there is no reference to measure it by
        del means["kl"]
    return {
        "loss": loss,
        "tokens": sum(each.length for each in scored),
        **reward_metrics(outcomes),
        "no_advantage_share": sum(not each.advantage for each in outcomes) / len(outcomes),
        "off_policy": int(masked),
        **{name: total / batch.trained_tokens for name, total in means.items() if batch.trained_tokens},
        **length_metrics([each.length for each in outcomes], sum(each.truncated for each in outcomes)),
    }


def _trainable(batch: LoadedBatch) -> list[list[Sample]]:
    return [[sample for sample in micro_batch.samples if len(sample) > 1] for micro_batch in batch]


def _distribution(run: Run, config: GRPOConfig, samples: Sequence[Sample]) -> dict[str, Any]:
    """What makes a model's distribution comparable with the one that was sampled."""
    support = trained(samples, run.world.device, "support") if config.support_width and samples else None
    return {"temperature": config.temperature, "support": support, "vocab_size": run.inputs.vocabulary.size}


@torch.no_grad()
def _reference_log_probs(
    run: Run, config: GRPOConfig, pool: TeacherPool, micro_batches: Sequence[Sequence[Sample]]
) -> dict[str, Tensor]:
    pool.score(sample for samples in micro_batches for sample in samples)
    head, log_probs, device = pool.head(REFERENCE), dict[str, Tensor](), run.world.device
    for samples in filter(None, micro_batches):
        hidden = torch.cat([pool.hidden_states(REFERENCE, sample) for sample in samples]).to(device)
        values = fused_log_probs(hidden, head, trained(samples, device), **_distribution(run, config, samples))
        pieces = values.split([sample.trained_tokens for sample in samples])
        log_probs |= {sample.id: piece for sample, piece in zip(samples, pieces, strict=True)}
    pool.clear()
    return log_probs


def _evaluate(run: Run, source: GroupSource) -> dict[str, float]:
    outcomes = [Outcome(*each) for each in run.world.gather(source.held_out())]
    metrics = reward_metrics(outcomes) | {"length_mean": sum(each.length for each in outcomes) / len(outcomes)}
    return {f"eval_{name}": value for name, value in metrics.items()}
