import json
import math
import signal
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from posttrain.cli import main
from posttrain.models import routing
from posttrain.recipes import Stopped, distill, estimate_memory, grpo
from posttrain.rollout import LocalEngine, RolloutClient
from posttrain.training.policy import Policy
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS, conversation, vowels
from tests.recipes.support import (
    assert_follows_plain_loop,
    assert_same_run,
    column,
    signal_at,
    trained_logits,
    weights,
)
from tests.saved_models import TOKENS
from tests.teachers.support import load


@pytest.fixture
def drawn(monkeypatch):
    """Every rollout of a run, by id."""
    rollouts, generate = {}, RolloutClient.generate

    def watched(client, requests):
        results = generate(client, requests)
        rollouts.update({each.request_id: each for each in results})
        return results

    monkeypatch.setattr(RolloutClient, "generate", watched)
    return rollouts


def log_probs(model, sample, config):
    logits = trained_logits(model, sample) / config.temperature
    if "support" in sample.fields:
        support = sample.fields["support"][sample.loss_mask]
        logits = logits.masked_fill(~(torch.arange(logits.shape[1])[:, None] == support[:, None]).any(2), -math.inf)
    return logits.log_softmax(1).gather(1, sample.token_ids[sample.loss_mask, None].long())[:, 0]


def plain_loss(model, reference, samples, config):
    groups, total = defaultdict(list), 0
    for sample in samples:
        groups[sample.group].append(sample.reward)
    for sample in samples:
        if len(sample) > 1:
            advantage, new = sample.reward - fmean(groups[sample.group]), log_probs(model, sample, config)
            log_ratio = new - sample.fields["logprobs"][sample.loss_mask]
            ratio, gap = log_ratio.exp(), log_probs(reference, sample, config).detach() - new
            clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
            kept = not (advantage < 0 and -log_ratio.mean() > config.delta)
            policy = kept * torch.minimum(ratio * advantage, clipped * advantage)
            total = total - (policy - config.beta * ratio * (gap.exp() - gap - 1)).mean()
    return total / len(samples)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.3, "temperature": 0.8, "top_p": 0.9},
        {"beta": 0.1, "top_k": 30, "steps_per_rollout": 3, "delta": 0.01},
    ],
    ids=str,
)
def test_steps_equal_a_plain_training_loop(grpo_config, models, seen, drawn, options):
    grpo(run := grpo_config(micro_batch_tokens=40, lr=2e-3, **options))
    samples, reference = [sample for batch in seen for sample in batch], load(models["student"])
    steps = [samples[start : start + 6] for start in (0, 6, 12)]
    assert_follows_plain_loop(
        run, models["student"], steps, lambda model, step: plain_loss(model, reference, step, run)
    )
    for sample in samples:
        assert sample.reward == vowels("".join(TOKENS[each] for each in drawn[sample.id].token_ids if each != 2))
    assert column(run, "reward") == pytest.approx([fmean(sample.reward for sample in step) for step in steps])
    assert column(run, "tokens") == [sum(len(drawn[sample.id].token_ids) for sample in step) for step in steps]
    assert column(run, "logprob_gap")[0] < 1e-5
    assert all(("support" in sample.fields) == bool(options) for sample in samples)
    assert (sum(column(run, "off_policy")) > 0) == (sum(column(run, "clipped_share")) > 0) == ("delta" in options)


def test_the_reward_rises(grpo_config):
    options = {"steps": 12, "batch_size": 16, "group_size": 8, "lr": 1e-2, "max_new_tokens": 6}
    grpo(run := grpo_config(eval_prompts=PROMPTS * 4, **options))
    assert column(run, "eval_reward")[-1] > 3 * column(run, "initial_eval_reward")[0] > 0
    main(["report", str(run.out)])


def test_equal_rewards_change_nothing(grpo_config, models, capsys):
    grpo(run := grpo_config(rewards=[lambda completion: 0.1]))
    before = load(models["student"]).state_dict()
    assert all(torch.equal(value, before[name]) for name, value in weights(run).items())
    assert "last 3 steps: no group had two different rewards. 0% of the rewards failed" in capsys.readouterr().err


