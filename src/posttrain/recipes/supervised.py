"""Supervised fine-tuning on the assistant's tokens."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posttrain.data import Sample
from posttrain.losses import Head, fused_cross_entropy
from posttrain.recipes.configs import SFTConfig
from posttrain.training import Examples, Run, open_run, read_examples, trained


def sft(config: SFTConfig, *, optimizer: Any = None) -> Path:
    examples = read(config)
    with open_run(config, examples, optimizer) as run:
        for step in run.steps(partial(held_out_loss, run, examples) if examples.held_out else None):
            batch = run.distribute(examples.samples(step, run.world), sliced=True)
            run.forward_backward(batch, partial(cross_entropy, batch.trained_tokens))
            run.optim_step()
    return run.out / "model"


def read(config: SFTConfig) -> Examples:
    return read_examples(config, config.data, config.eval_data)


def cross_entropy(
    tokens: int, hidden: Tensor, head: Head, samples: Sequence[Sample]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A micro-batch's part of the mean over all ranks' `tokens`.

    A head's padding rows take part, as they do when plain transformers samples from the model.
    """
    weight = hidden.new_full((len(hidden),), 1 / tokens, dtype=torch.float32)
    output = fused_cross_entropy(hidden, head, trained(samples, hidden.device), weight)
    return output.loss, {"loss": output.log_probs.double() / -tokens, "entropy": output.entropy.double() / tokens}


def held_out_loss(run: Run, examples: Examples) -> dict[str, float]:
    batch = run.distribute(examples.held_out_samples(run.world), sliced=True)
    return {"loss": run.measure(batch, partial(cross_entropy, batch.trained_tokens))["loss"]}
