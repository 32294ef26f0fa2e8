"""What a GRPO run gives its rewards, keeps of them, and does when they die."""

import itertools
import json
import random
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from posttrain.recipes import grpo
from posttrain.rollout import LocalEngine
from posttrain.training import Halted
from posttrain.training.policy import Policy
from posttrain.training.token_logs import read_saved
from tests.ranks import PROCESSES, on_ranks
from tests.recipes.conftest import PROMPTS, conversation, vowels
from tests.recipes.support import assert_same_run, column, signal_at


def checkpoints(config):
    return sorted(int(path.name.removeprefix("step-")) for path in config.out.glob("checkpoints/step-*"))


def step_of(id):
    """With two prompts in a step."""
    return int(id.partition("-")[0]) // 2 + 1


def fails_from_step_3(completion, id):
    return vowels(completion) if step_of(id) < 3 else 1 / 0


@pytest.mark.parametrize("options", [{}, {"steps_per_rollout": 3, "beta": 0.1}, {"steps": 4}], ids=str)
def test_a_failing_reward_halts_at_the_last_good_step_and_is_mended(grpo_config, options):
    options = {"steps": 8, "checkpoint_every": 1, "max_new_tokens": 6} | options
    with pytest.raises(Halted, match=rf"failed in steps 3 to {min(7, options['steps'])}: .*ZeroDivisionError"):
        grpo(run := grpo_config(rewards={"r": fails_from_step_3}, **options))
    assert checkpoints(run) == column(run, "step") == [1, 2] and not (run.out / "model").exists()
    grpo(run := replace(run, rewards={"r": vowels}))
    grpo(unbroken := grpo_config("unbroken", rewards={"r": vowels}, **options))
    assert_same_run(unbroken, run, exact="steps_per_rollout" not in options)


def test_a_reward_that_never_worked_costs_no_step(grpo_config):
    with pytest.raises(Halted, match="steps 1 to 3"):
        grpo(run := grpo_config(rewards={"r": lambda completion: None}))
    assert checkpoints(run) == [0]
    grpo(run := replace(run, rewards={"r": vowels}))
    assert column(run, "failed_rewards") == [0] * 3


def halts(rank, config):
    with pytest.raises(Halted):
        grpo(config)


def test_all_ranks_halt_together(grpo_config):
    on_ranks(2, halts, run := grpo_config(rewards=[fails_from_step_3], steps=4, steps_per_rollout=2))
    assert checkpoints(run) == [2] and not list(run.out.rglob("rewards-*"))


def test_an_outage_and_a_hard_start_are_outlived(grpo_config):
    def reward(completion, id):
        return 0 if step_of(id) <= 11 else None if step_of(id) in (12, 13, 15) else int(id[-1])

    grpo(run := grpo_config(rewards=[reward], steps=15, max_new_tokens=2))
    assert column(run, "failed_rewards") == [0] * 11 + [6, 6, 0, 6]
    assert [norm > 0 for norm in column(run, "grad_norm")] == [False] * 13 + [True, False]


@pytest.mark.parametrize(("value", "is_dead"), [(0, True), (2, False)], ids=["fallen to 0", "solved"])
def test_a_constant_reward_halts_and_prunes_nothing(grpo_config, value, is_dead):
    def reward(id):
        return int(id[-1]) if step_of(id) < 3 else value

    run = grpo_config(rewards=[reward], steps=7, reward_patience=4, checkpoint_every=1, max_new_tokens=2)
    if is_dead:
        with pytest.raises(Halted, match="the reward 0 in 4 steps in a row"):
            grpo(run)
        assert checkpoints(run) == column(run, "step") == [1, 2]
    grpo(replace(run, reward_patience=6) if is_dead else run)
    assert column(run, "step") == list(range(1, 8))


def test_a_run_that_never_learnt_does_not_pass_for_done(grpo_config):
    with pytest.raises(Halted, match="in 10 steps"):
        grpo(grpo_config(rewards=[lambda completion: 0], steps=10, max_new_tokens=1))


