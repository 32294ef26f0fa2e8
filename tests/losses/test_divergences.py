"""`fused_jsd`, `fused_divergence`, and the policy gradient beside any divergence."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from posttrain.losses import Head, PolicyGradient, Target, fused_divergence, fused_jsd, fused_kl, release_workspace
from posttrain.losses.kl import steps
from tests.losses.oracle import (
    Answer,
    Problem,
    assert_accurate,
    assert_gradients_accurate,
    counted_products,
    gradient_error,
    plain_jsd,
    plain_logits,
    random_problem,
    relative_error,
)

FULL_SWEEPS = os.environ.get("POSTTRAIN_FULL_SWEEPS") == "1"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def reverse_kl(student, teacher):
    return (student.softmax(1) * (student.log_softmax(1) - teacher.log_softmax(1))).sum(1)


def signed_error(student, teacher):
    """Depends on the logits themselves, and may be negative."""
    return (student - teacher).square().mean(1) - student[:, 0] * 9


def top_three(student, teacher):
    values, ids = teacher.topk(3)
    return -(values.softmax(1) * student.log_softmax(1).gather(1, ids)).sum(1)


@dataclass
class Divergence(Problem):
    """`function` is the fused loss, and `formula` the same of two sets of logits."""

    function: object = fused_kl
    formula: object = reverse_kl

    def fused(self, function=None, **options):
        return super().fused(function or self.function, **options)

    def plain(self, dtype=torch.float64):
        leaves, head = self.leaves(dtype)
        scoring = {name: self.options[name] for name in ("temperature", "vocab_size") if name in self.options}
        logits = plain_logits(leaves[0], head, dtype, **scoring)
        per_token = sum(
            target.weight * self.formula(logits, plain_logits(target.hidden, target.head, dtype, **scoring))
            for target in self.targets
        )
        losses = per_token
        if policy := self.options.get("policy_gradient"):
            log_probs = logits.log_softmax(1).gather(1, policy.token_ids.long()[:, None])[:, 0]
            ratio = (log_probs - (log_probs.detach() if policy.old_log_probs is None else policy.old_log_probs)).exp()
            bounded = ratio.clamp(1 - policy.clip_low, 1 + policy.clip_high)
            losses = per_token - torch.minimum(ratio * policy.advantages, bounded * policy.advantages)
        loss = (losses * self.options.get("token_weight", 1 / len(losses))).sum()
        entropy = torch.special.entr(logits.detach().softmax(1)).sum(1)
        return Answer(loss.detach(), per_token.detach(), entropy, list(torch.autograd.grad(loss, leaves)))


def with_loss(problem, loss):
    """`loss` is "kl", the JSD's beta, or a function of logits."""
    if loss == "kl":
        pair = fused_kl, reverse_kl
    elif callable(loss):
        pair = partial(fused_divergence, fn=loss), loss
    else:
        pair = partial(fused_jsd, beta=loss), partial(plain_jsd, beta=loss)
    return Divergence(problem.hidden, problem.head, problem.targets, problem.options, *pair)


def random_policy(problem, on_policy=False):
    scoring = {name: problem.options[name] for name in ("temperature", "vocab_size") if name in problem.options}
    log_probs = plain_logits(problem.hidden, problem.head, torch.float32, **scoring).log_softmax(1)
    ids = log_probs.exp().multinomial(1)
    old = log_probs.gather(1, ids)[:, 0]
    old += 0.3 * torch.randn_like(old)
    return PolicyGradient(ids[:, 0].int(), torch.randn_like(old), None if on_policy else old, 0.1, 0.28)


