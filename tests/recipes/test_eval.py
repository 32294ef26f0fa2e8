import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from posttrain.models.loading.model import load_model
from posttrain.recipes import EvalConfig, Stopped, distill, evaluate, evaluation, grpo
from posttrain.rollout import LocalEngine
from posttrain.training import read_metrics
from posttrain.training.replies import read_replies
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import signal_at
from tests.rows.support import write_jsonl
from tests.teachers.support import VOCAB, load

TEXTS = ["one two", "three", "four, and a longer one", "5"]


def is_even(completion):
    return float(len(completion.encode()) and completion.encode()[0] % 2 == 0)


@pytest.fixture
def eval_config(models, tmp_path):
    def make(out="eval", **changes):
        settings = {"models": [models["student"], models["moe"]], "prompts": [{"prompt": text} for text in TEXTS]}
        settings |= {"rewards": [is_even], "samples": 4, "max_new_tokens": 6, "device": "cpu"}
        return EvalConfig(out=tmp_path / out, **settings | changes)

    return make


def kept(config):
    return [list(read_replies(path)) for path in sorted(Path(config.out, "replies").iterdir())]


@pytest.fixture
def steps(monkeypatch):
    """Counts the engines' passes."""
    calls, step = [], LocalEngine.step
    monkeypatch.setattr(LocalEngine, "step", lambda *arguments: calls.append(1) or step(*arguments))
    return calls


def test_the_command_scores_greedy_replies_as_transformers_writes_them_by_source(models, tmp_path, capsys):
    main = pytest.importorskip("posttrain.cli").main
    model, tokenizer, rows = load(models["student"]), AutoTokenizer.from_pretrained(models["student"]), []
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        banned = list(range(VOCAB, model.config.vocab_size)) or None
        reply = model.generate(ids, max_new_tokens=3, do_sample=False, suppress_tokens=banned)[0, ids.shape[1] :]
        rows.append({"prompt": text, "answer": tokenizer.decode(reply).strip() or "blank"})
    rows[3]["answer"] = "another"
    for name, own in {"easy": rows[:2], "hard": rows[2:]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    student, other = str(models["student"]), str(models["moe"])
    words = ["eval", "--model", student, "--model", other, "--reward", "exact_match", "--out", str(tmp_path / "out")]
    words += ["--prompts", f"easy={tmp_path}/easy.jsonl", "--prompts", f"hard={tmp_path}/hard.jsonl"]
    main([*words, "--samples", "3", "--temperature", "0", "--max-new-tokens", "3"])
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert list(results) == [student, other] and results[other]["pass@3"] == 0
    assert [results[student][name] for name in ("pass@1", "pass@2", "pass@3", "maj@3")] == [0.75] * 4
    assert {name: own["pass@1"] for name, own in results[student]["sources"].items()} == {"easy": 1, "hard": 0.5}
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("maj@3", "75.0%", "30.1% to 95.4%", student))
    main(["samples", str(tmp_path / "out")])
    assert "a longer one" in capsys.readouterr().out


def test_figures_follow_from_the_kept_replies(eval_config):
    config = eval_config()
    results = evaluate(config)
    assert results == json.loads((config.out / "results.json").read_text())
    for summary, replies in zip(results.values(), kept(config), strict=True):
        groups = [replies[start : start + 4] for start in range(0, 16, 4)]
        assert 0 < summary["pass@1"] == pytest.approx(fmean(reply.reward for reply in replies))
        assert summary["pass@4"] == fmean(any(reply.reward for reply in group) for group in groups)
        assert summary["length_mean"] == fmean(reply.length for reply in replies)
        assert summary["pass@1_low"] < summary["pass@1"] < summary["pass@1_high"]


def test_a_stopped_evaluation_resumes_and_samples_nothing_twice(eval_config, monkeypatch, steps):
    whole = evaluate(eval_config("whole"))
    needed = len(steps)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="the same command resumes"):
        signal_at(patch, [(LocalEngine, "step")], needed - 3, signal.SIGTERM)
        evaluate(eval_config())
    assert len(json.loads((eval_config().out / "results.json").read_text())) == 1
    steps.clear()
    assert evaluate(eval_config()) == whole and 0 < len(steps) < needed / 2
    assert kept(eval_config()) == kept(eval_config("whole"))


def test_a_finished_model_is_not_loaded_again_unless_its_files_change(eval_config, models, tmp_path, monkeypatch):
    config, loads = eval_config(models=[shutil.copytree(models["student"], tmp_path / "model")]), []
    monkeypatch.setattr(evaluation, "load_model", lambda *arguments: loads.append(1) or load_model(*arguments))
    assert evaluate(config) == evaluate(config) and len(loads) == 1
    with (tmp_path / "model" / "model.safetensors").open("r+b") as file:
        header = int.from_bytes(file.read(8), "little")
        file.seek(8 + header)  # the digest of a model leaves out the start of each tensor
        file.write(bytes(4))
    evaluate(config)
    assert len(loads) == 2


