"""The kernels' path keeps the bf16 gradient of several chunks for one matmul."""

import numpy as np
import pytest
import torch

from benchmarks.fused_kl import bytes_moved
from posttrain.losses import Head, PolicyGradient, chunks, fused_jsd, workspace
from posttrain.losses.chunks import Projection
from posttrain.losses.kl.chunks import Problem, solve_in_chunks
from posttrain.losses.kl.steps import KL, choose_backend
from posttrain.losses.workspace import CUDA_BUDGET, Spans, plan_spans
from tests.losses.oracle import assert_accurate, random_problem
from tests.losses.test_cuda_host import Recorder

BUDGET = 36_000  # for a vocabulary of 300 and a width of 16: four tokens, if nothing is kept


@pytest.fixture
def plans(device, monkeypatch):
    """Those that were made, with chunks in multiples of four rows."""
    if device.type == "cpu" and not Projection(torch.ones(1), Head(torch.ones(1)), 1, 1.0).uses_triton:
        pytest.skip("torch's row steps write the gradient over the logits")
    made = []
    for module in (workspace, chunks):
        monkeypatch.setattr(module, "TILED_ROWS", 4)
    monkeypatch.setattr(chunks, "plan_spans", lambda *sizes: made.append(plan_spans(*sizes)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("tokens", "plan"), [(18, Spans(8, 18, True)), pytest.param(48, Spans(8, 16, False), marks=pytest.mark.sweep)]
)
def test_borrowed_logits_and_several_spans(device, plans, tokens, plan):
    problem = random_problem(tokens, 16, 310, dtype=torch.bfloat16, device=device, bias=True, vocab_size=300)
    assert_accurate(problem, problem.fused(workspace_bytes=BUDGET))
    assert plans == [plan]


@pytest.mark.sweep
def test_with_several_teachers_and_a_policy_gradient(device, plans):
    problem = random_problem(14, 16, 300, teachers=2, dtype=torch.bfloat16, device=device)
    weight = torch.rand(14, device=device) * (torch.arange(14, device=device) != 5)
    policy = PolicyGradient(torch.arange(14, device=device), torch.randn(14, device=device))
    options = {"token_weight": weight, "policy_gradient": policy}
    whole = problem.fused(fused_jsd, **options)
    torch.testing.assert_close(problem.fused(fused_jsd, workspace_bytes=BUDGET, **options), whole)
    assert len(plans) == 1 and plans[0].span > plans[0].height


@pytest.mark.parametrize(("tokens", "gigabytes"), [(8192, 55), (16384, 141), (1000, 15)])
def test_the_traffic_at_real_size(fake_cuda, tokens, gigabytes):
    width, vocab = 4096, 151936
    with fake_cuda.device:
        hidden, weight = (torch.empty(rows, width, dtype=torch.bfloat16) for rows in (tokens, vocab))
        side, weights = Projection(hidden, Head(weight), vocab, 1.0), torch.empty(1, tokens)
    problem, active = Problem(side, [side], weights, weights[0]), np.array([[True], [False]]).repeat(tokens, 1)
    with Recorder() as seen:
        solve_in_chunks(problem, KL(choose_backend(True), reverse=True), active, [True, True, False], CUDA_BUDGET)

    count, launches = bytes_moved(tokens, width, vocab), len(fake_cuda.launches)
    spans = (len(seen.products) - 2 * launches) // 2
    assert count["heads and the head's gradient"] == (2 * launches + 5 * spans - 2) * weight.nbytes
    assert round(sum(count.values()) / 1e9) == gigabytes
    assert sum(seen.largest_allocations) - 2 * weight.nbytes <= CUDA_BUDGET
    assert tokens < 1024 or all(product[3] % (1024 * weight.numel()) == 0 for product in seen.products)
