import math
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from posttrain.losses import GRPOObjective, fused_grpo, group_advantages
from posttrain.losses.tokens.grpo import pack_chunks
from posttrain.losses.workspace import chunk_height
from tests.losses.oracle import counted_products, relative_error
from tests.losses.token_oracle import as_grpo, assert_accurate, assert_same_bits, random_tokens, with_options

WORKSPACE = 12000
HEIGHT = chunk_height(WORKSPACE, 64, 8, [torch.float32], torch.device("cpu"))


def sequences(lengths, advantages, drifts=None, device="cpu", dtype=torch.float32, **options):
    problem = random_tokens(sum(lengths), 8, 64, dtype, device, workspace_bytes=WORKSPACE)
    return as_grpo(problem, lengths, advantages, drifts, **options)


@given(
    st.lists(st.tuples(st.integers(0, 25), st.sampled_from([-1.5, 0.0, 0.5]), st.sampled_from([0, 0.6])), max_size=6),
    st.sampled_from([0.0, 0.2]),
    st.sampled_from([None, 0.3]),
)
def test_any_sequences_in_short_chunks(rows, beta, delta):
    lengths, advantages, drifts = map(list, zip((6, 1.0, 0), *rows, strict=True))
    problem = sequences(lengths, advantages, drifts, beta=beta, delta=delta, clip_low=0.1, clip_high=0.28)
    problem.options["sequence_weight"] = [index % 3 != 2 and index + 0.5 for index in range(len(lengths))]
    answer = problem.fused()
    assert_accurate(problem, answer)
    evaluated = fused_grpo(problem.hidden, problem.head, problem.targets, **problem.options)
    torch.testing.assert_close(evaluated._asdict(), answer.outputs)


@given(
    st.lists(st.tuples(st.integers(0, 25), st.sampled_from([0, 0.6])), max_size=4),
    st.sampled_from([0.0, 0.2]),
    st.booleans(),
)
def test_advantages_for_each_token(rows, beta, on_policy):
    lengths, drifts = map(list, zip((20, 0.6), *rows, strict=True))
    advantages = torch.randn(sum(lengths)) * (torch.rand(sum(lengths)) < 0.7)
    problem = sequences(lengths, advantages, drifts, beta=beta, delta=0.3)
    assert_accurate(with_options(problem, old_log_probs=None) if on_policy else problem)


def test_on_policy_needs_no_old_log_probs_and_no_extra_pass(monkeypatch):
    problem = with_options(sequences([30, 30], [1.0, -1.0], clip_low=0, clip_high=0, delta=0), old_log_probs=None)
    with counted_products(monkeypatch, problem) as count:
        answer = problem.fused()
    assert count() == 3
    assert not answer.outputs["clipped"].any()
    assert_accurate(problem, answer)