def test_a_failed_reward_masks_its_sample_and_joins_no_mean(grpo_config, seen):
    def flaky(id):
        return {"0": 5.0, "1": 7.0}[id[-1]]

    grpo(run := grpo_config(rewards=[flaky], steps=1))
    assert [sample.metadata["advantage"] for sample in seen[0]] == [-1.0, 1.0, None] * 2
    assert [sample.trained_tokens > 0 for sample in seen[0]] == [True, True, False] * 2
    assert (column(run, "reward"), column(run, "failed_rewards")) == ([6.0], [2])


def test_each_prompt_has_its_efforts_format_window_and_penalty(grpo_config, v4_model, seen, drawn):
    prompts = [{"prompt": conversation("Why?"), "effort": effort} for effort in ("none", "high", "max")]
    windows, penalties = {"none": 12, "high": 20, "max": 600}, {"none": 0.5, "high": 4.0, "max": 0.0}
    options = {"effort_windows": windows, "effort_length_penalties": penalties, "length_penalty_cap": 2.0}
    run = grpo_config(student=v4_model, prompts=prompts, steps=1, batch_size=9, max_new_tokens=None, **options)
    grpo(run)
    requests = {}
    for sample in seen[0]:
        effort, rollout = sample.metadata["effort"], drawn[sample.id]
        request = requests[effort] = rollout.request
        assert len(request.prompt_ids) + request.max_new_tokens == windows[effort]
        share = len(rollout.token_ids) / request.max_new_tokens
        assert sample.metadata["penalty"] == pytest.approx(min(2.0, penalties[effort] * share))
        group = [each.reward - each.metadata["penalty"] for each in seen[0] if each.group == sample.group]
        assert sample.metadata["advantage"] == pytest.approx(sample.reward - sample.metadata["penalty"] - fmean(group))
    none, high, most = (requests[effort].prompt_ids for effort in windows)
    assert none[:-1] == high[:-1] and none[-1] != high[-1]
    assert len(most) > len(high) and most[1 - len(high) :] == high[1:]
    assert column(run, "length_mean/none")[0] <= 4


def test_distillation_takes_efforts_too(config, v4_model, drawn):
    prompts = [{"prompt": conversation("Why?"), "effort": "none"}, {"prompt": conversation("Why?")}]
    options = {"effort": "high", "effort_windows": {"none": 12}, "max_new_tokens": 9, "steps": 1, "batch_size": 2}
    distill(config(student=v4_model, teachers={"a": v4_model}, prompts=prompts, **options))
    assert sorted(each.request.max_new_tokens for each in drawn.values()) == [4, 9]
    assert len({each.request.prompt_ids[-1] for each in drawn.values()}) == 2


def test_the_student_judges_itself_and_learns_to_judge_in_one_run(grpo_config, v4_model, seen, drawn):
    prompts = [
        {"prompt": conversation("Greet me"), "rubric": "Warmth", "effort": "none"},
        {"prompt": "Add 1 and 1", "responses": ["2", "3", "4"], "best": 0, "effort": "none"},
    ]
    options = {
        "rewards": ["judge"],
        "judge_votes": 2,
        "judge_new_tokens": 4,
        "steps": 4,
        "max_new_tokens": 4,
        "top_k": 50,
    }
    grpo(run := grpo_config(student=v4_model, prompts=prompts, **options))
    # An untrained judge writes no verdict. That masks what it judges, and is its own failure on the labelled row.
    assert column(run, "failed_rewards") == [3] * 4
    assert column(run, "reward/judging") == [-1.0] * 4
    assert sum(name.startswith("judge/") for name in drawn) == 4 * 2
    assert {rollout.request.top_k for rollout in drawn.values()} == {50}  # vLLM refuses a request without it
    labelled = [sample for batch in seen for sample in batch if sample.reward == -1]
    assert len({tuple(drawn[sample.id].request.prompt_ids) for sample in labelled}) > 1


@pytest.mark.parametrize("options", [{}, {"qat": True, "gradient_checkpointing": True}], ids=str)
def test_routing_is_replayed_by_default(grpo_config, models, seen, options):
    settings = {"student": models["moe"], "steps": 2, "steps_per_rollout": 2, "lr": 3e-2, **options}
    grpo(replayed := grpo_config("replayed", **settings))
    grpo(free := grpo_config("free", replay_routing=False, **settings))
    assert routing.has_routing(load(models["moe"]))
    assert all((sample.fields["routing"][:-1] >= 0).all() for sample in seen[0])
    assert not any("routing" in sample.fields for sample in seen[1])
    # The same weights choose the same experts; after a step they do not.
    (first, second), (free_first, free_second) = column(replayed, "grad_norm"), column(free, "grad_norm")
    assert first == pytest.approx(free_first, rel=1e-4)
    assert second != pytest.approx(free_second, rel=1e-3)


