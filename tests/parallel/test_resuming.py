import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from posttrain.recipes import DistillConfig, distill, sft
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import assert_same_run
from tests.saved_models import save_tiny

pytestmark = pytest.mark.sweep

STEADY = {"lr": 1e-3, "lr_schedule": "constant", "lr_warmup_steps": 0}
OWN_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]


def train(rank, *configs):
    for config in configs:
        sft(config)


def test_each_step_has_another_layout(sft_config, models, tmp_path):
    cases = {
        "qat": {"student": models["moe"], "qat": True, "adam_eps": 1e-2},
        "rows of experts": {"student": save_tiny(tmp_path / "six", "mixtral", num_local_experts=6)},
    }
    layouts = [{"expert_parallel": 2}, {"replicas": 2, "context_parallel": 4}, {"replicas": 2, "expert_parallel": 2}]
    runs = {name: sft_config(name, **STEADY, **settings) for name, settings in cases.items()}
    steps = [replace(run, steps=step, **layout) for run in runs.values() for step, layout in enumerate(layouts, 1)]
    on_ranks(4, train, *steps)
    for name, run in runs.items():
        sft(whole := replace(run, out=tmp_path / f"whole {name}"))
        assert_same_run(whole, run, exact=False)
    ours, expected = (load_file(tmp_path / name / "model-mxfp4" / "model.safetensors") for name in ("qat", "whole qat"))
    packed = [name for name in expected if not expected[name].is_floating_point()]
    assert packed and all((ours[name] != expected[name]).float().mean() < 1e-3 for name in packed)


def test_a_rank_is_killed_on_another_machine_and_the_run_resumes_on_fewer(models, tmp_path):
    cable = ["ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])) or subprocess.run([*OWN_NETWORK, *cable]).returncode:
        pytest.skip("needs network namespaces and veth devices")
    settings = {"student": models["moe"], "teachers": {name: models[name] for name in "ab"}, "prompts": PROMPTS}
    settings |= {"steps": 3, "batch_size": 4, "max_new_tokens": 12, "checkpoint_every": 1, "micro_batch_tokens": 999}
    settings |= {"device": "cpu", "teacher_memory_gb": 0, "out": tmp_path / "killed", **STEADY}
    launches = [(4, {"replicas": 2, "context_parallel": 4, "expert_parallel": 2}, 2), (2, {"expert_parallel": 2}, 0)]
    arguments = json.dumps(settings, default=str), json.dumps(launches)
    command = [*OWN_NETWORK, sys.executable, "-m", "tests.parallel.machines", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(result.stdout or "[]") == [[1, 1, 1, -signal.SIGKILL], [0, 0]], result.stderr
    assert "after step 1" in result.stderr
    distill(whole := DistillConfig(**settings | {"out": tmp_path / "whole"}))
    assert_same_run(whole, DistillConfig(**settings), exact=False)
