import os
import subprocess
import sys

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.item_process import HIDDEN_PACKAGES, OPTIONAL_PACKAGES

RECIPES = """
from benchmarks.gpu_check.item_process import hide_packages
hide_packages()

import sys
from pathlib import Path
from posttrain.recipes import DistillConfig, GRPOConfig, SFTConfig, distill, grpo, sft
from tests.saved_models import save_tiny

folder = Path(sys.argv[1])
model = save_tiny(folder / "model")
(folder / "rows.jsonl").write_text('{"prompt": "one two", "completion": " three"}\\n')
shared = {"student": model, "steps": 1, "batch_size": 2, "device": "cpu"}
sampling = {"prompts": folder / "rows.jsonl", "max_new_tokens": 4, **shared}
distill(DistillConfig(out=folder / "resident", teachers={"a": model}, **sampling))
distill(DistillConfig(out=folder / "offloaded", teachers={"a": model}, teacher_memory_gb=0, **sampling))
grpo(GRPOConfig(out=folder / "grpo", rewards=[lambda completion: len(completion)], group_size=2, **sampling))
sft(SFTConfig(out=folder / "sft", data=folder / "rows.jsonl", **shared))
"""


def test_the_recipes_need_no_package_that_they_do_not_use(tmp_path):
    environment = os.environ | {HIDDEN_PACKAGES: OPTIONAL_PACKAGES}
    subprocess.run([sys.executable, "-c", RECIPES, tmp_path], cwd=ROOT, env=environment, check=True)
    finished = {path.parents[1].name for path in tmp_path.glob("*/model/config.json")}
    assert finished == {"resident", "offloaded", "grpo", "sft"}
