"""`posttrain export`, checkpoints as models, the best checkpoint, the model card and the record."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from posttrain import recipes
from posttrain.cli import main
from posttrain.recipes import distill, export, sft, supervised
from posttrain.training import checkpoints, exporting
from posttrain.training.best import Criterion
from posttrain.training.exporting import model_folder
from posttrain.training.record import COMMAND, command
from tests.ranks import on_ranks
from tests.recipes.conftest import CONVERSATIONS
from tests.recipes.test_resume import zero_a_page
from tests.saved_models import save_tiny


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_exports_what_it_saved(run, forms=("model",), step=None):
    """From the checkpoint, since the saved models are moved out of reach."""
    for form in forms:
        saved = (run / form).rename(run.with_name(f"saved-{form}"))
        assert files(export(run, run.with_name(f"exported-{form}"), step, form=form)) == files(saved)


KINDS = {
    "tied, with Muon and frozen weights": ("student", {"optimizer": "muon", "freeze": ["norm"]}, ["model"]),
    "bfloat16": ("moe", {"save_dtype": "bfloat16", "freeze": ["layers.0.mlp.experts"]}, ["model"]),
    "LoRA on experts": ("moe", {"lora_rank": 2}, ["model", "adapter"]),
    "LoRA that unties": ("student", {"lora_rank": 2, "lora_targets": ["q_proj", "lm_head"]}, ["model", "adapter"]),
    "QAT": ("moe", {"qat": True, "dtype": "bfloat16"}, ["model", "model-mxfp4"]),
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_the_bytes_that_the_run_saved(sft_config, models, monkeypatch, kind):
    student, options, forms = KINDS[kind]
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 100_000)
    sft(run := sft_config(student=models[student], steps=2, **options))
    assert_exports_what_it_saved(run.out, forms)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "options", "forms"),
    [
        ("gemma3", {"lora_rank": 2}, ["model", "adapter"]),
        ("qwen3_5_moe", {"freeze": ["embed_tokens"]}, ["model"]),
        ("gpt_oss", {"qat": True}, ["model", "model-mxfp4"]),
        ("deepseek_v4", {"qat": True, "save_dtype": "bfloat16"}, ["model", "model-mxfp4"]),
        ("deepseek_v3", {"load_balancing": 1.0}, ["model"]),
    ],
)
def test_so_it_has_for_other_architectures_and_their_saved_forms(sft_config, tmp_path, architecture, options, forms):
    student = save_tiny(tmp_path / "source", architecture)
    sft(first := sft_config("first/run", student=student, steps=1, **options))
    sft(second := sft_config("second/run", student=first.out / forms[-1], steps=1, **options))
    assert_exports_what_it_saved(second.out, forms)
    assert_exports_what_it_saved(first.out, forms)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_a_finished_run_with_an_older_record_needs_no_student(sft_config, tmp_path, options):
    sft(short := sft_config("short", steps=1, **options))
    sft(run := sft_config(steps=2, checkpoint_every=1, **options))
    record = json.loads((path := run.out / "run.json").read_text())
    path.write_text(json.dumps({"format": 2, "settings": record["settings"], "choices": record["choices"]}))
    exported, saved = files(export(run.out, tmp_path / "out", 1)), files(short.out / "model")
    assert all(exported[name] == saved[name] for name in saved.keys() - {"README.md", "posttrain.json"})


def train_and_export(rank, configs):
    for config in configs:
        sft(config)
    export(configs[0].out, configs[0].out.with_name("by ranks"), dtype="bfloat16")


@pytest.mark.sweep
def test_so_it_has_from_several_ranks_and_on_them(sft_config, models, tmp_path):
    cases = [
        ({"qat": True, "dtype": "bfloat16", "save_dtype": "float32"}, ["model", "model-mxfp4"]),
        ({"lora_rank": 2, "replicas": 2}, ["model", "adapter"]),
        ({"expert_parallel": 2, "optimizer": "muon"}, ["model"]),
    ]
    runs = [sft_config(f"{index}/run", student=models["moe"], steps=2, **own) for index, (own, _) in enumerate(cases)]
    on_ranks(2, train_and_export, runs)
    for run, (_, forms) in zip(runs, cases, strict=True):
        assert_exports_what_it_saved(run.out, forms)
    assert files(tmp_path / "0" / "by ranks") == files(export(runs[0].out, tmp_path / "alone", dtype="bfloat16"))


def test_an_export_has_the_teachers_template_and_end_tokens(config, tmp_path):
    student = save_tiny(tmp_path / "base")
    (student / "chat_template.jinja").unlink()
    teacher = save_tiny(tmp_path / "teacher", seed=1)
    (teacher / "generation_config.json").write_text('{"eos_token_id": 7}')
    distill(run := config(student=student, teachers={"a": teacher}, prompts=[{"prompt": "one"}], steps=1))
    assert 7 in json.loads((run.out / "model" / "generation_config.json").read_text())["eos_token_id"]
    assert (run.out / "model" / "chat_template.jinja").exists()
    assert_exports_what_it_saved(run.out)


def test_an_earlier_step_is_what_a_shorter_run_saves_and_is_read_a_weight_at_a_time(sft_config, tmp_path, monkeypatch):
    sft(short := sft_config("short", steps=1))
    sft(run := sft_config(steps=2, checkpoint_every=1))
    held, save_model = [], exporting.save_model

    def watched(folder, model, *rest):
        save_model(folder, model, *rest)
        held.extend(weight.untyped_storage().nbytes() for weight in model.parameters())

    monkeypatch.setattr(exporting, "save_model", watched)
    main(["export", str(run.out), "--step", "1", "--out", str(tmp_path / "out")])
    assert files(tmp_path / "out") == files(short.out / "model")
    assert set(held) == {4}
    shutil.rmtree(run.out / "checkpoints")
    assert files(export(run.out, tmp_path / "copied")) == files(run.out / "model")


def test_what_cannot_be_exported_is_refused(sft_config, models, tmp_path):
    student = shutil.copytree(models["student"], tmp_path / "student")
    sft(run := sft_config(student=student, steps=2, checkpoint_every=1, freeze=["norm"]))
    moved, out = student.rename(tmp_path / "moved"), tmp_path / "out"
    for message, arguments in {
        "not a run's folder": {"run": moved},
        "is not empty": {"out": moved},
        "no checkpoint of step 5; it has 1, 2": {"step": 5},
        "no checkpoint of step 0": {"step": 0},
        "not given --keep-best": {"step": "best"},
        "has no adapter": {"form": "adapter"},
        "no longer at .*student; give --student": {"step": 1},
        "is not the model that the run": {"step": 1, "student": models["a"]},
    }.items():
        with pytest.raises(ValueError, match=message):
            export(**{"run": run.out, "out": out} | arguments)
    (mine := tmp_path / "sound.previous").mkdir()
    export(run.out / "checkpoints" / "step-000001", tmp_path / "sound", student=moved)
    assert mine.exists()
    zero_a_page(next(run.out.glob("checkpoints/step-000001/*.safetensors")))
    with pytest.raises(ValueError, match="does not match its checksum"):
        export(run.out, out, 1, student=moved)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("recipe", ["distill", "grpo", "sft"])
def test_a_checkpoint_of_format_1_is_exported(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    with pytest.raises(ValueError, match="give --student"):
        export(f"{recipe}/run", "out")
    export(f"{recipe}/run", "out", student="student")
    kind = {"distill": recipes.DistillConfig, "grpo": recipes.GRPOConfig, "sft": recipes.SFTConfig}[recipe]
    saved = getattr(recipes, recipe)(kind(**json.loads(Path(recipe, "config.json").read_text()) | {"steps": 1}))
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        assert Path("out", name).read_bytes() == (saved / name).read_bytes()


def test_the_best_checkpoint_outlasts_pruning_and_resumes_and_starts_a_new_run(sft_config, tmp_path, monkeypatch):
    losses = [9, 5, 2, 3, float("nan"), 2, 4]
    monkeypatch.setattr(supervised, "held_out_loss", lambda run, examples: {"loss": losses[run.step]})
    options = {"eval_data": CONVERSATIONS[:1], "eval_every": 1, "checkpoint_every": 3, "keep_checkpoints": 1}
    sft(run := sft_config(steps=4, keep_best="loss", **options))
    sft(replace(run, steps=6, keep_best=None))
    assert sorted(path.name for path in (run.out / "checkpoints").iterdir()) == ["step-000002", "step-000006"]
    sft(short := sft_config("short", steps=2))
    expected = load_file(short.out / "model" / "model.safetensors")
    main(["export", str(run.out), "--step", "best", "--out", str(tmp_path / "best")])
    torch.testing.assert_close(load_file(tmp_path / "best" / "model.safetensors"), expected, rtol=0, atol=0)

    assert model_folder(run.out) == run.out / "model" and model_folder("org/name") == "org/name"
    saved = sft(sft_config("next", student=run.out / "checkpoints" / "best", steps=1, lr=0.0, optimizer="muon"))
    torch.testing.assert_close(load_file(saved / "model.safetensors"), expected, rtol=0, atol=0)
    shutil.rmtree(run.out / "checkpoints")
    assert model_folder(run.out / "checkpoints" / "step-000002") == run.out / "exports" / "step-000002"


@pytest.mark.parametrize(
    ("text", "step"),
    [("reward", 2), ("eval_pass@1", 1), ("kl", 2), ("kl/a", 1), ("max:kl/a", 2), ("min:eval_own", 1), ("loss", None)],
)
def test_which_way_is_better(text, step):
    rows = [
        {"step": 1, "eval_reward": 0, "eval_pass@1": 0.5, "eval_kl/a": 1, "eval_kl/b": 9, "eval_own": 1, "loss": 1},
        {"step": 2, "eval_reward": 1, "eval_pass@1": 0.4, "eval_kl/a": 2, "eval_kl/b": 3, "eval_own": 2},
        {"step": 3, "eval_reward": 9},
    ]
    assert Criterion.parse(text).best_step(rows, [1, 2]) == step


def test_a_best_that_cannot_be_told_is_refused_before_training(sft_config):
    for message, options in {
        "say min:fluency or max:fluency": {"keep_best": "fluency"},
        "needs held-out rows": {"keep_best": "loss"},
        "the held-out metrics are loss": {"keep_best": "reward", "eval_data": CONVERSATIONS},
    }.items():
        with pytest.raises(ValueError, match=message):
            sft(run := sft_config(**options))
    assert not (run.out / "metrics.jsonl").read_text()


def test_the_card_and_the_record_say_what_was_trained(models, tmp_path):
    student = shutil.copytree(models["student"], tmp_path / "base")
    (student / "README.md").write_text(theirs := "---\nlicense: apache-2.0\ntags: [theirs]\n---\n# Theirs\n")
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, CONVERSATIONS)))
    words = f"sft --model {student} --data {data} --eval-data {data} --out {tmp_path}/run --steps 1 --lr 0.001".split()
    main([*words, "--chat-template-arg", "api_key=hunter2"])
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["command"] == ["posttrain", *words, "--chat-template-arg", "api_key=***"]
    assert record["names"] == {"student": str(student), "teachers": {}, "hub_data": []} | {
        "data": [str(data)],
        "held_out": [str(data)],
    }
    card = ModelCard.load(tmp_path / "run" / "model" / "README.md")
    assert (card.data.license, card.data.tags, card.data.base_model) == ("apache-2.0", ["posttrain", "sft"], None)
    assert all(word in card.text for word in ("`base`", "`chats.jsonl`", "`0.001`", "Held-out results"))
    assert "hunter2" not in card.content and str(tmp_path) not in card.content
    assert (tmp_path / "run" / "model" / "README.source.md").read_text() == theirs


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ("--server http://me:p@ss@host:8000/v1", "--server http://***@host:8000/v1"),
        ("--teacher=a=s3://ID:se/cr+et@bucket/model", "--teacher=a=s3://***@bucket/model"),
        ("--data https://host/a.jsonl?sv=1&sig=abc", "--data https://host/a.jsonl?***"),
        ("--hf-token abc --api_key=abc hf_" + "x" * 30, "--hf-token *** --api_key=*** ***"),
        ("--server-args=--api-key\tabc", "--server-args=--api-key\t***"),
        ("--max-new-tokens 5 --micro-batch-tokens=9 org/name@main hf://org/name@v1 http://host:80/a@b", None),
    ],
)
def test_the_recorded_command_has_no_secrets(given, recorded):
    token = COMMAND.set(given.split(" "))
    assert command() == (recorded or given).split(" ")
    COMMAND.reset(token)
