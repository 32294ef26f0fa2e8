"""What fused_log_probs, fused_cross_entropy and fused_grpo have in common."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from posttrain.cpu import matmul as cpu_matmul
from posttrain.losses import Head, fused_cross_entropy, fused_log_probs
from tests.losses.oracle import counted_products, gradient_error, relative_error
from tests.losses.token_oracle import (
    GRPO,
    CrossEntropy,
    LogProbs,
    as_grpo,
    assert_accurate,
    assert_same_bits,
    random_loss,
    random_tokens,
    wavy,
    with_options,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KINDS = [LogProbs, CrossEntropy, GRPO]
kinds = pytest.mark.parametrize("kind", KINDS)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
supports = pytest.mark.parametrize("support", [None, 20])


@kinds
@dtypes
@supports
def test_matches_float64(device, kind, dtype, support):
    assert_accurate(random_loss(kind, 6, 40, 4503, dtype, device, support=support))


@settings(max_examples=15)
@given(st.data())
def test_any_mix_of_options(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    kind, vocab, support = pick(*KINDS), pick(5, 97, 4097), pick(None, 7, 150)
    options = {"support": support, "bias": pick(False, True), "temperature": pick(1.0, 0.6, 2.0), "vocab_size": vocab}
    shape = 9, pick(9, 32), vocab + pick(0, 13)
    problem = random_tokens(*shape, pick(*DTYPES), device, kind, spread=1.5, **options)
    problem.head = replace(problem.head, scale=pick(1.0, 1 / 6, 2.5), softcap=pick(None, 3.0, 30.0))
    if kind is GRPO:
        problem = as_grpo(problem, [4, 0, 2, 3], [-1.0, 1.0, -0.5, 2.0], [pick(0, 1), 0, pick(0, 1), 0], beta=0.3)
    elif kind is CrossEntropy:
        problem.options["token_weight"] = torch.rand(9, device=device) * (torch.arange(9, device=device) % 3)
    assert_accurate(problem, problem.fused(workspace_bytes=pick(None, 40 * vocab + 200 * (support or 0) + 4000)))


@dtypes
@pytest.mark.parametrize("whole", [slice(1, None, 2), slice(None)], ids=["some", "all"])
def test_an_empty_row_of_the_support_is_the_whole_vocabulary(device, dtype, whole):
    problem = random_tokens(7, 16, 300, dtype, device, bias=True, support=10)
    problem.options["support"][whole] = -1
    assert_accurate(as_grpo(problem, [4, 3], [-1.0, -1.0], [0, 0.15], noise=0.05))


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("support", [None, 12, 300])
def test_many_chunks_and_tiles(monkeypatch, onednn, support):
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(cpu_matmul, "_LEAST_WORK", 1)
    assert_accurate(random_loss(GRPO, 600, 24, 2301, bias=True, support=support))


@pytest.mark.parametrize("support", [None, 20])
@pytest.mark.parametrize("sizes", [(1e-6, 1e-6), (1e-4, 1e4), (1e4, 1e-4)])
def test_fp16_holds_weights_that_change_from_chunk_to_chunk(device, sizes, support):
    weights = torch.tensor(sizes, device=device).repeat_interleave(3)
    problem = random_tokens(6, 16, 900, torch.float16, device, bias=True, support=support, token_weight=weights)
    answer = problem.fused(loss_scale=100 / max(sizes), workspace_bytes=45000)
    assert gradient_error(answer, problem.plain()) < 5e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_confident_token_keeps_its_digits(device, dtype):
    problem = random_tokens(4, 16, 500, dtype, device, spread=1.0, bias=True)
    problem.head.bias[7], problem.targets[:] = 26.0, 7
    answer, exact = problem.fused(loss_scale=1e10), problem.plain()
    assert exact.outputs["loss"] < 1e-7
    torch.testing.assert_close(answer.outputs["log_probs"].double(), exact.outputs["log_probs"], rtol=1e-4, atol=0)
    assert gradient_error(answer, exact) < (1e-4 if dtype == torch.float32 else 5e-3)


@dtypes
def test_probabilities_that_underflow(device, dtype):
    assert_accurate(random_tokens(8, 32, 700, dtype, device, spread=100.0))


@supports
def test_banned_tokens(device, support):
    problem = random_tokens(5, 8, 60, device=device, bias=True, support=support, temperature=0.5)
    problem.head.bias[[each for each in range(40) if each not in problem.targets]] = -math.inf
    assert_accurate(problem)
    problem.head.bias[problem.targets[2]] = -math.inf
    answer = problem.fused()
    assert answer.outputs["loss"] == math.inf
    assert torch.equal(answer.outputs["log_probs"].isneginf(), problem.targets == problem.targets[2])
    assert gradient_error(answer, problem.plain()) < 1e-4


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("by", ["support", "vocabulary"])
def test_a_token_without_alternatives_is_certain(device, by, softcap):
    problem = random_tokens(3, 8, 50, device=device, **{"support" if by == "support" else "vocab_size": 1})
    answer = replace(problem, head=replace(problem.head, softcap=softcap)).fused()
    for value in (*answer.outputs.values(), *answer.grads):
        assert value.abs().max() < 1e-20


@supports
@pytest.mark.parametrize("kind", [LogProbs, CrossEntropy])
def test_no_tokens_give_zeros(device, kind, support):
    answer = random_tokens(0, 8, 50, torch.float16, device, kind, support, bias=True).fused()
    assert answer.outputs["loss"] == 0
    assert answer.outputs["log_probs"].shape == (0,)
    assert not any(grad.any() for grad in answer.grads)


@supports
def test_tokens_without_weight_are_never_read(device, support):
    weights = torch.tensor([1, 0, 1, 1, 0, 1], device=device) / 4
    problem = random_tokens(6, 8, 60, device=device, support=support, token_weight=weights)
    clean = problem.fused()
    problem.hidden[[1, 4]], problem.targets[[1, 4]] = math.nan, -100
    if support:
        problem.options["support"][[1, 4]] = 999
    assert_same_bits(problem.fused(), clean)


@supports
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_a_counted_token_shows(device, support):
    problem = random_tokens(4, 8, 60, device=device, support=support)
    problem.hidden[2, 0] = math.nan
    answer = problem.fused()
    assert answer.outputs["log_probs"].isnan().tolist() == [False, False, True, False]
    assert answer.grads[0].isnan().all(1).tolist() == [False, False, True, False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflowed_loss_scale_reaches_the_gradients(device):
    answer = random_tokens(4, 8, 60, torch.float16, device, LogProbs).fused(loss_scale=math.inf)
    assert not any(grad.isfinite().all() for grad in answer.grads)


@kinds
def test_non_contiguous_inputs_and_the_same_bits_again(device, kind):
    problem = random_loss(kind, 6, 24, 333, device=device, bias=True, support=9)

    def strided(tensor):
        return torch.stack([tensor] * 2, dim=-1)[..., 0] if torch.is_tensor(tensor) else tensor

    head = Head(problem.head.weight.T.contiguous().T, strided(problem.head.bias))
    options = {name: strided(value) for name, value in problem.options.items()}
    problem = kind(strided(problem.hidden), head, strided(problem.targets.int()), options)
    assert_accurate(problem)
    assert_same_bits(problem.fused(), problem.fused())


@kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_inputs_and_nothing_else(device, kind, dtype):
    problem = random_loss(kind, 6, 16, 300, dtype, device)
    masters = replace(problem, hidden=problem.hidden.float() * (1 + 1e-5), head=Head(problem.head.weight.float()))

    def under_autocast(*args, **options):
        with torch.autocast(device.type, dtype):
            return kind.function(*args, **options)

    answer = masters.fused(under_autocast)
    assert [grad.dtype for grad in answer.grads] == [torch.float32] * 2
    assert_accurate(problem, answer)


@pytest.mark.parametrize("support", [None, 4])
def test_float64_passes_gradcheck(hardware, support):
    problem = random_tokens(3, 4, 9, torch.float64, hardware, bias=True, support=support, temperature=1.3)

    def log_probs(hidden, weight, bias):
        return fused_log_probs(hidden, Head(weight, bias, 0.5, 2.0), problem.targets, **problem.options)

    assert torch.autograd.gradcheck(log_probs, problem.leaves()[0])


@dtypes
@pytest.mark.parametrize("compiled", [False, True])
def test_log_probs_under_a_frozen_head(device, dtype, compiled):
    problem = random_tokens(5, 8, 90, dtype, device, LogProbs, bias=True)
    hidden = problem.hidden.clone().requires_grad_()
    function = torch.compile(fused_log_probs, fullgraph=True, backend="aot_eager") if compiled else fused_log_probs
    (grad,) = torch.autograd.grad(wavy(function(hidden, problem.head, problem.targets)), hidden)
    assert relative_error(grad, problem.plain().grads[0]) < (1e-4 if dtype == torch.float32 else 5e-3)


@kinds
def test_repeated_backward_but_no_second_derivative(kind):
    problem = random_loss(kind, 6, 8, 90, bias=True)
    leaves, head = problem.leaves()
    out = kind.function(leaves[0], head, problem.targets, **problem.options)
    loss = out["loss"] if kind is LogProbs else out.loss
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, leaves, create_graph=True)
    for scale, retain in [(4.0, True), (-0.5, False)]:
        (loss * scale).backward(retain_graph=retain)
    for leaf, grad in zip(leaves, problem.fused().grads, strict=True):
        torch.testing.assert_close(leaf.grad, grad * 3.5)


@pytest.mark.parametrize(("trained", "cross_entropy", "log_probs"), [(0, 1, 1), (1, 2, 2), (2, 3, 4)])
def test_the_number_of_products(monkeypatch, trained, cross_entropy, log_probs):
    problem = random_tokens(32, 8, 64)
    for tensor in [problem.hidden, problem.head.weight][:trained]:
        tensor.requires_grad_()
    for function, expected in [(fused_cross_entropy, cross_entropy), (fused_log_probs, log_probs)]:
        with counted_products(monkeypatch, problem) as count:
            out = function(problem.hidden, problem.head, problem.targets)
            if trained:
                (out.sum() if function is fused_log_probs else out.loss).backward()
        assert count() == expected


def test_a_small_support_reads_only_its_rows(monkeypatch):
    problem = random_tokens(32, 8, 8000, support=8)
    exact = problem.plain()
    unused = ~torch.isin(torch.arange(8000), problem.options["support"])
    problem.head.weight[unused] = math.nan
    with counted_products(monkeypatch, problem) as count:
        assert gradient_error(problem.fused(), exact) < 1e-4
    assert count() <= 3 * (~unused).sum() / 8000 + 1e-6


@kinds
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(hardware, kind, dynamic):
    problem = random_loss(kind, 6, 8, 70, device=hardware, bias=True, support=9, temperature=0.7, vocab_size=64)
    torch.compiler.reset()
    function = fused_log_probs if kind is LogProbs else kind.function
    backend = "inductor" if hardware.type == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)

    def run(*args, **options):
        out = compiled(*args, **options)
        return problem.formula(out, None) if kind is LogProbs else out

    assert_same_bits(problem.fused(run), problem.fused())


@kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(kind, reentrant):
    problem = random_loss(kind, 6, 8, 70)
    (hidden, weight), _ = problem.leaves()

    def loss(hidden, weight):
        out = kind.function(hidden, Head(weight), problem.targets, **problem.options)
        return out["loss"] if kind is LogProbs else out.loss

    checkpoint(loss, hidden, weight, use_reentrant=reentrant).backward()
    torch.testing.assert_close([hidden.grad, weight.grad], problem.fused().grads, rtol=0, atol=0)


def test_fake_tensors_get_shapes():
    with FakeTensorMode():
        out = fused_cross_entropy(torch.empty(5, 8), Head(torch.empty(9, 8)), torch.empty(5, dtype=torch.long))
    assert [each.shape for each in out] == [(), (5,), (5,)]


BAD_INPUTS = {
    r"^hidden must have shape": lambda p: replace(p, hidden=p.hidden[None]),
    r"^head.weight has width 7": lambda p: replace(p, head=Head(torch.randn(20, 7))),
    r"^token_ids must be a tensor": lambda p: replace(p, targets=[1] * 4),
    r"^token_ids must have shape \[4\]": lambda p: replace(p, targets=p.targets[1:]),
    r"^token_ids must be int32 or int64": lambda p: replace(p, targets=p.targets.float()),
    r"^token_ids must be from 0 to 19, got -100 at token 1": lambda p: replace(
        p, targets=torch.tensor([0, -100, 0, 0])
    ),
    r"^token_ids must be from 0 to 9": lambda p: with_options(replace(p, targets=p.targets * 0 + 10), vocab_size=10),
    r"^support must have shape \[4, K\]": lambda p: with_options(p, support=p.targets),
    r"^support must be int32": lambda p: with_options(p, support=torch.ones(4, 2)),
    r"^support must hold ids from 0 to 19": lambda p: with_options(p, support=torch.arange(21).expand(4, -1)),
    r"^support must hold ids .* row 0": lambda p: with_options(p, support=torch.arange(-2, 20).expand(4, -1)),
    r"^support lacks the id": lambda p: with_options(p, support=(p.targets[:, None] + 1) % 20),
    r"^temperature": lambda p: with_options(p, temperature=0.0),
    r"^vocab_size must be an integer": lambda p: with_options(p, vocab_size=20.0),
    r"^vocab_size": lambda p: with_options(p, vocab_size=21),
    r"^workspace_bytes": lambda p: with_options(p, workspace_bytes=100),
}


@kinds
@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_names_the_argument(kind, message):
    with pytest.raises(ValueError, match=message):
        BAD_INPUTS[message](random_loss(kind, 4, 8, 20)).fused()


@pytest.mark.parametrize("weights", [torch.ones(3), -torch.ones(4), torch.full((4,), math.nan)])
def test_bad_token_weights(weights):
    with pytest.raises(ValueError, match=r"^token_weight must"):
        random_tokens(4, 8, 20, token_weight=weights).fused()
