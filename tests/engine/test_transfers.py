"""Uploads, waits and graphs of the real loop, counted on the meta device."""

from collections import Counter

import pytest
import torch

from benchmarks.no_gpu import Transfers, count_steps
from posttrain.rollout import Request
from tests.engine.driving import prompt
from tests.tiny_models import tiny_model


def test_the_counter_sees_each_kind_of_wait():
    counts, tensor = Counter(), torch.empty(3, device="meta")
    with Transfers(counts):
        tensor.tolist(), tensor[0].item(), tensor.copy_(torch.ones(3)), tensor[torch.tensor([0, 1])]
        torch.ones(3).to("meta", non_blocking=True)
    assert counts == {"downloads": 2, "uploads": 3, "waits": 4}


@pytest.mark.parametrize(
    ("architecture", "options", "cuts"),
    [
        ("llama", {}, {"top_p": 0.9}),
        ("gemma2", {"keep_support": 8, "fp8_kv_cache": True, "fp8_weights": True}, {"top_k": 5, "top_p": 0.9}),
    ],
)
def test_a_step_takes_one_upload_and_one_wait_and_a_second_rollout_no_capture(architecture, options, cuts):
    """Prompts take several passes, a group forks, rows cross pages, and they end one after another."""
    model = tiny_model(architecture, max_position_embeddings=8192).to("meta", torch.bfloat16)
    requests = [Request(f"group{n}", prompt(120), 14 + n, **cuts) for n in range(3)]
    requests += [Request("long", prompt(4100), 12, temperature=0)]
    (first, second), engine = count_steps(model, [requests] * 2, memory_gb=1, **options)
    for step in first[1:] + second[1:]:  # a rollout's first step also reads the weights' first bytes
        assert step["uploads"] <= 1 and step["waits"] <= 1, step
    assert sum(step["waits"] for step in second) >= 12 and not engine.statistics.graph_failures
    assert sum(step["captures"] for step in first) and not sum(step["captures"] for step in second)
    # Tokens come from the device: a pass that follows another needs an upload only for a new page.
    assert sum(step == {"graph launches": 2, "waits": 1, "downloads": step["downloads"]} for step in second) >= 6