@pytest.mark.parametrize("beta", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_masked_sequence_leaves_no_trace(device, dtype, beta):
    problem = sequences([12, 2, 12], [-1.0, 1.0, -1.0], [0, 0, 2.0], device, dtype, noise=0.1, beta=beta)
    if not beta:
        problem.options["old_log_probs"][-1] -= 14  # a ratio of 160,000, which the wrong guess took in
    answer = problem.fused()
    assert answer.outputs["masked"].tolist() == [False, False, True]
    assert beta or not answer.grads[0][14:].any()
    assert_accurate(problem, answer)


@pytest.mark.parametrize(
    ("lengths", "advantages", "drifts", "options", "products"),
    [
        ([HEIGHT - 2, 5, HEIGHT, 17], [-1, 1, -1, 1], None, {}, 3),
        ([30, 30], [1, -1], None, {}, 3),
        ([30, 30], [1, -1], [0, 0.15], {"delta": None}, 3),
        ([HEIGHT, HEIGHT], [1, -1], [0, 0.15], {}, 2),
        ([30, 30], [1, 0], None, {}, 2),
        ([30, 30], [1, 0], None, {"beta": 0.1}, 3),
        ([30, 30], [1, 1], [0, -0.5], {}, 2),
        ([30, 30], [-1, -1], [0, 0.15], {}, 4.5),
    ],
    ids=["fitting", "long", "no mask", "masked", "no advantage", "only KL", "clipped", "a wrong guess"],
)
def test_the_number_of_products(monkeypatch, lengths, advantages, drifts, options, products):
    problem = sequences(lengths, advantages, drifts, noise=0.0, **options)
    with counted_products(monkeypatch, problem) as count:
        answer = problem.fused()
    assert count() == products
    assert_accurate(problem, answer)


@given(st.lists(st.integers(1, 10), max_size=12), st.integers(0, 40))
def test_chunks_hold_every_token_once_and_split_no_run(lengths, loose):
    *runs, rest = np.split(np.arange(sum(lengths) + loose), np.cumsum(lengths, dtype=int))
    chunks = [chunk.tolist() for chunk in pack_chunks(runs, rest, 10)]
    assert sorted(token for chunk in chunks for token in chunk) == list(range(sum(lengths) + loose))
    assert all(0 < len(chunk) <= 10 for chunk in chunks)
    assert all(any(set(run) <= set(chunk) for chunk in chunks) for run in runs)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens_give_zeros(device, lengths):
    problem = sequences([0], [1.0], device=device, beta=0.1)
    answer = problem.fused(lengths=lengths, advantages=[-1.0] * len(lengths))
    assert answer.outputs["loss"] == 0
    assert answer.outputs["masked"].tolist() == [False] * len(lengths)
    assert not any(grad.any() for grad in answer.grads)


def test_equal_rewards_give_no_gradient(device):
    answer = sequences([2, 3, 1], group_advantages([0.1] * 3, "aaa"), device=device).fused()
    assert answer.outputs["loss"] == 0
    assert not any(grad.any() for grad in answer.grads)


def test_a_sequence_without_weight_is_never_read(device):
    problem = with_options(sequences([2, 3, 2], [1.0, -1.0, -1.0], None, device, beta=0.1), sequence_weight=[1, 0, 1])
    clean = problem.fused()
    problem.hidden[2:5], problem.targets[2:5], problem.options["advantages"][1] = math.nan, -100, math.nan
    problem.options["old_log_probs"][2:5] = problem.options["ref_log_probs"][2:5] = math.nan
    assert_same_bits(problem.fused(), clean)


def test_ratios_that_overflow_or_vanish_stay_out_of_the_gradient():
    problem = sequences([3, 3], [1.0, -1.0], noise=0.05, delta=None)
    problem.options["old_log_probs"][0] -= 200
    answer = problem.fused(ref_log_probs=None)
    assert_accurate(with_options(problem, ref_log_probs=None), answer)

    problem = sequences([3, 3], [1.0, -1.0], noise=0.05, beta=0.1)
    bias = torch.zeros(64).index_fill_(0, problem.targets[:1], -200.0)
    assert_accurate(replace(problem, head=replace(problem.head, bias=bias)))


def test_per_sequence_values_may_be_lists_arrays_or_tensors(hardware):
    problem = with_options(sequences([2, 3], [1.0, -1.0], device=hardware), sequence_weight=[0.25, 0.5])
    for convert in (np.array, lambda values: torch.tensor(values, device=hardware)):
        options = {name: convert(problem.options[name]) for name in ("lengths", "advantages", "sequence_weight")}
        assert_same_bits(problem.fused(**options), problem.fused())


@pytest.mark.parametrize(("beta", "delta"), [(0.0, None), (0.04, 0.3)])
def test_matches_trl(beta, delta):
    trainer = pytest.importorskip("trl").GRPOTrainer
    lengths, advantages = [5, 30, 1, 8, 7], [1.0, -0.7, 0.3, -1.2, 0.0]
    problem = sequences(lengths, advantages, [0, 0, 0.1, 0.6, 0.6], beta=beta, delta=delta, clip_high=0.28)
    leaves, head = problem.leaves(torch.float64)

    def padded(values):
        return pad_sequence(values.split(lengths), batch_first=True)

    ids, mask = padded(problem.targets), padded(torch.ones_like(problem.targets))
    inputs = {
        "prompt_ids": ids[:, :0],
        "prompt_mask": mask[:, :0],
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": torch.tensor(advantages, dtype=torch.float64),
        "old_per_token_logps": padded(problem.options["old_log_probs"]),
        "ref_per_token_logps": padded(problem.options["ref_log_probs"]),
    }
    # The trainer's own loss, on log-probabilities from the plain formula.
    scores = (*map(padded, problem.scores(leaves[0], head, torch.float64)), None)
    state = SimpleNamespace(
        _get_per_token_logps_and_entropies=lambda *_, **__: scores,
        get_off_policy_mask=trainer.get_off_policy_mask,
        loss_type="grpo",
        importance_sampling_level="token",
        epsilon_low=0.2,
        epsilon_high=0.28,
        beta=beta,
        off_policy_mask_threshold=delta,
        args=SimpleNamespace(delta=None, use_bias_correction_kl=True),
        top_entropy_quantile=1.0,
        current_gradient_accumulation_steps=1,
        aux_loss_enabled=False,
        use_vllm=False,
        _entropy_bonus_enabled=False,
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(gather=lambda value: value, reduce=lambda value, **_: value),
        _metrics={"train": defaultdict(list)},
    )
    loss, answer = trainer._compute_loss(state, None, inputs), problem.fused()
    assert answer.outputs["masked"].tolist() == [False, False, False, delta is not None, False]
    assert float(answer.outputs["loss"]) == pytest.approx(loss.item(), rel=1e-4)
    assert (
        0
        < answer.outputs["clipped"].float().mean()
        == pytest.approx(state._metrics["train"]["clip_ratio/region_mean"][0])
    )
    for grad, exact in zip(answer.grads, torch.autograd.grad(loss, leaves), strict=True):
        assert relative_error(grad, exact) < 1e-4


BAD_INPUTS = {
    r"^lengths must sum to the 5 rows": {"lengths": [2, 2]},
    r"^lengths must be finite and not negative": {"lengths": [6, -1]},
    r"^lengths must be int32": {"lengths": [2.5, 2.5]},
    r"^advantages must have shape \[2\] or \[5\]": {"advantages": torch.ones(4)},
    r"^advantages must be finite, got inf at token 3": {"advantages": [0, 0, 0, math.inf, 0]},
    r"^advantages must be a tensor or a list of numbers": {"advantages": [1.0, None]},
    r"^advantages must be finite, got nan at sequence 1": {"advantages": [1.0, math.nan]},
    r"^sequence_weight must be finite and not negative": {"sequence_weight": [1.0, -1.0]},
    r"^old_log_probs must have shape \[5\]": {"old_log_probs": torch.zeros(4)},
    r"^old_log_probs must be finite": {"old_log_probs": torch.full((5,), -math.inf)},
    r"^ref_log_probs must be finite": {"ref_log_probs": torch.full((5,), math.nan)},
    r"^ref_log_probs is needed": {"ref_log_probs": None, "objective": GRPOObjective(beta=0.1)},
    r"^objective must be a GRPOObjective": {"objective": {"beta": 0.1}},
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_names_the_argument(message):
    with pytest.raises(ValueError, match=message):
        sequences([2, 3], [1.0, -1.0]).fused(**BAD_INPUTS[message])


@pytest.mark.parametrize("name", ["clip_low", "clip_high", "beta", "delta"])
@pytest.mark.parametrize("value", [-0.1, math.nan, "0.2"])
def test_bad_objectives(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        GRPOObjective(**{name: value})


def test_the_objective_loads_no_torch():
    code = "import sys; from posttrain.losses import GRPOObjective; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_advantages_are_centred_within_groups():
    rewards, groups = [1.0, 5, None, 0.0, 7.0, None, 2.0], ["a", 1, "a", "a", 1, (), "alone"]
    assert group_advantages(rewards, groups) == [0.5, -1.0, None, -0.5, 1.0, None, 0.0]


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(1, 9))
def test_equal_rewards_have_no_advantage(reward, count):
    assert group_advantages([reward] * count, [0] * count) == [0.0] * count


@pytest.mark.parametrize(
    ("rewards", "groups"), [([1.0], [0, 0]), ([math.nan], [0]), (["1"], [0]), ([0.0, 1.0], torch.zeros(2))]
)
def test_bad_rewards(rewards, groups):
    with pytest.raises(ValueError, match=r"^(rewards|groups)"):
        group_advantages(rewards, groups)