def test_a_length_penalty_alone_does_not_use_up_a_run_whose_reward_is_dead(grpo_config):
    def reward(id):
        return int(id[-1]) if step_of(id) < 3 else 0

    run = grpo_config(rewards={"r": reward}, steps=13, length_penalty=0.5, max_new_tokens=40)
    with pytest.raises(Halted, match="in 11 steps"):
        grpo(run)
    assert max(checkpoints(run)) == len(column(run, "step")) <= 6
    assert sum(norm > 0 for norm in column(run, "grad_norm")[2:]) <= 1


def killed_at(config, place, call):
    torch.set_num_threads(1)
    signal_at(pytest.MonkeyPatch(), [place], call, signal.SIGKILL)
    grpo(config)


def in_a_process(config, place=(LocalEngine, "step"), call=0):
    process = PROCESSES.Process(target=killed_at, args=(config, place, call))
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("options", [{}, {"steps_per_rollout": 2, "beta": 0.1, "top_k": 20}], ids=str)
def test_killed_in_rollouts_it_ends_with_the_same_bits(grpo_config, models, options):
    options = options | {"student": models["moe" if options else "student"], "steps": 4, "checkpoint_every": 3}
    unbroken, killed = grpo_config("unbroken", **options), grpo_config("killed", **options)
    assert in_a_process(unbroken) == 0
    for call in (5, 11):
        assert in_a_process(killed, call=call) == -signal.SIGKILL
    assert in_a_process(killed, (Policy, "backward"), 4) == -signal.SIGKILL  # after a checkpoint inside a batch
    assert in_a_process(killed) == 0
    assert_same_run(unbroken, killed)
    assert not list((killed.out / "wal").iterdir())


def dice(completion):
    return random.SystemRandom().random()


def test_a_resumed_run_trains_on_the_rewards_that_it_first_computed(grpo_config, capsys):
    run = grpo_config(rewards={"r": dice})
    assert in_a_process(run, (Policy, "backward"), 3) == -signal.SIGKILL
    first = column(run, "reward"), column(run, "grad_norm")
    damaged = replace(run, out=shutil.copytree(run.out, run.out.with_name("damaged")))
    grpo(replace(run, rewards={"r": lambda completion: pytest.fail("scored again")}))
    assert (column(run, "reward")[:2], column(run, "grad_norm")[:2]) == first

    (path,) = damaged.out.glob("wal/step-000002-*/rewards-*.json")
    path.write_text(path.read_text().replace("[0.", "[9.", 1))
    grpo(damaged)
    assert f"{path} is damaged" in capsys.readouterr().err
    assert column(damaged, "reward")[0] == first[0][0] and first[0][1] != column(damaged, "reward")[1] < 1


def test_saved_values_of_format_1_open_and_a_newer_format_is_refused(tmp_path):
    (folder := tmp_path / "wal" / "step-000002-student-of-1").mkdir(parents=True)
    text = '{"format": 1, "crc32": 3063705757, "values": {"a/0c3cfa0a": [0.5, {"r": 0.5}, null]}}'
    (folder / "rewards-0.json").write_text(text)
    assert read_saved(folder / "rewards-0.json") == {"a/0c3cfa0a": [0.5, {"r": 0.5}, None]}
    (folder / "rewards-0.json").write_text(text.replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="has format 2"):
        read_saved(folder / "rewards-0.json")


@pytest.mark.parametrize("weight", [1, 1e10])
def test_a_reward_that_overflows_names_its_row(grpo_config, weight):
    def reward(prompt, id):
        return int(id[-1]) * (1e30 if prompt == "5" else 1)

    with pytest.raises(FloatingPointError, match=r"largest advantage is .*, for row 4"):
        grpo(grpo_config(rewards=[reward], reward_weights={"reward": weight}))


