import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported. With a GPU the kernels run there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if not find_spec("tyro"):  # these test the command line, and hold nothing for a GPU
    collect_ignore = ["docs/test_pages.py", "sandbox/test_cli.py"]
    collect_ignore += [f"recipes/test_{name}.py" for name in ("cli", "demo", "grpo", "sft")]

pytest.register_assert_rewrite("tests.losses.oracle", "tests.losses.token_oracle", "tests.recipes.support")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("sweep") and os.environ.get("POSTTRAIN_FULL_SWEEPS") != "1":
        pytest.skip("runs with POSTTRAIN_FULL_SWEEPS=1")


@pytest.fixture(autouse=True, scope="session")
def own_token_cache(tmp_path_factory):
    os.environ["POSTTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Runs a test on each code path: torch on CPU, the kernels in Triton's interpreter, and the kernels on a GPU."""
    monkeypatch.delenv("POSTTRAIN_BACKEND", raising=False)
    if request.param == "interpreter":
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("the kernels run on the GPU instead")
        monkeypatch.setenv("POSTTRAIN_BACKEND", "triton")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    """Each real device on its default path, for tests too large for the interpreter."""
    return torch.device(request.param)


@pytest.fixture
def fake_cuda(monkeypatch):
    """Meta tensors that claim to be on CUDA: they check shapes and dtypes, and any read of their values fails.

    `.device` is where to make them. Kernels do not run; `.launches` collects their names.
    """
    jit = pytest.importorskip("triton.runtime.jit")
    launches = []
    monkeypatch.setattr(
        jit.KernelInterface, "__getitem__", lambda self, grid: lambda *_, **__: launches.append(self.fn.__name__)
    )
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta), raising=False)
    monkeypatch.setenv("POSTTRAIN_BACKEND", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return SimpleNamespace(device=torch.device("meta"), launches=launches)
