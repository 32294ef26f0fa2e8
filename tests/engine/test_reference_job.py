"""The counts that the reference job's estimate rests on."""

from collections import Counter

import pytest
import torch

from benchmarks import no_gpu, reference_job
from benchmarks.random_models import QWEN3_8B, random_model, toy
from benchmarks.reference_job import Rank, Setting, count_rollouts
from posttrain.memory import GIB
from posttrain.rollout import Request


def test_an_fp8_cache_and_carried_replies_take_under_ten_thousand_passes():
    """Without drafts too, whose acceptance is assumed. The plan gives the cache 54 GiB."""
    assert count_rollouts(Setting(1, draft_tokens=0, fp8_kv_cache=True), 50 * GIB, steps=4)["passes"] < 10_000


@pytest.mark.sweep
def test_a_layer_decodes_in_about_two_dozen_kernels_and_fp8_weights_add_one_a_matmul():
    plain = reference_job.count_kernels()
    assert 20 * 36 < plain < 30 * 36 and reference_job.count_kernels(fp8_weights=True) == plain + 7 * 36


def test_the_count_of_passes_agrees_with_the_engine(monkeypatch):
    """At a small size, in a cache that forces evictions. The engine loses a pass whenever a row's end overtakes it."""
    for name, value in {"PROMPT": 100, "SHORTEST": 700, "LONGEST": 700}.items():
        monkeypatch.setattr(reference_job, name, value)
    rank, pages, counts = Rank(Setting(draft_tokens=0), 40 * 64 * 147456), 40, Counter()
    rank.sample(dict.fromkeys(range(6)))
    model, budget = random_model(toy(QWEN3_8B), torch.device("cpu")), pages * 64 * 2 * 2 * 32 * 2 / GIB
    with no_gpu.without_the_model(), no_gpu.idle_engine(model, counts, memory_gb=budget, draft_tokens=0) as engine:
        for number in range(6):
            engine.submit(Request(str(number), [number] * 100, 700))
        while engine.pending:
            engine.step()
    assert engine.statistics.evictions == rank.totals["evictions"] > 0
    assert engine.statistics.passes == pytest.approx(rank.totals["passes"], rel=0.01)
