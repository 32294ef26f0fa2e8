import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import posttrain_kernels
from tests.kernels.compile_for_gpus import SHARED_MEMORY_LIMIT, TENSOR_MEMORY_COLUMNS

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
SCENARIOS = sorted(f"tests.{path.parent.name}.kernel_launches" for path in ROOT.glob("tests/*/kernel_launches.py"))


@cache
def compiled(scenario):
    """The kernels that a scenario launches, by compute capability."""
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", scenario]
    jobs = {
        each: subprocess.Popen([*command, str(each)], cwd=ROOT, stdout=subprocess.PIPE) for each in SHARED_MEMORY_LIMIT
    }
    outputs = {capability: job.communicate()[0] for capability, job in jobs.items()}
    assert [job.returncode for job in jobs.values()] == [0] * len(jobs)
    return {capability: json.loads(output) for capability, output in outputs.items()}


@pytest.mark.parametrize("capability", SHARED_MEMORY_LIMIT)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_kernels_fit_the_gpu(scenario, capability):
    kernels = compiled(scenario)[capability]
    assert kernels
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY_LIMIT[capability], kernel
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, kernel
        assert kernel["vector_loads"] > 0, kernel


@pytest.mark.sweep
@pytest.mark.parametrize("capability", [89, 120])
def test_decoding_fits_the_shared_memory_of_smaller_gpus(capability):
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", "tests.engine.kernel_launches", str(capability)]
    assert max(kernel["shared"] for kernel in json.loads(subprocess.check_output(command, cwd=ROOT))) <= 99 << 10


def test_every_kernel_is_in_a_scenario():
    defined = {
        f"posttrain_kernels.{path.stem}.{name}"
        for path in Path(posttrain_kernels.__file__).parent.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    assert defined == {kernel["kernel"] for scenario in SCENARIOS for kernel in compiled(scenario)[90]}
