import json
import os
import random
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from posttrain import recipes
from posttrain.recipes import Stopped, distill
from posttrain.rollout import LocalEngine, read_wal
from posttrain.training.checkpoints import Checkpoints
from posttrain.training.distributed import World
from posttrain.training.optimizer import Optimizer, learning_rate
from posttrain.training.policy import Policy
from posttrain.training.run_folder import RunFolder
from tests.ranks import PROCESSES
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import assert_same_run, column, signal_at, weights
from tests.saved_models import save_tiny

LONG = {"steps": 7, "steps_per_rollout": 2, "checkpoint_every": 3, "keep_checkpoints": 1, "lr_schedule": "cosine"}


def run_until(config, call, places=None):
    """Is killed at the given one of its calls that sample, train or touch the disk."""
    torch.set_num_threads(1)
    places = places or [
        (LocalEngine, "step"),
        (Policy, "backward"),
        (os, "fsync"),
        (Path, "rename"),
        (Path, "replace"),
        (os, "rmdir"),
    ]
    signal_at(pytest.MonkeyPatch(), places, call, signal.SIGKILL)
    distill(config)


def names_in(folder):
    return [path.name for path in folder.iterdir()]


def in_a_process(*arguments):
    process = PROCESSES.Process(target=run_until, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def test_killed_again_and_again_it_ends_with_the_same_bits(config):
    options = LONG | {"teacher_warmup_steps": 1, "eval_prompts": PROMPTS[:2], "eval_every": 5}
    unbroken = config("unbroken", **options)
    assert in_a_process(unbroken, 0) == 0
    killed, moments, kills = config("killed", **options), random.Random(0), 0
    while (code := in_a_process(killed, moments.randint(1, 25 + 5 * kills))) != 0:
        assert code == -signal.SIGKILL
        kills += 1
    assert kills >= 5
    assert_same_run(unbroken, killed)
    assert column(killed, "eval_kl/a") == column(unbroken, "eval_kl/a")
    assert names_in(killed.out / "checkpoints") == ["step-000007"]


def test_steps_after_the_checkpoint_are_redone_without_sampling(config, monkeypatch):
    run, backward, calls = config(steps=3), Policy.backward, []

    def crash_in_the_last_step(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise MemoryError
        backward(*arguments)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Policy, "backward", crash_in_the_last_step)
        distill(run)
    before = column(run, "loss")
    monkeypatch.setattr(LocalEngine, "submit", None)
    distill(run)
    assert column(run, "loss")[:2] == before
    assert column(run, "step") == [1, 2, 3]
    assert not names_in(run.out / "wal")


@pytest.mark.parametrize(("place", "call", "step"), [((LocalEngine, "step"), 17, 2), ((Policy, "backward"), 7, 1)])
def test_sigterm_saves_and_stops(config, monkeypatch, place, call, step):
    options = LONG | {"micro_batch_tokens": 1}
    distill(unbroken := config("unbroken", **options))
    stopped, handler = config("stopped", **options), signal.getsignal(signal.SIGTERM)
    signal_at(monkeypatch, [place], call, signal.SIGTERM)
    with pytest.raises(Stopped, match=f"stopped after step {step}"):
        distill(stopped)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert names_in(stopped.out / "checkpoints") == [f"step-{step:06}"]
    (log,) = stopped.out.glob("wal/*/part-0")
    assert any(rollout.finish_reason is None for rollout in read_wal(log).values()) == (step == 2)
    distill(stopped)
    assert_same_run(unbroken, stopped)


@pytest.mark.parametrize(
    ("place", "call"),
    [((Policy, "sampler"), 2), ((Policy, "sampler"), 3), ((Checkpoints, "save"), 1)],
    ids=["an evaluation", "the last evaluation", "the last checkpoint"],
)
def test_sigterm_near_the_end_loses_neither_itself_nor_an_evaluation(config, monkeypatch, place, call):
    options = {"steps": 2, "eval_prompts": PROMPTS[:2], "eval_every": 1, "max_new_tokens": 4}
    distill(unbroken := config("unbroken", **options))
    signal_at(monkeypatch, [place], call, signal.SIGTERM)
    with pytest.raises(Stopped):
        distill(stopped := config("stopped", **options))
    distill(stopped)
    assert_same_run(unbroken, stopped)
    assert column(stopped, "eval_kl/a") == column(unbroken, "eval_kl/a")


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Never make these runs again. Each was killed in step 3, with a checkpoint of step 1 and logs of steps 2 and 3."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    kinds = {"distill": recipes.DistillConfig, "grpo": recipes.GRPOConfig, "sft": recipes.SFTConfig}
    return lambda recipe: kinds[recipe](**json.loads(Path(recipe, "config.json").read_text()))


@pytest.mark.parametrize("recipe", ["distill", "grpo", "sft"])
def test_a_run_folder_of_format_1_resumes(format_1, monkeypatch, recipe):
    monkeypatch.setattr(LocalEngine, "submit", None)
    with pytest.raises(ValueError, match=r"adam_beta2 was 0\.95 and is now 0\.999"):
        getattr(recipes, recipe)(replace(format_1(recipe), adam_beta2=0.999))
    getattr(recipes, recipe)(run := format_1(recipe))
    losses = json.loads(Path(recipe, "losses.json").read_text())
    assert column(run, "loss") == pytest.approx(losses, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights(run), load_file(f"{recipe}/final.safetensors"), rtol=0, atol=0.01 * run.lr)


def test_a_run_of_format_1_whose_rows_now_have_other_tokens_can_be_told_to_resume(format_1):
    run = format_1("sft")
    run = replace(run, data=[row | {"completion": "no"} for row in run.data])
    with pytest.raises(ValueError, match=r'set "data" to null in run\.json'):
        recipes.sft(run)
    record = json.loads((path := Path(run.out, "run.json")).read_text())
    path.write_text(json.dumps(record | {"settings": record["settings"] | {"data": None}}))
    recipes.sft(run)
    assert column(run, "step") == [1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "steps_per_rollout": 2}, {"qat": True}], ids=str)
