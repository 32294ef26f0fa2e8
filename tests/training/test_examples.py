"""The examples of own recipes: killed and resumed, and under torchrun."""

import ast
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from posttrain.rollout import LocalEngine
from posttrain.training import Run
from tests.ranks import PROCESSES
from tests.recipes.support import assert_follows_plain_loop, assert_same_run, column, signal_at, trained_logits
from tests.saved_models import save_tiny
from tests.teachers.support import load

ROOT = Path(__file__).parents[2]
EXAMPLES = ["train_opd", "dpo", "kl_plus_reward", "custom_rollout"]
PREFERENCES = [{"prompt": f"{n} is", "chosen": " good" * n, "rejected": " bad!"} for n in (1, 2, 3)]
STEPS, LR = 3, 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    save_tiny(folder / "student", initializer_range=0.1)
    save_tiny(folder / "teacher", seed=1)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, PREFERENCES)))
    return folder


def command(folder, name, out):
    own = "--data" if name == "dpo" else f"{folder}/teacher --max-new-tokens 20 --prompts"
    words = f"{folder}/student {own} {folder}/rows.jsonl --out {folder}/{name}-{out} --steps {STEPS} --lr {LR}"
    return [str(ROOT / "examples" / f"{name}.py"), *words.split()]


def result(folder, name, out):
    return SimpleNamespace(out=folder / f"{name}-{out}", steps=STEPS, lr=LR)


def run_until(words, place, call, number):
    torch.set_num_threads(1)
    signal_at(pytest.MonkeyPatch(), [place], call, number)
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def in_a_process(words, place=(Run, "optim_step"), call=0, number=signal.SIGKILL):
    process = PROCESSES.Process(target=run_until, args=(words, place, call, number))
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(folder):
    for name in EXAMPLES:
        assert in_a_process(command(folder, name, "whole")) == 0
    return {name: result(folder, name, "whole") for name in EXAMPLES}


@pytest.mark.parametrize("name", EXAMPLES)
def test_stopped_and_killed_it_ends_with_the_same_bits(folder, unbroken, name):
    words = command(folder, name, "killed")
    assert in_a_process(words, call=1, number=signal.SIGTERM) != 0  # which leaves a checkpoint
    assert in_a_process(words, *(((Run, "optim_step"), 2) if name == "dpo" else ((LocalEngine, "step"), 7))) == -9
    assert in_a_process(words) == 0
    assert_same_run(unbroken[name], result(folder, name, "killed"))
    assert all(norm > 0 for norm in column(unbroken[name], "grad_norm"))


def test_each_gives_the_same_under_torchrun(folder, unbroken, tmp_path):
    """One launch runs them all, since starting the ranks takes longer than the runs."""
    script = tmp_path / "all.py"
    script.write_text(
        "import runpy, sys, torch\ntorch.distributed.init_process_group('gloo')\n"
        f"for sys.argv in {[command(folder, name, 'ranks') for name in EXAMPLES]}:\n"
        "    runpy.run_path(sys.argv[0], run_name='__main__')\n"
        "torch.distributed.destroy_process_group()\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script]
    subprocess.run(launch, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    for name in EXAMPLES:
        assert_same_run(unbroken[name], result(folder, name, "ranks"), exact=False)


def test_dpo_has_the_loss_of_its_paper(folder, unbroken, monkeypatch):
    batches, distribute = [], Run.distribute
    monkeypatch.setattr(Run, "distribute", lambda run, new, **more: batches.append(new) or distribute(run, new, **more))
    monkeypatch.setattr(sys, "argv", command(folder, "dpo", "watched"))
    runpy.run_path(sys.argv[0], run_name="__main__")
    reference = load(folder / "student")

    def log_prob(model, sample):
        logits = trained_logits(model, sample).log_softmax(1)
        return logits.gather(1, sample.token_ids[sample.loss_mask, None].long()).sum()

    def loss_of(model, samples):
        ratios = torch.stack([log_prob(model, sample) - log_prob(reference, sample).detach() for sample in samples])
        return -torch.nn.functional.logsigmoid(0.1 * (ratios[::2] - ratios[1::2])).mean()

    assert_follows_plain_loop(unbroken["dpo"], folder / "student", batches, loss_of)


@pytest.mark.parametrize(
    ("path", "most_lines"),
    [(f"examples/{name}.py", 100) for name in EXAMPLES]
    + [(f"src/posttrain/recipes/{name}.py", 199) for name in ("distillation", "rl", "supervised")],
)
def test_a_recipe_is_short_and_uses_only_exported_names(path, most_lines):
    text = (ROOT / path).read_text()
    assert len(text.splitlines()) <= most_lines
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("posttrain"):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
