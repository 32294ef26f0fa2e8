"""On-policy distillation: the student samples, its teachers score, and the fused KL trains."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Sample
from posttrain.losses import Head
from posttrain.recipes.distill_checks import held_out_kl, logprob_gaps, unreachable_end_tokens
from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.distill_inputs import DistillInputs
from posttrain.recipes.distill_samples import SampleSource
from posttrain.teachers import TeacherPool
from posttrain.training.frozen import open_frozen
from posttrain.training.run import Run, open_run
from posttrain.training.statistics import length_metrics


def distill(config: DistillConfig) -> Path:
    inputs = DistillInputs(config)
    with open_run(config, inputs) as run:
        if run.has_work():
            with open_frozen(run, view=inputs.seen_by) as pool:
                _train(run, config, inputs, pool)
        return run.save_model()


def _train(run: Run, config: DistillConfig, inputs: DistillInputs, pool: TeacherPool) -> None:
    source = SampleSource(run, config, inputs, pool)
    if not run.step and not config.teacher_warmup_steps:
        for warning in unreachable_end_tokens(inputs, run.student):
            run.warn(warning)
    with run.training(lambda: held_out_kl(source.held_out(), config, pool, run)):
        while run.step < config.steps:
            # An earlier start may have done some steps of this batch, whose samples the log still holds.
            start = run.step - run.step % config.steps_per_rollout
            with run.timed("rollout", config.steps_per_rollout):
                loader = run.share_out(source.training(start))
            with run.timed("teachers", config.steps_per_rollout):
                # All of them, also those of steps that are done, or the rounding would depend on where a run stopped.
                pool.score(sample for batch in loader for each in batch for sample in each.samples)
            for batch in run.remaining(loader, start):
                with run.timed("train"):
                    metrics = _gather_gradients(run, config, inputs, pool, batch)
                run.update(metrics)
            pool.clear()


def _gather_gradients(
    run: Run, config: DistillConfig, inputs: DistillInputs, pool: TeacherPool, batch: LoadedBatch
) -> dict[str, float]:
    """The loss is a mean over all of the step's trained tokens, on all ranks."""
    tokens = batch.trained_tokens
    direction = "forward" if run.step < config.teacher_warmup_steps else config.kl_direction
    sums, gaps = torch.zeros(2, dtype=torch.float64, device=run.world.device), list[Tensor]()

    def describe(sample: Sample) -> str:
        teachers = ", ".join(map(repr, pool.not_finite.get(sample.id, sample.teachers)))
        return f"{inputs.items[sample.metadata['prompt']].row.place}, scored by teacher {teachers}"

    def loss_of(samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
        weight = hidden.new_full((len(hidden),), 1 / tokens, dtype=torch.float32)
        output = pool.kl(hidden, head, samples, weight, direction, config.kl_temperature)
        run.watch(samples, output.per_token, describe)
        sums.add_(torch.stack([output.per_token.sum(), output.entropy.sum()]))
        if not gaps:
            gaps.append(logprob_gaps(hidden, head, samples, config.temperature, inputs.vocabulary.size))
        return output.loss

    passes = run.passes(each.samples for each in batch)
    pool.expect(passes)
    run.backward(passes, loss_of, batch)

    truncated = sum(sample.metadata["truncated"] for samples in passes for sample in samples)
    kl, entropy, truncated, gap, gap_count = run.world.sum(
        [*sums.tolist(), truncated, float(gaps[0].sum()), len(gaps[0])]
    )
    return {
        "loss": kl / tokens,
        "tokens": tokens,
        "entropy": entropy / tokens,
        **length_metrics(batch.plan.samples()["trained_tokens"].to_pylist(), int(truncated)),
        **({"logprob_gap": gap / gap_count} if gap_count else {}),
    }
