"""Runs a recipe under a layout, and keeps what must not depend on it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from posttrain.recipes import DistillConfig, GRPOConfig, distill, grpo, sft
from posttrain.training import read_metrics
from posttrain.training.distributed import full_tensor
from posttrain.training.optimizer import Optimizer

LAYOUT = ("context_parallel", "expert_parallel", "replicas")
_NOT_RESULTS = ("seconds", "memory", "logprob_gap", "expert_rank_load_max", "per_second", "accuracy")


def train(config, recipe=None):
    """Each step's gradients before they are clipped, and its metrics."""
    recipe = recipe or {DistillConfig: distill, GRPOConfig: grpo}.get(type(config), sft)
    gradients, clip = [], Optimizer._clip

    def watched(optimizer):
        # As arrays, which outlive the process that made them.
        gradients.append({name: full_tensor(own.grad).numpy().copy() for name, own in optimizer._parameters.items()})
        return clip(optimizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "_clip", watched)
        recipe(config)
    return gradients, read_metrics(Path(config.out))


def train_all(rank, runs):
    results = [train(*run) for run in runs]
    return None if rank else results


def alone(config):
    return replace(config, out=f"{config.out} alone", **dict.fromkeys(LAYOUT, 1))


def assert_same_results(ours, expected, name):
    (gradients, rows), (expected_gradients, expected_rows) = ours, expected
    for step, (own, other) in enumerate(zip(gradients, expected_gradients, strict=True)):
        assert own.keys() == other.keys()
        largest = max(abs(values).max() for values in other.values())
        assert largest > 0, name
        for key, values in other.items():
            message = f"{name}, step {step + 1}, {key}: {{}}".format
            torch.testing.assert_close(own[key], values, rtol=0, atol=1e-5 * largest, msg=message)
    for row, other in zip(rows, expected_rows, strict=True):
        results = {key: value for key, value in other.items() if not any(word in key for word in _NOT_RESULTS)}
        assert {key: row[key] for key in results} == pytest.approx(results, rel=1e-5, abs=1e-6), name
