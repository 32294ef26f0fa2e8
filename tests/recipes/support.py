import itertools
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from posttrain.training.metrics_file import read_metrics


def column(config, name):
    return [row.get(name) for row in read_metrics(Path(config.out))]


def weights(config):
    return load_file(Path(config.out) / "model" / "model.safetensors")


def assert_same_run(one, other, exact=True):
    assert column(one, "step") == column(other, "step") == list(range(1, one.steps + 1))
    assert column(one, "tokens") == column(other, "tokens")
    for name in ("loss", "grad_norm", "lr"):
        assert column(one, name) == (column(other, name) if exact else pytest.approx(column(other, name), rel=1e-4))
    left, right = weights(one), weights(other)
    assert left.keys() == right.keys()
    if exact:
        assert all(torch.equal(left[name], right[name]) for name in left)
    else:
        # Adam makes a whole step of a gradient that is only rounding, so a few single weights may differ by that.
        gaps = torch.cat([(left[name] - right[name]).abs().flatten() for name in left])
        assert gaps.mean() < 1e-4 * one.lr
        assert gaps.max() < 0.1 * one.lr


def signal_at(monkeypatch, places, call, number):
    """Send this process a signal just before the given call, counting those of all (owner, name) places from 1."""
    calls = itertools.count(1)

    def counted(function):
        def wrapper(*arguments, **options):
            if next(calls) == call:
                os.kill(os.getpid(), number)
            return function(*arguments, **options)

        return wrapper

    for owner, name in places:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
