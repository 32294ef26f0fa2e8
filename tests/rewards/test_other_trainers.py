"""Functions written for TRL and verl."""

import json

import pytest
import torch

from posttrain.rewards import Attempt, Scorer

CHAT = [{"role": "user", "content": "?"}]


def attempts(*texts, prompt=CHAT, **row):
    return [
        Attempt(f"a{i}", "g", prompt, "parsed", token_ids=list(text.encode()), row=row, raw_completion=text)
        for i, text in enumerate(texts)
    ]


def test_trls_own_rewards_give_what_they_give_there():
    trl = pytest.importorskip("trl.rewards")
    texts = [r"<think>a</think>\boxed{\frac{1}{2}}", r"\boxed{0.5}", r"<think>\boxed{0.5}", "<think></think>aaaaaa"]
    rewards = {
        "format": trl.think_format_reward,
        "accuracy": trl.accuracy_reward,
        "reasoning": trl.reasoning_accuracy_reward,
        "cosine": trl.get_cosine_scaled_reward(50),
        "repetition": trl.get_repetition_penalty_reward(),
        "overlong": trl.get_soft_overlong_punishment(30, 15),
    }
    scores = Scorer(rewards).score(attempts(*texts, solution="$0.5$"))
    assert scores.by_name["format"] == [1, 0, 0, 1] and scores.by_name["reasoning"] == [1, 0, 0, 0]
    given = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [list(text.encode()) for text in texts],
        "solution": ["$0.5$"] * 4,
    }
    assert scores.by_name == {name: reward(**given) for name, reward in rewards.items()}
    unreadable = Scorer(rewards).score(attempts(texts[0], solution="none"))
    assert unreadable.by_name["accuracy"] == [None] and unreadable.totals[0] is not None and not unreadable.errors


def test_none_does_not_apply_and_an_exception_masks():
    async def first(completions, **kwargs):
        return [2.0, None, None, float("nan")]

    def second(prompts, **kwargs):
        return (value for value in [torch.tensor(3.0), 3, None, True])

    scores = Scorer({"first": first, "second": second}, {"first": 0.5}).score(attempts(*"abcd"))
    assert scores.totals == [4, 3, None, 1] and scores.errors == ["every reward returned None for a2"]
    for broken in (lambda completions: 1 / 0, lambda completions: [1], lambda completions: (1 / 0 for _ in "abcd")):
        assert Scorer({"broken": broken, "second": second}).score(attempts(*"abcd")).totals == [None] * 4


def test_a_trl_function_may_log_change_its_arguments_and_ask_for_fields():
    def reward(prompts, completions, tags, finish_reason, log_metric, reasoning="its default", **kwargs):
        prompts[0].append(completions[0][0])
        tags[0].clear()
        log_metric("size", 1), log_metric("size", 2)
        return [(finish_reason, reasoning) == (["stop"], "its default")]

    (attempt,) = attempts("a", tags=["x"])
    assert Scorer({"r": reward}).score([attempt]).by_name == {"r": [1], "r/size": [1.5]}
    assert len(CHAT) == 1 and attempt.row["tags"] == ["x"]
    with pytest.raises(ValueError, match="'tags'"):
        Scorer({"r": reward}).check({})


def test_a_trl_function_that_names_reasoning_gets_it_unless_it_is_a_column():
    def thought(completions, reasoning=None, **kwargs):
        return list(map(len, reasoning))

    for row, length in [({}, 3), ({"reasoning": "gold"}, 4)]:
        assert Scorer({"r": thought}).score([Attempt("a", "g", "p", "c", "hmm", row=row)]).totals == [length]


VERL_ROW = {"data_source": "gsm8k", "reward_model": {"style": "rule", "ground_truth": "7"}, "extra_info": {"index": 3}}


@pytest.mark.parametrize("as_csv", [False, True])
def test_verls_compute_score(as_csv):
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0, **kwargs):
        seen.append((data_source, solution_str, ground_truth, extra_info, kwargs))
        right = solution_str.endswith(ground_truth)
        return {"score": score if right else -1, "acc": right, "pred": solution_str}

    row = {name: json.dumps(value) if as_csv and isinstance(value, dict) else value for name, value in VERL_ROW.items()}
    scorer = Scorer({"r": compute_score})
    scorer.check(row)
    scores = scorer.score(attempts("<think>a</think>7", "8", **row, score=5))
    assert scores.by_name == {"r": [1, -1], "r/acc": [1, 0]} and scores.totals == [1, -1]
    assert seen[0] == ("gsm8k", "<think>a</think>7", "7", {"index": 3}, {})
    with pytest.raises(ValueError, match="'ground_truth'"):
        scorer.check({"data_source": "gsm8k"})


def test_verls_other_forms():
    async def short(solution_str, ground_truth, method="strict"):
        return float(solution_str == ground_truth)

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": 2 * (text == gold)} for text, gold in zip(solution_strs, ground_truths, strict=True)]

    assert Scorer({"short": short, "batched": batched}).score(attempts("7", "8", **VERL_ROW)).totals == [3, 0]
    assert Scorer({"short": short}).score(attempts("7", answer="7")).totals == [1]
    assert Scorer({"r": lambda solution_str: {"acc": 1}}).score(attempts("7")).totals == [None]