@pytest.mark.parametrize(("place", "call"), [((LocalEngine, "step"), 17), ((Policy, "backward"), 3)])
def test_it_stops_and_goes_on_with_the_same_bits(grpo_config, models, monkeypatch, place, call):
    options = {"student": models["moe"], "steps": 5, "steps_per_rollout": 2, "beta": 0.1, "top_k": 20}
    grpo(unbroken := grpo_config("unbroken", **options))
    signal_at(monkeypatch, [place], call, signal.SIGTERM)
    with pytest.raises(Stopped):
        grpo(stopped := grpo_config(**options))
    grpo(stopped)
    assert_same_run(unbroken, stopped)


def rarely(completion):
    return float("a" in completion)


def unless_the_prompt_is_5(completion, prompt):
    return None if prompt == "5" else vowels(completion)


def train(rank, *configs):
    for config in configs:
        grpo(config)


def test_two_ranks_give_what_one_does(grpo_config, models):
    cases = {
        "reference": {"beta": 0.1, "top_k": 20, "reference_memory_gb": 0, "eval_prompts": PROMPTS[:3]},
        "one group": {"student": models["moe"], "batch_size": 3, "rewards": [rarely], "steps": 4},
        "a rank whose rewards fail": {"rewards": [unless_the_prompt_is_5], "beta": 0.1, "lora_rank": 2},
    }
    on_ranks(2, train, *(grpo_config(f"two {name}", **options) for name, options in cases.items()))
    for name, options in cases.items():
        grpo(one := grpo_config(f"one {name}", **options))
        assert_same_run(one, two := grpo_config(f"two {name}", **options), exact=False)
        assert column(two, "eval_reward") == pytest.approx(column(one, "eval_reward"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 4}, "multiple of group_size"),
        ({"temperature": 0}, "greedy"),
        ({"rewards": ["exact_match"]}, "row 1: .*answer"),
        ({"rewards": ["nothing"]}, "unknown reward 'nothing'"),
        ({"rewards": []}, "row 1: no reward"),
        ({"rewards": [vowels, vowels]}, "same name"),
        ({"reward_weights": {"other": 1}}, "unknown reward 'other'"),
        ({"effort_windows": {"low": 5}}, "by effort"),
        ({"effort": "none", "effort_windows": {"none": 7}}, "row 1: 7 prompt tokens .* the window of effort 'none'"),
        ({"agent_turns": 2}, "chat template writes no tool calls"),
    ],
)
def test_bad_inputs_stop_a_run_before_it_starts(grpo_config, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        grpo(grpo_config(**change))
    assert not (tmp_path / "run").exists()


def test_the_command(grpo_config, models, tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps([row | {"answer": "no"} for row in PROMPTS]))
    (tmp_path / "mine.py").write_text(
        "def vowels(completions, **_):\n"
        "    texts = [each if isinstance(each, str) else each[0]['content'] for each in completions]\n"
        "    return [sum(letter in 'aeiouAEIOU' for letter in text) / 6 for text in texts]\n"
    )
    words = f"grpo --model {models['student']} --prompts {tmp_path}/prompts.json --out {tmp_path}/run --device cpu"
    words += f" --reward {tmp_path}/mine.py:vowels --reward exact_match --reward-weight vowels=2"
    main(
        [
            *words.split(),
            *["--steps", "3", "--batch-size", "6", "--group-size", "3", "--max-new-tokens", "12", "--lr", "1e-3"],
        ]
    )
    grpo(expected := grpo_config("python", rewards=[lambda raw_completion: vowels(raw_completion)]))
    assert_same_run(expected, run := grpo_config(), exact=False)
    assert column(run, "reward/exact_match") == [0.0] * 3
    assert estimate_memory(replace(expected, out=tmp_path / "new", beta=0.1))["reference"] > 0