def test_raising_the_steps_continues_a_run(config, models, options):
    options = options | {"student": models["moe" if "qat" in options else "student"]}
    distill(whole := config("whole", steps=5, **options))
    distill(config("twice", steps=3, **options))
    distill(twice := config("twice", steps=5, **options))
    assert_same_run(whole, twice)


def test_the_schedule_keeps_its_first_horizon(config):
    options = {"lr_schedule": "linear", "lr_warmup_steps": 2, "batch_size": 1, "max_new_tokens": 2}
    distill(run := config(steps=5, **options))
    choices = json.loads((run.out / "run.json").read_text())["choices"]
    distill(run := config(steps=6, **options))
    assert column(run, "lr") == pytest.approx([5e-4, 1e-3, 1e-3, 5.5e-4, 1e-4, 1e-4])
    assert json.loads((run.out / "run.json").read_text())["choices"] == choices | {"saved_step": 6}
    assert learning_rate(replace(run, lr_schedule="cosine"), run.lr, 4, 5) == pytest.approx(5.5e-4)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_run_is_refused_and_left_alone(config, models, tmp_path):
    distill(run := config(steps=2))
    before = contents(run.out)
    changes = {
        "lr was 0.001 and is now 0.01": {"lr": 0.01},
        "prompts was 5 rows": {"prompts": PROMPTS[::-1]},
        "teachers was": {"teachers": {"a": save_tiny(tmp_path / "other", seed=9, vocab_size=160), "b": models["b"]}},
        "has done 2 steps, more than the 1": {"steps": 1},
    }
    for message, change in changes.items():
        with pytest.raises(ValueError, match=message):
            distill(config(**change))
    assert contents(run.out) == before
    moved = shutil.copytree(models["a"], tmp_path / "moved", copy_function=shutil.copy)
    distill(run := config(teachers={"a": moved, "b": models["b"]}, checkpoint_every=1, micro_batch_tokens=50))
    assert column(run, "step") == [1, 2, 3]


