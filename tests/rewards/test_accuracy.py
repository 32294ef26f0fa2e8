import itertools
import random
from statistics import fmean

import pytest

from posttrain.rewards.accuracy import Reply, as_metrics, outcome, pass_at, summarize


def replies(*pairs):
    return [Reply(text, float(passes), passes, 3, False) for text, passes in pairs]


def prompt(passed, count, source="rows"):
    return outcome(source, replies(*((str(index < passed), index < passed) for index in range(count))))


@pytest.mark.parametrize(("k", "passed"), list(itertools.product([1, 2, 5, 6], [0, 1, 4, 6])))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_reply(k, passed):
    subsets = itertools.combinations([index < passed for index in range(6)], k)
    assert pass_at(k, 6, passed) == pytest.approx(fmean(map(any, subsets)))


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(r"\boxed{0.5}", True), (r"so \boxed{\frac12}", True), ("#### 3", False)], 1),
        ([(r"\boxed{4}", True), (r"\boxed{3}", False), ("Answer: 3.0", False)], 0),
        ([(r"\boxed{4}", True), (r"\boxed{3}", False)], 0.5),
        ([(r"\boxed{4}", True), ("I was cut", False), ("I was cut", False)], 1),
        ([("cba", True), (" cba\n", True), ("abc", False), ("bca", False)], 1),
        ([("cba", True), ("abc", False), ("abc", False), ("", False)], 0),
        ([("", True), ("", False)], 0.5),
    ],
)
def test_the_majority_is_of_equivalent_answers(pairs, expected):
    assert outcome("rows", replies(*pairs)).majority == expected


def test_one_reply_each_gives_wilsons_interval():
    summary = summarize([prompt(index < 81, 1) for index in range(263)])  # Newcombe (1998), example 1
    assert (summary["pass@1_low"], summary["pass@1_high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize("spread", [0.2, 1, 20])
def test_the_interval_covers_the_true_accuracy_however_alike_a_prompts_replies_are(spread):
    rng, covered = random.Random(0), []
    for _ in range(300):
        chances = [rng.betavariate(spread, 3 * spread) for _ in range(40)]
        summary = summarize([prompt(sum(rng.random() < chance for _ in range(8)), 8) for chance in chances])
        covered.append(summary["pass@1_low"] <= 0.25 <= summary["pass@1_high"])
    assert 0.92 <= fmean(covered) <= 0.99


def test_sources_have_their_own_figures_and_a_failed_reward_does_not_pass():
    failed = outcome("code", [Reply("", None, False, 10, True)] * 3)
    summary = summarize([prompt(2, 3, "math"), prompt(3, 3, "math"), failed])
    assert [summary[name] for name in ("pass@1", "pass@3", "maj@3")] == pytest.approx([5 / 9, 2 / 3, 2 / 3])
    assert (summary["reward"], summary["failed_rewards"], summary["truncated_share"]) == (5 / 6, 3, 1 / 3)
    assert summary["sources"]["code"]["reward"] is None
    assert as_metrics(summary)["pass@1/math"] == pytest.approx(5 / 6)