def test_a_folder_is_used_again_only_for_the_same_tokens(eval_config, models, steps):
    config = eval_config(models=[models["student"]], samples=1)
    evaluate(config)
    (first,), _ = kept(config), steps.clear()
    (summary,) = evaluate(replace(config, rewards=[lambda completion: 0.5], pass_threshold=0.5)).values()
    assert summary["pass@1"] == 1 and not steps
    evaluate(replace(config, samples=3))
    assert kept(config)[0][::3] == first
    for change in ({"temperature": 0.2}, {"max_new_tokens": 2}, {"top_k": 1}, {"seed": 1}, {"models": [models["moe"]]}):
        evaluate(replace(config, **change))
        assert [reply.reply for reply in kept(config)[0]] != [reply.reply for reply in first], change


def test_a_reply_passes_only_with_full_marks_from_the_rewards_that_count(eval_config, models):
    rewards = {"format": lambda completion: 1, "right": is_even, "logged": lambda completion: 0}
    config = eval_config(models=[models["student"]], rewards=rewards, reward_weights={"right": 0.5, "logged": 0})
    (summary,) = evaluate(config).values()
    assert 0 < summary["pass@1"] == pytest.approx(fmean(reply.rewards["right"] for reply in kept(config)[0])) != 1


def test_bad_input_is_refused_before_anything_is_sampled(eval_config, models, steps):
    with pytest.raises(ValueError, match="absent"):
        evaluate(eval_config(models=[models["student"], Path("/absent")]))
    with pytest.raises(ValueError, match="answer"):
        evaluate(eval_config(rewards=["math"]))
    with pytest.raises(ValueError, match="not a run"):
        evaluate(eval_config(out=models["a"]))
    assert not steps
    with pytest.raises(ValueError, match=r"every reward failed.*ZeroDivisionError"):
        evaluate(eval_config(rewards=[lambda completion: 1 / 0]))


def evaluate_on_a_rank(rank, config):
    return evaluate(config)


@pytest.mark.sweep
def test_two_ranks_give_one_ranks_results(eval_config):
    on_ranks(2, evaluate_on_a_rank, eval_config())
    assert json.loads((eval_config().out / "results.json").read_text()) == evaluate(eval_config("alone"))


def test_distill_reports_its_accuracy_beside_each_teachers_and_eval_takes_its_checkpoints(config, eval_config, capsys):
    held_out = [{"prompt": text, "teacher": "ab"[index % 2]} for index, text in enumerate(TEXTS)]
    greedy = {"temperature": 0, "max_new_tokens": 6}
    run = config(steps=2, eval_prompts=held_out, rewards=[is_even], eval_samples=2, checkpoint_every=1, **greedy)
    distill(run)
    last, said = read_metrics(run.out)[-1], capsys.readouterr().err
    assert "pass@2" in said and "after step 2, teacher b: pass@1" in said
    names = [run.out, run.out / "checkpoints/step-000001", run.student]
    final, _, start = evaluate(eval_config("students", models=names, **greedy)).values()
    assert (last["eval_pass@1"], read_metrics(run.out)[0]["initial_eval_pass@1"]) == (final["pass@1"], start["pass@1"])
    for name, rows in {"a": held_out[::2], "b": held_out[1::2]}.items():
        (own,) = evaluate(eval_config(name, models=[run.teachers[name]], prompts=rows, **greedy)).values()
        assert last[f"eval_teacher/{name}/pass@1"] == own["pass@1"]
    distill(without := config("without", steps=2, **greedy))
    assert all(map(torch.equal, load(run.out / "model").parameters(), load(without.out / "model").parameters()))


def test_the_card_names_each_teachers_score_on_each_source(config, tmp_path):
    held_out = [write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}]) for name in ("easy", "hard")]
    card = (distill(config(steps=1, eval_prompts=held_out, rewards=[is_even])) / "README.md").read_text()
    assert "`teacher/b/pass@1/hard.jsonl`" in card and "`pass@1/easy.jsonl`" in card and str(tmp_path) not in card


def test_grpo_reports_pass_at_k(grpo_config):
    grpo(run := grpo_config(steps=1, eval_prompts=PROMPTS, rewards=[is_even], eval_samples=4))
    (row,) = read_metrics(run.out)
    assert 0 < row["eval_pass@1"] == pytest.approx(row["eval_reward"]) and row["eval_pass@4"] > row["eval_pass@1"]
