import math
from dataclasses import replace

import pytest
import torch

from posttrain.losses import Head, Target, fused_kl
from tests.losses.oracle import Problem, assert_accurate, counted_products, random_problem

directions = pytest.mark.parametrize("direction", ["reverse", "forward"])


def assert_same_bits(left, right):
    for one, other in zip([*left[:3], *left.grads], [*right[:3], *right.grads], strict=True):
        assert torch.equal(one, other)


def test_same_input_same_bits(device):
    problem = random_problem(9, 24, 4500, teachers=2, device=device, bias=True)
    assert_same_bits(problem.fused(), problem.fused())


def test_non_contiguous_inputs(device):
    problem = random_problem(6, 24, 333, device=device, bias=True, token_weight=torch.rand(12, device=device)[::2])

    def strided(tensor):
        return torch.stack([tensor.t().contiguous().t()] * 2, dim=-1)[..., 0]

    def restride(head):
        return Head(head.weight.T.contiguous().T, strided(head.bias))

    teacher = problem.targets[0]
    targets = [Target(strided(teacher.hidden), restride(teacher.head))]
    assert_accurate(Problem(strided(problem.hidden), restride(problem.head), targets, problem.options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("tokens", [0, 4], ids=["no tokens", "no weight"])
def test_nothing_to_train_gives_zeros(device, tokens, dtype):
    problem = random_problem(tokens, 8, 50, dtype=dtype, device=device, bias=True)
    if tokens:
        problem.options["token_weight"] = torch.zeros(tokens, device=device)
    answer = problem.fused()
    assert answer.loss == 0
    assert answer.per_token.shape == answer.entropy.shape == (tokens,)
    assert not any(grad.any() for grad in answer.grads)


@directions
def test_tokens_without_weight_cannot_poison(device, direction):
    problem = random_problem(8, 8, 60, teachers=2, device=device, direction=direction)
    problem.options["token_weight"] = torch.tensor([1, 0, 1, 1, 0, 1, 1, 1], device=device) / 6
    problem.targets[1] = replace(problem.targets[1], weight=torch.tensor([1, 1, 0, 1, 1, 0, 0, 1.0], device=device))
    clean = problem.fused()
    problem.hidden[[1, 4]] = math.nan
    problem.targets[0].hidden[[1, 4]] = math.inf
    problem.targets[1].hidden[[1, 2, 4, 5, 6]] = math.nan
    problem.targets[1].weight[4] = math.nan
    assert_same_bits(problem.fused(), clean)


@directions
@pytest.mark.parametrize("teachers", [1, 2])
@pytest.mark.parametrize("side", ["student", "teacher"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_a_counted_token_shows(device, direction, teachers, side):
    problem = random_problem(4, 8, 60, teachers, device=device, direction=direction)
    (problem.hidden if side == "student" else problem.targets[0].hidden)[2, 0] = math.nan
    answer = problem.fused()
    assert answer.per_token.isnan().tolist() == [False, False, True, False]
    assert answer.grads[0][2].isnan().all()


@directions
@pytest.mark.parametrize("teachers", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_banned_tokens_with_a_finite_kl(device, direction, teachers, dtype):
    problem = random_problem(5, 8, 6000, teachers, dtype, device, bias=True, direction=direction, temperature=0.5)
    student, teacher_heads = [problem.head], [target.head for target in problem.targets]
    for head in student + teacher_heads:
        head.bias[:4200] = -math.inf
    for head in student if direction == "reverse" else teacher_heads:
        head.bias[5000:5100] = -math.inf
    assert_accurate(problem)


@directions
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_kl_is_infinite_even_where_the_mass_underflows(device, direction):
    problem = random_problem(3, 8, 40, teachers=2, device=device, bias=True, direction=direction)
    problem.targets[1] = replace(problem.targets[1], weight=torch.tensor([0.0, 1.0, 0.0], device=device))
    heads = problem.head, problem.targets[1].head
    allows, bans = heads if direction == "reverse" else heads[::-1]
    allows.bias[5], bans.bias[5] = -500.0, -math.inf
    if direction == "forward":
        problem.targets[0].head.bias[5] = -math.inf
    answer = problem.fused()
    assert answer.loss == math.inf
    assert answer.per_token.isfinite().tolist() == [True, False, True]
    assert answer.grads[0].isfinite().all(1).tolist() == [True, False, True]


def test_a_softcap_makes_a_ban_finite(device):
    problem = random_problem(3, 8, 40, device=device, bias=True)
    target = problem.targets[0]
    target.head.bias[5] = -math.inf
    problem.targets = [replace(target, head=replace(target.head, softcap=5.0))]
    assert_accurate(problem)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_scaled_and_repeated_backward(device, dtype):
    problem = random_problem(5, 8, 90, dtype=dtype, device=device, bias=True)
    expected = problem.fused().grads
    leaves, head = problem.leaves()
    loss = fused_kl(leaves[0], head, problem.targets).loss
    for scale, retain in [(4.0, True), (1.0, True), (-0.5, False)]:
        (loss * scale).backward(retain_graph=retain)
    for leaf, grad in zip(leaves, expected, strict=True):
        torch.testing.assert_close(leaf.grad, grad * 4.5)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_second_derivatives_are_refused():
    problem = random_problem(3, 8, 20)
    leaves, head = problem.leaves()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fused_kl(leaves[0], head, problem.targets).loss, leaves, create_graph=True)


def test_tied_head_and_a_teacher_that_shares_it(device):
    table = torch.randn(50, 8, device=device, requires_grad=True)
    ids, teacher_hidden = torch.randint(50, (6,), device=device), torch.randn(6, 8, device=device, requires_grad=True)
    out = fused_kl(table[ids], Head(table), [Target(teacher_hidden, Head(table))])
    out.loss.backward()
    d_hidden, d_weight = (
        Problem(table[ids], Head(table), [Target(teacher_hidden.detach(), Head(table.detach()))]).plain().grads
    )
    torch.testing.assert_close(table.grad, d_weight.index_add(0, ids, d_hidden).float())
    assert teacher_hidden.grad is None
    assert not out.per_token.requires_grad
    assert not out.entropy.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_inputs_and_nothing_else(device, dtype):
    problem = random_problem(6, 16, 300, dtype=dtype, device=device, noise=0.05)
    masters = Problem(problem.hidden.float(), Head(problem.head.weight.float()), problem.targets)
    with torch.autocast(device.type, dtype):
        answer = masters.fused()
    assert [grad.dtype for grad in answer.grads] == [torch.float32] * 2
    assert_accurate(problem, answer)


def test_masters_get_gradients_too_small_for_fp16(device):
    weights = torch.full((6,), 1e-6, device=device)
    problem = random_problem(6, 16, 300, dtype=torch.float16, device=device, noise=0.05, token_weight=weights)
    masters = Problem(problem.hidden.float(), Head(problem.head.weight.float()), problem.targets, problem.options)
    with torch.autocast(device.type, torch.float16):
        answer = masters.fused()
    assert_accurate(problem, answer)


@pytest.mark.parametrize("narrow", ["hidden", "head"])
def test_a_student_in_two_dtypes(device, narrow):
    problem = random_problem(6, 16, 700, dtype=torch.bfloat16, device=device)
    hidden, weight = problem.hidden, problem.head.weight
    hidden, weight = (hidden, weight.float()) if narrow == "hidden" else (hidden.float(), weight)
    answer = Problem(hidden, Head(weight), problem.targets).fused()
    assert [grad.dtype for grad in answer.grads] == [hidden.dtype, weight.dtype]
    assert_accurate(problem, answer)


def test_teachers_in_other_dtypes(device):
    problem = random_problem(6, 16, 300, teachers=2, device=device)
    first, second = problem.targets
    problem.targets = [
        Target(first.hidden.bfloat16(), Head(first.head.weight.bfloat16())),
        Target(second.hidden.half(), second.head),
    ]
    assert_accurate(problem)


def count_products(monkeypatch, problem, trained):
    for tensor in trained:
        tensor.requires_grad_()
    with counted_products(monkeypatch, problem) as count:
        loss = fused_kl(problem.hidden, problem.head, problem.targets, **problem.options).loss
        if trained:
            loss.backward()
    return count()


@pytest.mark.parametrize(("trained", "student_products"), [(0, 1), (1, 2), (2, 3)])
def test_k_teachers_cost_k_products(monkeypatch, trained, student_products):
    problem = random_problem(32, 8, 64, teachers=4)
    assert count_products(monkeypatch, problem, [problem.hidden, problem.head.weight][:trained]) == 4 + student_products


def test_only_weighted_pairs_are_paid_for(monkeypatch):
    problem = random_problem(32, 8, 64, teachers=4, token_weight=(torch.arange(32) < 16).float())
    problem.targets = [
        replace(each, weight=torch.arange(32) % 4 == index) for index, each in enumerate(problem.targets)
    ]
    assert count_products(monkeypatch, problem, [problem.hidden, problem.head.weight]) == 4 / 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    problem = random_problem(6, 8, 70, teachers=2, device=device, bias=True, temperature=0.7, vocab_size=64)
    problem.targets[0] = replace(problem.targets[0], weight=torch.rand(6, device=device))
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="inductor" if device.type == "cuda" else "aot_eager")
    def compiled(hidden, head, targets, **options):
        return fused_kl(
            hidden, Head(head.weight, head.bias), [Target(t.hidden, t.head, t.weight) for t in targets], **options
        )

    assert_same_bits(problem.fused(compiled), problem.fused())


def with_target(problem, **changes):
    return {"targets": [replace(problem.targets[0], **changes)]}


BAD_INPUTS = {
    r"^hidden must have shape": lambda p: {"hidden": p.hidden[None]},
    r"^hidden must be float32": lambda p: {"hidden": p.hidden.long()},
    r"^head must be a Head": lambda p: {"head": p.head.weight},
    r"^head.weight has width 7": lambda p: {"head": Head(torch.randn(20, 7))},
    r"^head.weight is on meta": lambda p: {"head": Head(p.head.weight.to("meta"))},
    r"^head.bias must have shape \[20\]": lambda p: {"head": Head(p.head.weight, torch.zeros(19))},
    r"^head.scale": lambda p: {"head": Head(p.head.weight, scale=0)},
    r"^head.softcap": lambda p: {"head": Head(p.head.weight, softcap=-1.0)},
    r"^targets must be": lambda p: {"targets": []},
    r"^targets must be a list": lambda p: {"targets": p.targets[0]},
    r"^targets\[0\].hidden must have shape \[4, H\]": lambda p: with_target(p, hidden=torch.randn(5, 8)),
    r"^targets\[0\].hidden is on meta": lambda p: with_target(p, hidden=p.hidden.to("meta")),
    r"^targets\[0\].head has a vocabulary of 21": lambda p: with_target(p, head=Head(torch.randn(21, 8))),
    r"^targets\[0\].weight must be finite": lambda p: with_target(p, weight=-1.0),
    r"^targets\[0\].weight .* at token 2": lambda p: with_target(p, weight=torch.tensor([1, 1, -1, 1])),
    r"^targets\[0\].weight must be a number or a tensor": lambda p: with_target(p, weight=[1.0] * 4),
    r"^targets\[0\].weight must have shape": lambda p: with_target(p, weight=torch.ones(3)),
    r"^token_weight must have shape": lambda p: {"token_weight": torch.ones(4, 1)},
    r"^token_weight .* not negative": lambda p: {"token_weight": -torch.ones(4)},
    r"^token_weight must be finite": lambda p: {"token_weight": torch.full((4,), math.nan)},
    r"^direction": lambda p: {"direction": "both"},
    r"^temperature": lambda p: {"temperature": 0.0},
    r"^vocab_size": lambda p: {"vocab_size": 21},
    r"^workspace_bytes": lambda p: {"workspace_bytes": 100},
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_names_the_argument(message):
    problem = random_problem(4, 8, 20)
    arguments = {"hidden": problem.hidden, "head": problem.head, "targets": problem.targets}
    with pytest.raises(ValueError, match=message):
        fused_kl(**arguments | BAD_INPUTS[message](problem))


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("POSTTRAIN_BACKEND", "cuda")
    with pytest.raises(ValueError, match="POSTTRAIN_BACKEND"):
        random_problem(4, 8, 20).fused()