def test_a_loss_that_is_not_finite_names_its_row(grpo_config, monkeypatch):
    backward = Policy.backward

    def spoilt(student, samples, loss_of, *rest):
        factors = [torch.nan if "prompt3" in sample.id else 1 for sample in samples]
        counts = torch.tensor([sample.trained_tokens for sample in samples])
        scale = torch.tensor(factors).repeat_interleave(counts)[:, None]
        backward(student, samples, lambda hidden, head: loss_of(hidden * scale, head), *rest)

    monkeypatch.setattr(Policy, "backward", spoilt)
    with pytest.raises(FloatingPointError, match=r"the loss is nan .*, first in row 4;"):
        grpo(grpo_config(rewards=[lambda id: int(id[-1])]))


def test_unreadable_gold_answers_are_named_before_training(grpo_config, tmp_path):
    rows = [row | {"answer": answer} for row, answer in zip(PROMPTS, ["1", "1 +", "x", "2^", "3"], strict=True)]
    with pytest.raises(ValueError, match=r"row 2: the gold answer '1 \+' cannot be read.*next bad rows: row 4"):
        grpo(grpo_config(prompts=rows, rewards=["math"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["text", "chat", "response template"])
def test_a_trl_function_gets_what_trls_trainer_gives_it(grpo_config, models, tmp_path, kind, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    calls, prompt = [], "one two" if kind == "text" else conversation("Why?")
    student = shutil.copytree(models["student"], tmp_path / "student")
    tokenizer = AutoTokenizer.from_pretrained(student)
    if kind == "response template":
        fields = {"reasoning_content": {"open": "a", "close": "e"}, "content": {"close": tokenizer.eos_token}}
        tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "Why?", "fields": fields}
        tokenizer.save_pretrained(student)
    rows = [{"prompt": prompt, "Task": "sum", "solution": None, "note": "", "completion": "gold", "id": 5}]

    def reward(completions, solution, **kwargs):
        calls.append({"completions": completions, "solution": solution, **kwargs})
        return list(range(len(completions)))

    (tmp_path / "rows.jsonl").write_text(json.dumps(rows[0]))
    grpo(
        grpo_config(
            student=student, prompts=tmp_path / "rows.jsonl", rewards=[reward], steps=2, batch_size=3, max_new_tokens=40
        )
    )
    ours = calls[0]
    assert ("reasoning_content" in str(ours["completions"])) == (kind == "response template")
    assert [(call["trainer_state"].global_step, call["trainer_state"].max_steps) for call in calls] == [(0, 2), (1, 2)]

    tokenizer.pad_token = tokenizer.eos_token
    settings = {"num_generations": 3, "per_device_train_batch_size": 3, "max_steps": 1, "use_cpu": True, "bf16": False}
    settings = trl.GRPOConfig(tmp_path / "trl", **settings, report_to=[], save_strategy="no")
    trainer = trl.GRPOTrainer(str(student), reward, settings, datasets.Dataset.from_list(rows), None, tokenizer)
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_: (ours["completion_ids"], None, None))
    trainer.train()
    theirs = calls[-1]
    assert len(calls) == 3 and ours.keys() == theirs.keys()
    assert type(ours["trainer_state"]) is type(theirs["trainer_state"])
    lists = [name for name in theirs if isinstance(theirs[name], list)]
    assert [ours[name] for name in lists] == [theirs[name] for name in lists]


def test_reasoning_stays_in_the_text_that_other_trainers_functions_get(grpo_config, v4_model):
    tokenizer, seen = AutoTokenizer.from_pretrained(v4_model), {}

    def for_trl(completions, completion_ids, task, **kwargs):
        seen["trl"] = [completion[0]["content"] for completion in completions]
        seen["expected"] = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        return [None] * len(completions)

    def for_verl(solution_str):
        seen.setdefault("verl", []).append(solution_str)
        return {"score": next(counter), "acc": True}

    counter, prompts = (
        itertools.count(),
        [{"prompt": conversation("Why?"), "task": "a"}, {"prompt": conversation("So?")}],
    )
    grpo(run := grpo_config(student=v4_model, prompts=prompts, rewards=[for_trl, for_verl], steps=1))
    assert seen["trl"] == seen["verl"] == seen["expected"] and any(seen["expected"])
    assert (column(run, "reward"), column(run, "reward/for_verl/acc")) == ([2.5], [1])
