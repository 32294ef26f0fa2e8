import itertools
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from posttrain.training import read_metrics
from tests.teachers.support import VOCAB, load


def column(config, name):
    return [row.get(name) for row in read_metrics(Path(config.out))]


def weights(config):
    return load_file(Path(config.out) / "model" / "model.safetensors")


def assert_same_run(one, other, exact=True):
    assert column(one, "step") == column(other, "step") == list(range(1, one.steps + 1))
    assert column(one, "tokens") == column(other, "tokens")
    for name in ("loss", "grad_norm", "lr"):
        values = column(other, name)
        rounding = 1e-7 if name == "loss" else 0  # on-policy, GRPO's loss is a sum of advantages that cancel
        assert column(one, name) == (values if exact else pytest.approx(values, rel=1e-4, abs=rounding))
    left, right = weights(one), weights(other)
    assert left.keys() == right.keys()
    if exact:
        assert all(torch.equal(left[name], right[name]) for name in left)
    else:
        # Adam makes a whole step of a gradient that is only rounding, so a few single weights may differ by that.
        gaps = torch.cat([(left[name] - right[name]).abs().flatten() for name in left])
        assert gaps.mean() < 1e-4 * one.lr
        assert gaps.max() < 0.1 * one.lr


def assert_follows_plain_loop(config, start, steps, loss_of):
    """`loss_of(model, samples)` is the loss of one step's samples, with nothing but transformers and torch."""
    model = load(start)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, (0.9, 0.95), weight_decay=0)
    for samples, loss, norm in zip(steps, column(config, "loss"), column(config, "grad_norm"), strict=True):
        expected = loss_of(model, samples)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    for ours, theirs in zip(load(Path(config.out) / "model").parameters(), model.parameters(), strict=True):
        assert (ours - theirs).abs().mean() < 1e-3 * config.lr


def trained_logits(model, sample, vocab_size=VOCAB):
    return model(sample.token_ids[None].long()).logits[0, :-1][sample.loss_mask[1:]][:, :vocab_size].double()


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
