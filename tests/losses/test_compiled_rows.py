"""The compiled row steps. The sweep gives them every test of the losses that runs on each code path."""

import inspect
import shutil

import pytest
import torch

from posttrain.cpu import row_steps
from posttrain.losses import fused_jsd
from tests.losses import test_divergences, test_grpo, test_kl_accuracy, test_kl_contract, test_tokens
from tests.losses.oracle import assert_accurate, random_problem
from tests.losses.token_oracle import random_tokens

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def device(monkeypatch):
    monkeypatch.delenv("POSTTRAIN_BACKEND", raising=False)
    monkeypatch.setattr(row_steps, "LEAST_LOGITS", 1)
    assert row_steps.library() is not None
    return torch.device("cpu")


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    row_steps.library.cache_clear()
    yield tmp_path / "posttrain"
    row_steps.library.cache_clear()


@pytest.mark.sweep
class TestEveryLoss:
    pass


for module in (test_kl_accuracy, test_kl_contract, test_divergences, test_tokens, test_grpo):
    for name, test in vars(module).items():
        if name.startswith("test_") and "device" in inspect.signature(test).parameters:
            setattr(TestEveryLoss, f"{name}_in_{module.__name__.rpartition('.')[2]}", staticmethod(test))


def check_each_step():
    for direction in ("reverse", "forward"):
        for teachers in (1, 2):
            assert_accurate(random_problem(70, 16, 1003, teachers, noise=0.05, bias=True, direction=direction))
    problem = random_problem(70, 16, 1003, noise=0.05, beta=0.3)
    assert_accurate(problem, problem.fused(fused_jsd))
    tokens = random_tokens(70, 16, 1003, torch.float32, bias=True)
    torch.testing.assert_close(tokens.fused().grads, tokens.plain().grads, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_each_step_on_one_thread_and_two_gives_the_same_bits(device, monkeypatch):
    check_each_step()
    problem, answers = random_problem(70, 16, 1003), []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        answers.append(problem.fused())
    torch.testing.assert_close(*answers, rtol=0, atol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("vectors", ["AVX2", "DEFAULT"])
def test_narrower_vectors(device, unbuilt, monkeypatch, vectors):
    if vectors == "AVX2" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    check_each_step()
    assert len(list(unbuilt.iterdir())) == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_torch_does_the_work(device, unbuilt, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert_accurate(random_problem(5, 16, 300))
    assert row_steps.library() is None and not list(unbuilt.iterdir())


def test_a_small_job_compiles_nothing(unbuilt):
    random_problem(64, 16, 8000).fused()
    assert not unbuilt.exists()
