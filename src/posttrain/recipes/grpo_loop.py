"""GRPO: the student samples groups of replies, rewards score them, and it moves towards the better of each group."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Loader, Sample
from posttrain.losses import GRPOObjective, Head, fused_grpo, fused_log_probs
from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.grpo_dead_reward import RewardWatch
from posttrain.recipes.grpo_inputs import REFERENCE, GRPOInputs
from posttrain.recipes.grpo_samples import GroupSource, Outcome, reward_metrics
from posttrain.recipes.grpo_saved import LOG_PROBS, SavedValues, forget_rewards, sample_key
from posttrain.teachers import TeacherPool
from posttrain.training.errors import Halted
from posttrain.training.frozen import open_frozen
from posttrain.training.run import Run, open_run
from posttrain.training.statistics import length_metrics
from posttrain.training.student import trained

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def grpo(config: GRPOConfig) -> Path:
    inputs = GRPOInputs(config)
    with open_run(config, inputs) as run:
        if run.has_work():
            source = GroupSource(run, config, inputs)
            with open_frozen(run) if config.beta else nullcontext() as pool:
                try:
                    with run.training(lambda: _evaluate(run, source)):
                        _train(run, config, source, pool)
                except Halted:
                    _forget_dead_steps(run, config)
                    raise
        return run.save_model()


def _train(run: Run, config: GRPOConfig, source: GroupSource, pool: TeacherPool | None) -> None:
    watch, reference = RewardWatch(run, config), dict[str, Tensor]()
    # Steps whose rewards all failed change nothing. They count only once the reward proves alive, so that a run
    # that halts is still at its last good step.
    unscored: list[dict[str, float]] = []
    # An earlier start may have done some steps of the first batch, whose samples the log still holds.
    first = run.step - run.step % config.steps_per_rollout if run.step < config.steps else config.steps
    for start in range(first, config.steps, config.steps_per_rollout):
        with run.timed("rollout", config.steps_per_rollout):
            loader = run.share_out(source.training(start), grouped=True)
            old = _old_log_probs(run, config, loader, start)
        if pool is not None:
            with run.timed("reference", config.steps_per_rollout):
                micro_batches = [samples for batch in loader for samples in _trainable(batch)]
                reference = _reference_log_probs(run, config, pool, micro_batches)
        for step, batch in islice(enumerate(loader, start + 1), max(0, run.step - start), config.steps - start):
            outcomes = [Outcome(**json.loads(text)) for text in batch.plan.samples()["metadata"].to_pylist()]
            watch.check(step, outcomes)
            is_scored = any(outcome.reward is not None for outcome in outcomes)
            while unscored and is_scored:
                run.update(unscored.pop(0), checkpoint=False)
            with run.timed("train"):
                metrics = _gather_gradients(run, config, batch, outcomes, old if step > start + 1 else None, reference)
            if is_scored:
                _update(run, metrics, outcomes, checkpoint=not watch.is_suspect)
            else:
                unscored.append(metrics)
    for metrics in unscored:
        run.update(metrics, checkpoint=False)


def _forget_dead_steps(run: Run, config: GRPOConfig) -> None:
    """With a mended reward the next batch is scored afresh. The weights then move, so later ones are sampled again."""
    run.logs.discard_after(run.step + config.steps_per_rollout)
    with run.world.together():
        if run.world.leads:
            forget_rewards(run.folder.path)


def _update(run: Run, metrics: dict[str, float], outcomes: Sequence[Outcome], checkpoint: bool) -> None:
    try:
        run.update(metrics, checkpoint=checkpoint)
    except FloatingPointError as error:
        if not math.isfinite(metrics["loss"]):  # the run names the row whose loss it was
            raise
        raise FloatingPointError(f"{error}; {_largest_advantage(run, outcomes)}") from error


def _gather_gradients(
    run: Run,
    config: GRPOConfig,
    batch: LoadedBatch,
    outcomes: Sequence[Outcome],
    old_log_probs: Mapping[str, list[float]] | None,
    reference: Mapping[str, Tensor],
) -> dict[str, float]:
    """The loss is a mean over the step's samples that have a reward, on all ranks.

    `old_log_probs` is None for the first step of a rollout batch, whose weights are those that sampled it.
    """
    if any(abs(outcome.advantage or 0) > _LARGEST_FLOAT32 for outcome in outcomes):
        raise FloatingPointError(f"the loss would not be finite; {_largest_advantage(run, outcomes)}")
    scored = [outcome for outcome in outcomes if outcome.reward is not None]
    delta = None if math.isinf(config.delta) else config.delta
    objective, device = GRPOObjective(config.clip_low, config.clip_high, config.beta, delta), run.world.device
    sums = torch.zeros(6, dtype=torch.float64, device=device)

    def loss_of(samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
        old = sampled = trained(samples, device, "logprobs")
        if old_log_probs is None and _samples_with_trained_weights(run, config):
            old = _log_probs(run, config, samples, hidden, head).nan_to_num()  # the loss will show a NaN
        elif old_log_probs and all(_key(sample) in old_log_probs for sample in samples):
            old = torch.tensor([value for sample in samples for value in old_log_probs[_key(sample)]])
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
        parts = (
            output.loss,
            output.entropy,
            output.kl,
            output.clipped,
            (output.log_probs - sampled).abs(),
            output.masked,
        )
        sums.add_(torch.stack([part.detach().sum(dtype=torch.float64) for part in parts]))
        run.watch(
            samples, (output.log_probs - old).exp() + output.kl, lambda sample: _place(run, sample.metadata["number"])
        )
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
def _log_probs(run: Run, config: GRPOConfig, samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
    return fused_log_probs(hidden, head, trained(samples, run.world.device), **_distribution(run, config, samples))


def _samples_with_trained_weights(run: Run, config: GRPOConfig) -> bool:
    """Then the sampler's log-probabilities are the trainer's but for their last bits.

    Those bits depend on what else was in the sampler's batch, and on whether it resumed from a log. So the trainer's
    own are used, and a resumed run has the same bits as an unbroken one.
    """
    return config.engine == "local" and run.world.device.type == "cpu" and run.student.dtype == torch.float32


def _old_log_probs(run: Run, config: GRPOConfig, loader: Loader, start: int) -> dict[str, list[float]]:
    """The trainer's own, for a rollout batch's steps after the first. Empty where the sampler's are used."""
    if config.steps_per_rollout == 1 or not _samples_with_trained_weights(run, config):
        return {}
    saved, student = SavedValues(run.folder.path, start + config.steps_per_rollout, LOG_PROBS), run.student
    if run.step > start:  # the weights that sampled are gone
        return saved.load()

    def measure(samples: Sequence[Sample]) -> Tensor:
        return _log_probs(run, config, samples, student.backbone(samples), student.head()).nan_to_num()

    values: dict[str, list[float]] = {}
    for samples in run.passes(samples for batch in islice(loader, 1, None) for samples in _trainable(batch)):
        run.stop.check()
        pieces = _by_sample(samples, student.evaluate(partial(measure, samples)))
        values |= {_key(sample): piece.tolist() for sample, piece in pieces}
    with run.world.together():
        if values:
            saved.save(values)
    return values