def test_a_folder_with_something_else_or_another_run_in_it_is_refused(config):
    run = config()
    with (
        RunFolder(run.out, {}).claimed(World(0, 1, torch.device("cpu"))),
        pytest.raises(ValueError, match="another run"),
    ):
        distill(run)
    (run.out / "metrics.jsonl").write_text("mine")
    with pytest.raises(ValueError, match="not a run"):
        distill(run)
    assert contents(run.out) == {run.out / "metrics.jsonl": b"mine"}


@pytest.mark.parametrize(("steps", "name"), [(2, "step-000002"), (1, "model")])
def test_a_full_disk_gives_one_line_and_loses_nothing(config, steps, name):
    distill(whole := config("whole", steps=steps))
    distill(config(steps=1))
    (config().out / "model" / "model.safetensors").write_bytes(b"")  # so that it is written again
    run, limits = config(steps=steps), resource.getrlimit(resource.RLIMIT_FSIZE)
    job = PROCESSES.Pool(1, resource.setrlimit, (resource.RLIMIT_FSIZE, (100_000, limits[1])))
    with job, pytest.raises(OSError, match=rf"^cannot write \S+{name}: .*File too large.*$"):
        job.apply(distill, (run,))
    assert not list(run.out.rglob("*.partial"))
    distill(run)
    assert_same_run(whole, run)


def test_a_damaged_token_log_is_named_and_can_be_sampled_again(config):
    distill(whole := config("whole", steps=2, steps_per_rollout=2))
    distill(run := config(steps=1, steps_per_rollout=2))
    log = max(run.out.glob("wal/*/part-0/*"), key=lambda path: path.is_file() and path.stat().st_size)
    log.write_bytes(log.read_bytes()[:100] + b"damage" + log.read_bytes()[106:])
    with pytest.raises(ValueError, match=f"is damaged at byte .* remove {log.parent} to"):
        distill(run := replace(run, steps=2))
    shutil.rmtree(log.parent)
    distill(run)
    assert column(run, "step") == [1, 2]
    assert column(run, "loss")[0] == column(whole, "loss")[0]


def zero_a_page(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))


DAMAGES = {
    "does not match its checksum": lambda shard: zero_a_page(shard),
    "missing or truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-8]),
    "state.json is missing, damaged or of another step": lambda shard: shard.with_name("state.json").write_text(
        "[" * 100_000
    ),
}


@pytest.mark.parametrize("fault", DAMAGES)
def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(config, capsys, fault):
    distill(whole := config("whole", checkpoint_every=1))
    distill(run := config(steps=2, checkpoint_every=1))
    DAMAGES[fault](next(run.out.glob("checkpoints/step-000002/*.safetensors")))
    before = contents(run.out)
    distill(run)
    assert contents(run.out) == before
    assert fault in capsys.readouterr().err
    distill(run := replace(run, steps=3))
    assert f"{fault}); falling back to the checkpoint of step 1" in capsys.readouterr().err
    assert_same_run(whole, run)
    assert sorted(names_in(run.out / "checkpoints")) == ["step-000002", "step-000002.damaged", "step-000003"]


def test_without_a_sound_checkpoint_a_run_stops_and_keeps_what_it_has(config):
    distill(run := config(steps=2))
    zero_a_page(next(run.out.glob("checkpoints/*/*.safetensors")))
    before = contents(run.out)
    with pytest.raises(ValueError, match=r"step-000002 is damaged .* start a new run with --student"):
        distill(replace(run, steps=3))
    assert contents(run.out) == before
    shutil.rmtree(run.out / "model")
    with pytest.raises(ValueError, match="cannot resume or save its model again"):
        distill(run)


def unlabel(run):
    """As a run of format 1 is left."""
    (run.out / "model" / "posttrain.json").unlink()
    record = json.loads((run.out / "run.json").read_text())
    del record["choices"]["saved_step"]
    (run.out / "run.json").write_text(json.dumps(record, indent=2) + "\n")
    for path in run.out.glob("checkpoints/*/state.json"):
        state = json.loads(path.read_text())
        path.write_text(json.dumps({"format": 1, "step": state["step"], "files": state["files"]}))


