"""What a user can swap in a run: its optimizer, its engine, and which parameters it trains."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from posttrain.recipes import distill, sft
from posttrain.rollout import LocalEngine
from posttrain.training.optimizer import Muon
from tests.ranks import on_ranks
from tests.recipes.support import assert_follows_plain_loop, assert_same_run, column, trained_logits, weights
from tests.teachers.support import load


def test_muon_is_torchs_for_a_matrix_and_for_each_of_a_stack():
    stack = torch.nn.Parameter(torch.randn(3, 24, 16))
    matrices = [torch.nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    start, ours = stack.detach().clone(), Muon([stack], 0.01, 0.1)
    theirs = torch.optim.Muon(matrices, 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, *stack.shape):
        stack.grad = gradient.clone()
        for matrix, own in zip(matrices, gradient, strict=True):
            matrix.grad = own.clone()
        ours.step(), theirs.step()
    assert (stack - torch.stack(matrices)).norm() < 0.02 * (stack - start).norm()  # both iterate in bfloat16


def nadam(named_parameters):
    """Its state has scalars of its own beside the count."""
    return torch.optim.NAdam([weight for _, weight in named_parameters], 3e-4)


def train(rank, config, parts):
    sft(replace(config, steps=2), **parts)
    sft(config, **parts)


@pytest.mark.parametrize(
    ("settings", "parts"),
    [({"optimizer": "muon"}, {}), ({"offload_optimizer": True, "lr_schedule": "constant"}, {"optimizer": nadam})],
    ids=["muon", "own"],
)
def test_any_optimizer_resumes_to_the_same_bits_and_shards(sft_config, models, settings, parts):
    make = partial(sft_config, student=models["moe"], steps=4, **settings)
    sft(whole := make("whole"), **parts)
    train(0, twice := make("twice"), parts)
    assert_same_run(whole, twice)
    assert column(whole, "lr")[0] == (3e-4 if parts else 1e-3)
    on_ranks(2, train, sharded := make("sharded"), parts)
    assert column(sharded, "loss") == pytest.approx(column(whole, "loss"), rel=1e-3)
    with pytest.raises(ValueError, match="optimizer was"):
        sft(make("whole", optimizer="adamw") if parts else replace(whole, optimizer="adamw"))


def test_adams_betas_and_eps_are_settings(sft_config):
    def adam(named_parameters):
        return torch.optim.AdamW([weight for _, weight in named_parameters], 1e-3, (0.5, 0.7), 1e-3, 0, fused=True)

    sft(own := sft_config("own"), optimizer=adam)
    sft(flags := sft_config(adam_beta1=0.5, adam_beta2=0.7, adam_eps=1e-3))
    assert_same_run(own, flags)


@pytest.mark.parametrize("ranks", [0, 2])
def test_frozen_parameters_stay_as_they_were(sft_config, models, ranks):
    run = sft_config(freeze=["lm_head", "layers.0", "k_*"], gradient_checkpointing=True, batch_size=1)
    on_ranks(ranks, train, run, {}) if ranks else sft(run)
    before = load(models["student"]).state_dict()
    for name, weight in weights(run).items():
        is_frozen = "embed_tokens" in name or "layers.0." in name or "k_proj" in name  # the head is tied
        assert torch.equal(weight, before[name]) == is_frozen, name


@pytest.mark.parametrize(("pattern", "message"), [("layers.7", "matches no parameter"), ("*", "nothing to train")])
def test_a_pattern_must_freeze_something_and_leave_something(sft_config, pattern, message):
    with pytest.raises(ValueError, match=message):
        sft(sft_config(freeze=[pattern]))


def test_a_run_takes_an_engine_or_a_way_to_make_one(config, models):
    distill(usual := config("usual"))
    distill(made := config("made"), engine=lambda model: LocalEngine(model, 101))
    assert_same_run(usual, made)
    frozen = LocalEngine(load(models["student"]), 101)  # it never gets the new weights
    distill(stale := config(), engine=frozen)
    assert frozen.statistics.sampled_tokens == sum(column(stale, "tokens"))
    assert column(stale, "logprob_gap")[0] < 1e-4 < column(stale, "logprob_gap")[2]


def test_distill_offers_the_jsd(config, models, seen):
    distill(run := config(teachers={"a": models["a"]}, prompts=[{"prompt": "a b"}], kl_direction="jsd", jsd_beta=0.3))
    teacher = load(models["a"])

    def loss_of(model, samples):
        own, other = (torch.cat([trained_logits(one, s) for s in samples]).softmax(1) for one in (model, teacher))
        mixture = 0.3 * other.detach() + 0.7 * own
        return (
            (0.3 * other.detach() * (other.detach() / mixture).log() + 0.7 * own * (own / mixture).log()).sum(1).mean()
        )

    assert_follows_plain_loop(run, models["student"], seen, loss_of)