def assert_same_bits(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


@dtypes
@pytest.mark.parametrize(("beta", "teachers"), [(0.5, 1), (0.1, 3), (1e-4, 1), (1 - 1e-6, 1)])
@pytest.mark.parametrize("noise", [None, 0.05], ids=["far", "near"])
def test_the_jsd_matches_float64(device, dtype, beta, teachers, noise):
    problem = with_loss(random_problem(2, 40, 4500, teachers, dtype, device, noise), beta)
    assert_accurate(problem, problem.fused(loss_scale=1 / (beta * (1 - beta))))


@pytest.mark.parametrize("beta", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_near_agreement_the_jsd_is_as_accurate_as_the_kl(device, beta):
    def errors(loss):
        problem = with_loss(base, loss)
        answer, exact = problem.fused(), problem.plain()
        return relative_error(answer.per_token, exact.per_token), gradient_error(answer, exact)

    base = random_problem(8, 40, 2000, device=device, noise=0.01)
    for of_jsd, of_kl in zip(errors(beta), errors("kl"), strict=True):
        assert of_jsd < 2 * of_kl


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_jsd_matches_trl(beta):
    module = pytest.importorskip("trl.kernels.chunked_divergence")
    problem = random_problem(6, 16, 300)
    leaves, _ = problem.leaves()
    (target,) = problem.targets
    losses, _ = module.ChunkedDivergenceFunction.apply(*leaves, None, target.hidden, target.head.weight, None, beta)
    answer = problem.fused(fused_jsd, beta=beta)
    torch.testing.assert_close(answer.per_token, losses)
    torch.testing.assert_close(answer.grads, list(torch.autograd.grad(losses.mean(), leaves)))


@settings(max_examples=40 if FULL_SWEEPS else 10)
@given(st.data())
def test_any_loss_with_any_options(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    tokens, vocab, dtype = pick(3, 7), pick(5, 97), pick(*DTYPES)

    def model():
        width, rows = pick(9, 32), vocab + pick(0, 13)
        bias = torch.randn(rows, device=device).to(dtype) if pick(False, True) else None
        weight = (torch.randn(rows, width, device=device) * 0.4).to(dtype)
        return torch.randn(tokens, width, device=device).to(dtype), Head(weight, bias, pick(1, 0.3), pick(None, 3.0))

    def weights():
        values = torch.rand(tokens, device=device) * (torch.rand(tokens, device=device) < 0.6)
        return values.index_fill_(0, torch.arange(2, device=device), 0.5)

    targets = [Target(*model(), weights() if pick(True, False) else 0.7) for _ in range(pick(1, 2, 4))]
    options = {"token_weight": weights(), "temperature": pick(1.0, 0.6), "vocab_size": vocab}
    problem = with_loss(Problem(*model(), targets, options), pick("kl", 0.3, signed_error, top_three))
    counted = sum(target.weight for target in targets) * options["token_weight"] > 0
    if pick(True, False):
        options["policy_gradient"] = random_policy(problem, on_policy=pick(False, True))
        counted = options["token_weight"] > 0
    rounds = pick(None, [targets[:1], targets[1:] or [replace(targets[0], weight=0)]])

    def fused(hidden, head, targets, **options):
        return problem.function(hidden, head, iter(rounds) if rounds else targets, **options)

    answer, exact = problem.fused(fused, workspace_bytes=pick(None, 90 * vocab + 9000)), problem.plain()
    assert_gradients_accurate(problem, answer, exact)
    for value, expected in zip(
        answer[:3], (exact.loss, exact.per_token * counted, exact.entropy * counted), strict=True
    ):
        torch.testing.assert_close(value.double(), expected, rtol=1e-4, atol=2e-5)
    with torch.inference_mode():
        torch.testing.assert_close(fused(problem.hidden, problem.head, targets, **options).loss, answer.loss)


@pytest.mark.parametrize("loss", [0.5, reverse_kl])
@pytest.mark.parametrize("teachers", [1, 2])
def test_bans_leave_it_finite(device, loss, teachers):
    problem = with_loss(random_problem(5, 8, 300, teachers, device=device, bias=True), loss)
    expected = replace(problem, head=replace(problem.head, bias=problem.head.bias.clone()))
    problem.head.bias[:100], expected.head.bias[:100] = -math.inf, -1e4
    for target in problem.targets:
        target.head.bias[50 : 150 if loss == 0.5 else 100] = -1e4
    answer = problem.fused()
    assert_accurate(expected, answer)
    assert not answer.grads[2][:100].any()


@pytest.mark.parametrize("teacher_bias", [22.0, -5.0])
def test_a_confident_student_keeps_its_small_gradient(device, teacher_bias):
    problem = with_loss(random_problem(4, 16, 500, device=device, spread=1.0, bias=True), 0.5)
    problem.head.bias[7], problem.targets[0].head.bias[7] = 24.0, teacher_bias
    assert gradient_error(problem.fused(), problem.plain()) < 1e-4


def test_a_teacher_equal_to_the_student_gives_no_jsd(device):
    answer = random_problem(5, 16, 300, device=device, noise=0.0).fused(fused_jsd, beta=0.3)
    assert answer.loss == 0
    assert not any(grad.any() for grad in answer.grads)


@pytest.mark.parametrize("loss", [0.5, reverse_kl])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_shows_only_in_tokens_that_count(device, loss):
    weights = torch.tensor([1, 0, 1, 1], device=device)
    problem = with_loss(random_problem(4, 8, 60, device=device, token_weight=weights), loss)
    problem.targets[0].hidden[1:3, 0] = math.nan
    answer = problem.fused()
    assert answer.per_token.isnan().tolist() == answer.grads[0].isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("size", [1e-7, 1e5])
def test_fp16_holds_a_function_of_any_size(device, size):
    problem = random_problem(6, 32, 900, dtype=torch.float16, device=device)
    problem = with_loss(problem, lambda student, teacher: size * reverse_kl(student, teacher))
    assert gradient_error(problem.fused(loss_scale=100 / size, workspace_bytes=60000), problem.plain()) < 5e-3


@pytest.mark.parametrize("loss", ["kl", 0.5, signed_error])
def test_a_policy_gradient_costs_no_matmul(monkeypatch, loss):
    problem = with_loss(random_problem(32, 8, 64, teachers=2), loss)
    problem.options["policy_gradient"] = random_policy(problem)
    with counted_products(monkeypatch, problem) as count:
        problem.fused()
    assert count() == 2 + 3


@pytest.mark.parametrize("loss", [0.5, reverse_kl])
def test_no_tensor_is_as_large_as_the_logits(loss):
    problem = with_loss(random_problem(96, 8, 2000, teachers=2), loss)
    problem.options["policy_gradient"] = random_policy(problem)
    release_workspace()
    with torch.profiler.profile(profile_memory=True) as profile:
        problem.fused(workspace_bytes=500_000)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 500_000 < 96 * 2000 * 4


def test_a_token_without_advantage_needs_no_id(device):
    problem = random_problem(4, 8, 60, device=device)
    policy = problem.options["policy_gradient"] = random_policy(problem)
    policy.advantages[1] = 0
    clean = problem.fused()
    policy.token_ids[1], policy.old_log_probs[1] = -100, math.nan
    assert_same_bits(problem.fused(), clean)


@pytest.mark.parametrize("loss", [0.5, top_three])
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "autocast"])
def test_inside_torch_s_wrappers(loss, wrapper):
    problem = with_loss(random_problem(6, 8, 70, dtype=torch.bfloat16), loss)
    problem.options["policy_gradient"] = random_policy(problem)
    torch.compiler.reset()
    wrap = {
        "compile": partial(torch.compile, fullgraph=not callable(loss), backend="aot_eager"),
        "checkpoint": lambda function: partial(checkpoint, function, use_reentrant=False),
        "autocast": torch.autocast("cpu", torch.bfloat16),
    }[wrapper]
    assert_same_bits(problem.fused(wrap(lambda *args, **options: problem.function(*args, **options))), problem.fused())


@pytest.fixture
def always_compiled(monkeypatch):
    monkeypatch.setattr(steps, "_COMPILED_ON", {"cpu", "cuda"})
    monkeypatch.setattr(steps, "_uncompilable", set())
    torch.compiler.reset()


@pytest.mark.skipif(not FULL_SWEEPS, reason="compiling is slow")
def test_a_function_is_compiled_once(hardware, always_compiled):
    def check(tokens):
        problem = random_problem(tokens, 8, 700, device=hardware, bias=True, temperature=0.7)
        problem.head = replace(problem.head, softcap=9.0)
        assert_accurate(with_loss(problem, lambda student, teacher: reverse_kl(student, teacher)))

    check(64)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(75)
    assert not steps._uncompilable


def test_without_a_compiler_a_function_runs_as_it_is(monkeypatch, always_compiled, caplog):
    def no_compiler(*_):
        raise FileNotFoundError("g++")

    monkeypatch.setattr(steps, "_compiled_evaluate", lambda: torch.compile(steps._evaluate, backend=no_compiler))
    for _ in range(2):
        assert_accurate(with_loss(random_problem(6, 8, 70), top_three))
    assert caplog.text.count("without compiling") == 1


IDS, ONES = torch.arange(4), torch.ones(4)
BAD_INPUTS = {
    r"^beta must be a number from 0 to 1, got 1.5": partial(fused_jsd, beta=1.5),
    r"^beta must be a number from 0 to 1, got nan": partial(fused_jsd, beta=math.nan),
    r"^fn must be a function": partial(fused_divergence, fn="kl"),
    r"^fn must return one value for each row, .* got \[\]": partial(fused_divergence, fn=lambda s, t: (s - t).sum()),
    r"^fn must return .* got float": partial(fused_divergence, fn=lambda s, t: 1.0),
    r"^fn must be differentiable": partial(fused_divergence, fn=lambda s, t: t.sum(1)),
    r"^fn changes a tensor in place": partial(fused_divergence, fn=lambda s, t: s.softmax(1).sub_(t).abs().sum(1)),
    r"^policy_gradient must be a": partial(fused_kl, policy_gradient=(IDS, ONES)),
    r"^token_ids must be from 0 to 19": partial(fused_kl, policy_gradient=PolicyGradient(IDS + 17, ONES)),
    r"^advantages must have shape": partial(fused_kl, policy_gradient=PolicyGradient(IDS, ONES[:2])),
    r"^advantages must be finite": partial(fused_kl, policy_gradient=PolicyGradient(IDS, ONES / 0)),
    r"^old_log_probs must be finite": partial(fused_kl, policy_gradient=PolicyGradient(IDS, ONES, ONES / 0)),
    r"^clip_low": partial(fused_kl, policy_gradient=PolicyGradient(IDS, ONES, clip_low=-1)),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_names_the_argument(message):
    with pytest.raises(ValueError, match=message):
        random_problem(4, 8, 20).fused(BAD_INPUTS[message])
