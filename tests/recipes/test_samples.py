"""The replies that a run keeps, against the models' own logits."""

import json
import signal
from dataclasses import replace
from itertools import chain

import pytest
import torch
from transformers import AutoTokenizer

from posttrain.cli import main
from posttrain.recipes import Stopped, distill, grpo, sft
from posttrain.training import read_metrics, reply_log
from posttrain.training.policy import Policy
from posttrain.training.replies import read_replies, reply_files
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import signal_at, trained_logits
from tests.teachers.support import load


def kept(config):
    return {file.title: read_replies(file.path) for file in reply_files(config.out)}


def spelt(tokenizer, token_ids):
    return tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    "options", [{}, {"resident_heads": 1, "teacher_memory_gb": 0.0005}], ids=["resident", "offloaded"]
)
def test_a_kept_reply_has_the_exact_kl_and_each_models_likeliest_tokens(config, models, seen, options):
    distill(run := config(steps=1, batch_size=5, **options))
    tokenizer, replies = AutoTokenizer.from_pretrained(models["student"]), kept(run)["step 1"]
    samples, loaded = (
        {sample.id: sample for sample in seen[0]},
        {name: load(models[name]) for name in ("student", "a", "b")},
    )
    assert [reply.id for reply in replies] == sorted(samples)
    for reply in replies:
        sample = samples[reply.id]
        ids = sample.token_ids[sample.loss_mask]
        assert (reply.prompt, reply.reply) == (
            spelt(tokenizer, sample.token_ids[~sample.loss_mask]),
            spelt(tokenizer, ids),
        )
        logs = {name: trained_logits(model, sample).detach().log_softmax(1) for name, model in loaded.items()}
        own = logs["student"]
        kl = sum(weight * (own.exp() * (own - logs[name])).sum(1) for name, weight in sample.teachers.items())
        assert reply.kl == pytest.approx(kl.tolist(), abs=1e-4)
        assert {entry["position"] for entry in reply.preferences} == set(kl.topk(min(8, len(kl))).indices.tolist())
        for entry in reply.preferences:
            assert entry["teachers"].keys() == sample.teachers.keys()
            for name, choices in (entry["teachers"] | {"student": entry["student"]}).items():
                shares = logs[name][entry["position"]].exp()
                tokens = dict.fromkeys([*shares.topk(3).indices.tolist(), token := int(ids[entry["position"]])])
                expected = [
                    [spelt(tokenizer, [id]), pytest.approx(float(shares[id]), rel=6e-3), id == token] for id in tokens
                ]
                assert choices == expected


def test_few_logits_are_computed_again_however_long_the_replies_are(config, monkeypatch):
    rows, answer = [], reply_log._answer

    def counted(questions, *rest):
        rows.append([len(question.states) for question in questions])
        answer(questions, *rest)

    monkeypatch.setattr(reply_log, "_answer", counted)
    monkeypatch.setattr(reply_log, "_MOST_EXPLAINED", 9)
    distill(run := config(steps=1, batch_size=6, max_new_tokens=60, keep_samples=2, prompts=[PROMPTS[1]]))
    assert len(kept(run)["step 1"]) == 2
    assert [*map(len, rows)] == [2, 2] and max(rows[0]) == 9  # a pass for the student, and one for the teacher


def test_held_out_replies_are_kept_and_their_results_shown(config, capsys):
    distill(run := config(steps=2, eval_prompts=PROMPTS[2:3], eval_every=2))
    replies = kept(run)
    assert list(replies) == ["step 0, held out", "step 1", "step 2", "step 2, held out"]
    last, (reply,) = read_metrics(run.out)[-1], replies["step 2, held out"]
    assert reply.mean_kl == pytest.approx(0.25 * last["eval_kl/a"] + 2 * last["eval_kl/b"], abs=1e-3)
    console = capsys.readouterr().err
    assert "held out, before training: " in console and f"kl/a {last['eval_kl/a']:.4g}" in console
    assert f"{last['truncated_share']:.0%} cut" in console


def test_a_resumed_run_keeps_the_same_replies(config, monkeypatch):
    options = {"steps": 4, "steps_per_rollout": 2, "keep_samples": 3, "micro_batch_tokens": 1}
    distill(whole := config("whole", **options))
    signal_at(monkeypatch, [(Policy, "backward")], 7, signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 1"):
        distill(run := config(**options))
    (run.out / "replies" / "step-000009.jsonl").write_text("")  # of a step that a kill undid
    distill(run)
    assert kept(run) == kept(whole) and len(kept(run)) == 4


def train(rank, *configs):
    for config in configs:
        distill(config)


@pytest.mark.sweep
def test_two_ranks_keep_what_one_does(config):
    options = {"steps": 1, "batch_size": 5, "keep_samples": 3, "eval_prompts": PROMPTS[:3], "max_new_tokens": 7}
    runs = [config("two", teacher_memory_gb=0, **options), config("slices", context_parallel=2, **options)]
    on_ranks(2, train, *runs)
    distill(one := config("one", **options))
    for run in runs:
        assert kept(run).keys() == kept(one).keys()
        for ours, theirs in zip(chain(*kept(run).values()), chain(*kept(one).values()), strict=True):
            assert replace(ours, kl=(), preferences=()) == replace(theirs, kl=(), preferences=())
            assert ours.kl == pytest.approx(theirs.kl, abs=1e-3)
            assert favourites(ours) == favourites(theirs)


def favourites(reply):
    return [
        (entry["student"][0][0], {name: best[0] for name, (best, *_) in entry["teachers"].items()})
        for entry in reply.preferences
    ]


def test_grpo_keeps_whole_replies_with_rewards_also_without_an_advantage(grpo_config):
    def reward(completion, prompt):
        return len(completion) if prompt == "5" else 1.0

    grpo(
        run := grpo_config(
            steps=1, batch_size=12, group_size=6, rewards=[reward], prompts=[{"prompt": "5"}, PROMPTS[0]]
        )
    )
    replies = kept(run)["step 1"]
    assert sorted(reply.prompt[-1] for reply in replies) == ["5"] * 4 + ["o"] * 4
    assert all(reply.length and reply.reply and not reply.kl for reply in replies)
    assert {(reply.reward, reply.advantage) for reply in replies if reply.prompt.endswith("two")} == {(1, 0)}


def test_grpo_keeps_the_kl_to_its_reference(grpo_config, models):
    grpo(run := grpo_config(steps=1, beta=0.1, reference=models["a"]))
    values = [value for reply in kept(run)["step 1"] for value in reply.kl]
    assert sum(values) / len(values) == pytest.approx(read_metrics(run.out)[0]["kl"], abs=1e-4)


def test_sft_prints_what_it_trained_on(sft_config, v4_model, capsys):
    sft(run := sft_config(student=v4_model, effort="none", steps=2, batch_size=5))
    reply = max((reply for reply in kept(run)["step 1"] if "Be brief" in reply.prompt), key=lambda own: own.length)
    assert "2+2?" in "".join(span.text for span in reply.spans() if span.is_given)
    assert "2+2?" not in "".join(span.text for span in reply.spans() if not span.is_given)
    capsys.readouterr()
    main(["samples", str(run.out), "--step", "1"])
    printed = capsys.readouterr().out
    assert "step 1: " in printed and "step 2: " not in printed and reply.prompt in printed and reply.reply in printed
    sft(run := replace(run, out=run.out.with_name("none"), keep_samples=0))
    with pytest.raises(SystemExit, match="holds no samples"):
        main(["samples", str(run.out)])
    assert json.loads((run.out / "run.json").read_text())["versions"]["torch"] == torch.__version__