@torch.no_grad()
def _reference_log_probs(
    run: Run, config: GRPOConfig, pool: TeacherPool, micro_batches: Sequence[Sequence[Sample]]
) -> dict[str, Tensor]:
    pool.score(sample for samples in micro_batches for sample in samples)
    head, pieces = pool.head(REFERENCE), []
    for samples in filter(None, micro_batches):
        hidden = torch.cat([pool.hidden_states(REFERENCE, sample) for sample in samples]).to(run.world.device)
        pieces += _by_sample(samples, _log_probs(run, config, samples, hidden, head))
    pool.clear()
    own = [sample.metadata["number"] for sample, piece in pieces if not piece.isfinite().all()]
    if numbers := run.world.gather(own[:1]):
        raise FloatingPointError(f"the reference's log-probabilities are not finite for {_place(run, numbers[0])}")
    return {sample.id: piece for sample, piece in pieces}


def _by_sample(samples: Sequence[Sample], values: Tensor) -> list[tuple[Sample, Tensor]]:
    return list(zip(samples, values.split([sample.trained_tokens for sample in samples]), strict=True))


def _key(sample: Sample) -> str:
    return sample_key(sample.id, sample.token_ids.numpy())


def _place(run: Run, number: int) -> str:
    return run.inputs.items[number].row.place


def _largest_advantage(run: Run, outcomes: Sequence[Outcome]) -> str:
    outcome = max(outcomes, key=lambda outcome: abs(outcome.advantage or 0))
    return f"the largest advantage is {outcome.advantage or 0:g}, for {_place(run, outcome.number)}"


def _evaluate(run: Run, source: GroupSource) -> dict[str, float]:
    outcomes = [Outcome(*each) for each in run.world.gather(source.held_out())]
    metrics = reward_metrics(outcomes) | {"length_mean": sum(each.length for each in outcomes) / len(outcomes)}
    return {f"eval_{name}": value for name, value in metrics.items()}
