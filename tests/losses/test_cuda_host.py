import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from posttrain.losses import GRPOObjective, Head, PolicyGradient
from posttrain.losses.chunks import Projection
from posttrain.losses.kl.chunks import Problem, solve_in_chunks
from posttrain.losses.kl.steps import JSD, KL, choose_backend
from posttrain.losses.tokens.grpo import GRPOProblem, solve_grpo
from posttrain.losses.tokens.scorer import TokenScorer
from tests.losses.oracle import random_problem

GIB = 1 << 30


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products, self.largest_allocations = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.dtype_out:  # torch 2.11 cannot run this one on meta tensors
            result = kwargs["out"]
            assert args[0].shape == result.shape == torch.mm(args[1], args[2]).shape
        else:
            result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            left, right = [arg for arg in args if torch.is_tensor(arg)][-2:]
            self.products.append((left.dtype, right.dtype, result.dtype, left.numel() * right.shape[1]))
        elif func.overloadpacket is torch.ops.aten.empty:
            self.largest_allocations = sorted([*self.largest_allocations, result.nbytes])[-3:]
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("teachers", [1, 3])
@pytest.mark.parametrize("loss", ["kl", "jsd", "kl and policy gradient"])
def test_the_chunk_loop_never_reads_the_device(fake_cuda, dtype, teachers, loss):
    tokens, width, vocab = 8192, 4096, 151936

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=fake_cuda.device)

    head, weights = Head(empty(vocab, width), empty(vocab)), empty(teachers + 1, tokens, dtype=torch.float32)
    targets = [Projection(empty(tokens, width), Head(empty(vocab + 128, width)), vocab, 1.0) for _ in range(teachers)]
    active = np.ones((teachers, tokens), bool)
    active[1:] = np.random.default_rng(0).random((teachers - 1, tokens)) < 0.5
    policy = PolicyGradient(empty(tokens, dtype=torch.long), weights[0], weights[0]) if "policy" in loss else None
    problem = Problem(Projection(empty(tokens, width), head, vocab, 1.0), targets, weights[1:], weights[0], policy)
    divergence = JSD(choose_backend(True), 0.5) if loss == "jsd" else KL(choose_backend(True), reverse=True)
    terms = np.vstack([active, np.full(tokens, policy is not None)])
    with Recorder() as seen:
        *_, d_weight, _, _ = solve_in_chunks(problem, divergence, terms, [True] * 3, workspace_bytes=2816 << 20)

    assert {product[:3] for product in seen.products} == {(dtype, dtype, torch.float32)}
    assert sum(product[3] for product in seen.products) == vocab * (width * (3 * tokens + active.sum()) + tokens)
    assert sum(seen.largest_allocations) - head.weight.nbytes < 4 * GIB
    assert d_weight.dtype == torch.float32
    kernels = {
        "kl": {"_kl_kernel"} if teachers == 1 else {"_kl_kernel", "_mix_kernel"},
        "jsd": {"_jsd_kernel"},
        "kl and policy gradient": {"_kl_kernel", "_others_kernel", "_token_gradient_kernel"},
    }
    assert set(fake_cuda.launches) == kernels[loss]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_grpo_takes_three_products_and_never_reads_the_device(fake_cuda, dtype):
    lengths, advantages, width, vocab = np.array([2000, 5000, 1192]), np.array([-1.0, 1.0, -1.0]), 4096, 151936
    with fake_cuda.device:
        hidden, weight = torch.empty(8192, width, dtype=dtype), torch.empty(vocab, width, dtype=dtype)
        ids, old = torch.empty(8192, dtype=torch.long), torch.empty(8192)
    problem = GRPOProblem(lengths, advantages.repeat(lengths), np.ones(3), old, old, GRPOObjective(beta=0.1))
    with Recorder() as seen:
        scorer = TokenScorer(Projection(hidden, Head(weight), vocab, 1.0), ids, None, [True, True, False], 2816 << 20)
        solve_grpo(problem, scorer)

    assert {product[:3] for product in seen.products} == {(dtype, dtype, torch.float32)}
    assert sum(product[3] for product in seen.products) == 3 * 8192 * weight.numel()
    assert sum(seen.largest_allocations) - weight.nbytes < 4 * GIB
    assert set(fake_cuda.launches) == {"_others_kernel", "_token_gradient_kernel"}


@pytest.mark.gpu
def test_the_workspace_keeps_its_budget_on_a_gpu():
    problem = random_problem(4096, 256, 50257, teachers=2, dtype=torch.bfloat16, device="cuda")
    problem.fused()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    problem.fused(workspace_bytes=256 << 20)
    fp32_sums = 2 * (problem.hidden.nbytes + problem.head.weight.nbytes)
    assert torch.cuda.max_memory_allocated() - before - fp32_sums <= 256 << 20
