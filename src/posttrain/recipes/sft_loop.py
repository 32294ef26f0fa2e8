"""Supervised fine-tuning on the assistant's tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from posttrain.data import LoadedBatch, Sample
from posttrain.losses import Head, fused_cross_entropy, fused_log_probs
from posttrain.recipes.sft_config import SFTConfig
from posttrain.recipes.sft_inputs import SFTInputs
from posttrain.training.prompts import deal
from posttrain.training.run import Run, open_run
from posttrain.training.student import trained

# The loader reads ahead within so many steps. It has no bearing on the result.
_STEPS_AT_ONCE = 16


def sft(config: SFTConfig) -> Path:
    inputs = SFTInputs(config)
    last = config.last_step(inputs.training_count)
    with open_run(replace(config, steps=last, epochs=None), inputs) as run:
        if inputs.overlong:
            run.warn(f"{inputs.overlong} sequences are too long, and overlong is {config.overlong}")
        with run.training(partial(_evaluate, run, inputs)):
            while run.step < last:
                start, steps = run.step, min(_STEPS_AT_ONCE, last - run.step)
                with run.timed("data", steps):
                    dealt = deal(inputs.training_count, config.seed, start * config.batch_size)
                    own = islice(dealt, run.world.rank, steps * config.batch_size, run.world.size)
                    loader = run.share_out([inputs.items[number].sample(name, number) for name, number in own])
                for batch in loader:
                    with run.timed("train"):
                        metrics = _gather_gradients(run, inputs, batch)
                    run.update(metrics)
        return run.save_model()


def _gather_gradients(run: Run, inputs: SFTInputs, batch: LoadedBatch) -> dict[str, float]:
    """The loss is a mean over all of the step's trained tokens, on all ranks.

    A head's padding rows take part, as they do when plain transformers samples from the model.
    """
    tokens, sums = batch.trained_tokens, torch.zeros(2, dtype=torch.float64, device=run.world.device)

    def loss_of(samples: Sequence[Sample], hidden: Tensor, head: Head) -> Tensor:
        weight = hidden.new_full((len(hidden),), 1 / tokens, dtype=torch.float32)
        output = fused_cross_entropy(hidden, head, trained(samples, hidden.device), weight)
        run.watch(samples, output.log_probs, inputs.place_of)
        sums.add_(torch.stack([-output.log_probs.sum(), output.entropy.sum()]))
        return output.loss

    run.backward(run.passes(each.samples for each in batch), loss_of, batch)
    loss, entropy = run.world.sum(sums.tolist())
    return {"loss": loss / tokens, "tokens": tokens, "entropy": entropy / tokens}


def _evaluate(run: Run, inputs: SFTInputs) -> dict[str, float]:
    student, world = run.student, run.world
    samples = [inputs.items[number].sample(str(number)) for number in inputs.held_out[world.rank :: world.size]]

    def total(group: list[Sample]) -> float:
        hidden, token_ids = student.backbone(group), trained(group, world.device)
        return -float(fused_log_probs(hidden, student.head(), token_ids).sum())

    loss, tokens = world.sum([run.total(run.passes([samples]), total), sum(each.trained_tokens for each in samples)])
    return {"eval_loss": loss / tokens}