def test_a_model_without_a_label_is_not_replaced_from_a_checkpoint_without_checksums(config):
    distill(run := config(steps=2))
    unlabel(run)
    (run.out / "model" / "generation_config.json").write_text("{}")
    longer = replace(run, steps=3, out=shutil.copytree(run.out, run.out.with_name("longer")))
    zero_a_page(next(run.out.glob("checkpoints/*/*.safetensors")))
    before = contents(run.out)
    distill(run)
    assert contents(run.out) == before
    assert (distill(longer) / "generation_config.json.old").read_text() == "{}"


def test_a_damaged_model_is_written_again_also_behind_a_link(config, tmp_path):
    distill(run := config(steps=1))
    (run.out / "samples").mkdir()
    (run.out / "model").symlink_to((run.out / "model").rename(tmp_path / "elsewhere"))
    before = contents(tmp_path / "elsewhere")
    zero_a_page(run.out / "model" / "model.safetensors")
    distill(run)
    assert contents(tmp_path / "elsewhere") == before and (run.out / "samples").exists()


@pytest.mark.parametrize("has_label", [True, False])
def test_a_finished_run_whose_checkpoints_were_deleted_stays_finished(config, has_label):
    distill(run := config(steps=2))
    shutil.rmtree(run.out / "checkpoints")
    if not has_label:
        unlabel(run)
    before = contents(run.out)
    assert distill(replace(run, eval_prompts=PROMPTS[:1])) == run.out / "model"
    with pytest.raises(ValueError, match="has no checkpoint, so it cannot resume"):
        distill(replace(run, steps=3))
    assert contents(run.out) == before


def test_the_users_files_in_the_model_folder_outlast_new_models_and_kills(config):
    distill(whole := config("whole", steps=2, max_new_tokens=2))
    distill(run := config(steps=1, max_new_tokens=2))
    model = run.out / "model"
    (model / "notes").mkdir()
    mine = {"README.md": "my card", "notes/eval.txt": "87%", "generation_config.json": '{"top_k": 3}'}
    for name, text in mine.items():
        (model / name).write_text(text)
    (model / "link").symlink_to("nowhere")
    call = 1
    while in_a_process(replace(run, steps=2), call, [(Path, "rename")]) != 0:
        call += 1
        if model.exists():
            step = json.loads((model / "posttrain.json").read_text())["step"]
            assert (step == 2) == all(map(torch.equal, weights(run).values(), weights(whole).values()))
    assert call > 2
    assert {name: (model / name).read_text() for name in mine} == mine
    assert (model / "link").is_symlink() and (model / "generation_config.json.new").exists()
    assert_same_run(whole, replace(run, steps=2))


def test_a_stopped_run_says_that_its_model_is_older(config, monkeypatch):
    distill(run := config(steps=1))
    signal_at(monkeypatch, [(Policy, "backward")], 1, signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 2, and model/ still holds step 1"):
        distill(replace(run, steps=3))


def test_damaged_metrics_block_nothing(config, capsys):
    distill(run := config(steps=2))
    metrics = run.out / "metrics.jsonl"
    damaged = b"\xff\0\0\n[]\n" + metrics.read_bytes()[20:]
    metrics.write_bytes(damaged)
    distill(run := replace(run, steps=3))
    assert column(run, "step") == [2, 3]
    assert "dropped the damaged lines" in capsys.readouterr().err
    assert metrics.with_suffix(".jsonl.damaged").read_bytes() == damaged


def test_a_step_without_a_gradient_leaves_weights_and_moments_alone(config):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = Optimizer({"w": weight}, config(weight_decay=0.1), horizon=3)
    weight.grad = torch.ones(2, 2)
    optimizer.step(1.0, 1)
    with optimizer.tensors() as tensors:
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        assert optimizer.step(0.0, 2) == (1e-3, 0)
        torch.testing.assert_close(tensors, before, rtol=0, atol=0)
