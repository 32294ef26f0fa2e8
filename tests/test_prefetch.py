import subprocess
import sys
import threading
from functools import partial

import pytest
import torch

from posttrain.prefetch import Load, Prefetcher, to_device

CPU = torch.device("cpu")


def test_results_come_in_order_and_then_the_error(hardware):
    def load(index):
        if index == 3:
            raise KeyError("third")
        return {"x": to_device(torch.full((1000,), index), hardware) * 2}

    prefetcher = Prefetcher((Load(1, partial(load, index)) for index in range(5)), hardware, budget=9, depth=2)
    assert [int(prefetcher.take()["x"].sum()) for _ in range(3)] == [0, 2000, 4000]
    with pytest.raises(KeyError, match="third"):
        prefetcher.take()
    prefetcher.close()


@pytest.mark.parametrize(("budget", "depth", "ahead"), [(35, 9, 3), (100, 2, 2), (0, 9, 0)])
def test_loads_run_ahead_as_far_as_budget_and_depth_allow(budget, depth, ahead):
    started = [threading.Event() for _ in range(6)]
    prefetcher = Prefetcher([Load(10, each.set) for each in started], CPU, budget, depth)
    for taken in range(2):
        assert all(each.wait(30) for each in started[: taken + ahead])
        assert not started[taken + ahead].wait(0.05)
        prefetcher.take()
        prefetcher.release(10)
    prefetcher.close()
    assert not started[-1].is_set()


def test_a_program_that_ends_during_a_load_ends_cleanly():
    program = """
import torch
from posttrain.prefetch import Load, Prefetcher
x = torch.ones(200, 200)
load = Load(0, lambda: [(x @ x).sum() for _ in range(100)])
Prefetcher([load] * 1000, x.device, budget=0, depth=1000).take()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
