from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.cpu import matmul as cpu_matmul
from posttrain.losses import Head, Target, fused_kl
from tests.losses.oracle import Problem, assert_accurate, assert_gradients_accurate, gradient_error, random_problem

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
directions = pytest.mark.parametrize("direction", ["reverse", "forward"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@directions
@dtypes
@pytest.mark.parametrize("teachers", [1, 3])
@pytest.mark.parametrize("noise", [None, 0.05], ids=["far", "near"])
def test_matches_float64(device, direction, dtype, teachers, noise):
    assert_accurate(random_problem(7, 40, 5003, teachers, dtype, device, noise, direction=direction))


@settings(max_examples=25)
@given(st.data())
def test_any_mix_of_options(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    tokens, vocab, dtype = draw(st.integers(3, 12)), draw(st.sampled_from([5, 97, 4097])), draw(st.sampled_from(DTYPES))

    def model():
        width, rows = draw(st.sampled_from([9, 32])), vocab + draw(st.sampled_from([0, 13]))
        bias = torch.randn(rows, device=device).to(dtype) if draw(st.booleans()) else None
        weight = (torch.randn(rows, width, device=device) * 0.4).to(dtype)
        head = Head(weight, bias, draw(st.sampled_from([1.0, 1 / 6, 2.5])), draw(st.sampled_from([None, 3.0, 30.0])))
        return torch.randn(tokens, width, device=device).to(dtype), head

    def weights():
        values = torch.rand(tokens, device=device) * (torch.rand(tokens, device=device) < 0.7)
        values[:2] = 0.5
        return values

    targets = [Target(*model(), weights() if draw(st.booleans()) else 0.7) for _ in range(draw(st.integers(1, 4)))]
    options = {
        "token_weight": weights(),
        "direction": draw(st.sampled_from(["reverse", "forward"])),
        "temperature": draw(st.sampled_from([1.0, 0.6, 2.0])),
        "vocab_size": vocab,
    }
    problem = Problem(*model(), targets, options)
    assert_accurate(problem, problem.fused(workspace_bytes=draw(st.sampled_from([None, 45 * vocab + 9000]))))


@directions
def test_one_teacher_per_token_in_any_order(device, direction):
    problem = random_problem(30, 16, 301, teachers=11, device=device, direction=direction)
    owner = torch.randint(11, (30,), device=device)
    problem.targets = [replace(target, weight=2.0 * (owner == index)) for index, target in enumerate(problem.targets)]
    assert_accurate(problem)


@dtypes
def test_many_tokens_do_not_underflow_or_drift(hardware, dtype):
    problem = random_problem(16384, 16, 1000, dtype=dtype, device=hardware, noise=0.05)
    # Without a loss scale, fp16 could not even hold the exact gradient.
    assert_accurate(problem, problem.fused(loss_scale=65536.0))


@directions
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_fp16_holds_any_size_of_weight(device, direction, size):
    problem = random_problem(6, 32, 9000, dtype=torch.float16, device=device, noise=0.05, spread=1.0)
    problem.options = {"token_weight": torch.rand(6, device=device) * size, "direction": direction}
    assert gradient_error(problem.fused(loss_scale=100 / size), problem.plain()) < 5e-3


@directions
@dtypes
def test_probabilities_that_underflow(device, direction, dtype):
    problem = random_problem(24, 32, 700, teachers=2, dtype=dtype, device=device, spread=100.0, direction=direction)
    answer, exact = problem.fused(), problem.plain()
    torch.testing.assert_close(answer.per_token.double(), exact.per_token, rtol=1e-4, atol=1e-4)
    assert_gradients_accurate(problem, answer, exact)


@directions
def test_a_confident_student_keeps_its_small_gradient(device, direction):
    problem = random_problem(4, 16, 500, device=device, spread=1.0, bias=True, direction=direction)
    problem.head.bias[7] = 24.0
    problem.targets[0].head.bias[7] = 22.0 if direction == "forward" else -5.0
    assert gradient_error(problem.fused(), problem.plain()) < 1e-4


@directions
@pytest.mark.parametrize("teachers", [1, 2])
def test_a_shift_of_all_logits_changes_nothing(device, direction, teachers):
    problem = random_problem(6, 16, 600, teachers, device=device, noise=0.05, bias=True, direction=direction)
    problem.head = replace(problem.head, bias=problem.head.bias - 100)
    assert_accurate(problem)


def test_a_teacher_equal_to_the_student_gives_nothing(device):
    problem = random_problem(5, 16, 300, device=device, noise=0.0)
    answer = problem.fused()
    assert answer.loss == 0
    assert not any(grad.any() for grad in answer.grads)


@directions
def test_float64_passes_gradcheck(hardware, direction):
    problem = random_problem(3, 4, 7, teachers=2, dtype=torch.float64, device=hardware, bias=True)

    def loss(hidden, weight, bias):
        return fused_kl(hidden, Head(weight, bias, 0.5, 2.0), problem.targets, None, direction, 1.3).loss

    assert torch.autograd.gradcheck(loss, problem.leaves()[0])


@dtypes
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
def test_both_cpu_matrix_libraries(monkeypatch, dtype, onednn):
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", onednn)
    assert_accurate(random_problem(600, 24, 1301, dtype=dtype, bias=True))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    problem = random_problem(15000, 16, 151936, dtype=torch.bfloat16, device="cuda")
    assert_accurate(problem, problem.fused(workspace_bytes=26 << 30))
