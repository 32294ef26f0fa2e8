import platform
import subprocess
import sys

import pytest
import torch

from posttrain.memory import allocate

STEPS = """
import resource, torch
from posttrain.memory import keeping_freed_memory
with keeping_freed_memory():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        activations = [torch.ones(1 << 19) for _ in range(50)]
        del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.parametrize("returnable", [False, True])
@pytest.mark.parametrize("rows", [0, 3, 2049])
def test_allocated_tensors_are_aligned_and_writable(rows, returnable):
    tensor = allocate((rows, 1025), torch.bfloat16, torch.device("cpu"), returnable=returnable)
    assert tensor.data_ptr() % 64 == 0 and tensor.fill_(1).equal(torch.ones(rows, 1025, dtype=torch.bfloat16))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_later_steps_touch_few_new_pages():
    assert int(subprocess.check_output([sys.executable, "-c", STEPS])) < 25_600 / 5
