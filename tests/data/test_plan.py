from itertools import groupby

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.data import Plan
from posttrain.teachers.schedule import plan_rounds

TEACHERS = pa.map_(pa.string(), pa.float64())


def table(lengths, teachers=None, **columns):
    if teachers is not None:
        columns["teachers"] = pa.array([[(name, 1.0) for name in names] for names in teachers], TEACHERS)
    return pa.table({"id": [f"s{index}" for index in range(len(lengths))], "length": lengths, **columns})


def layout(plan):
    return [
        [[rows["id"].to_pylist() for rows in batch.micro_batches(rank)] for rank in range(plan.world_size)]
        for batch in plan
    ]


@given(
    st.lists(
        st.tuples(st.integers(1, 70), st.sampled_from(["", "a", "ab", "b"]), st.sampled_from([None, *"uvwxyz"])),
        min_size=1,
        max_size=80,
    ),
    st.none() | st.integers(1, 30),
    st.integers(1, 9),
)
def test_every_plan_keeps_its_promises(samples, batch_size, world_size):
    lengths, teachers, groups = zip(*samples, strict=True)
    metadata = table(lengths, teachers, group=pa.array(groups, pa.string()), trained_tokens=[n // 2 for n in lengths])
    plan = Plan(metadata, 64, batch_size=batch_size, world_size=world_size, allow_overlong=True)
    seen, homes = [], {}
    for batch in plan:
        assert len(batch.rows) == world_size
        assert len({len(rows) for rows in batch.rows}) == 1
        assert all(any(map(len, step)) for step in zip(*batch.rows, strict=True))
        for rows in batch.rows:
            assert all(len(row) == 1 or sum(lengths[index] for index in row) <= 64 for row in rows)
            order = [teachers[index] for row in rows for index in row]
            assert order == sorted(order)
            assert all(map(len, rows)) or max(map(len, rows)) <= 1
        chosen = [index for rows in batch.rows for row in rows for index in row]
        assert batch.trained_tokens == sum(lengths[index] // 2 for index in chosen)
        assert batch.tokens == sum(lengths[index] for index in chosen)
        assert len(chosen) <= (batch_size or 80) or len({groups[index] or index for index in chosen}) == 1
        assert all(homes.setdefault(groups[index], batch.index) == batch.index for index in chosen if groups[index])
        seen += chosen
    assert sorted(seen) == list(range(len(samples)))


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from("ab"), st.sampled_from([None, 1, 9, 30, 70])), min_size=1),
    st.integers(1, 5),
)
def test_a_row_holds_each_prompt_once_within_the_capacity(samples, world_size):
    completions, teachers, prompts = zip(*samples, strict=True)
    lengths = [(prompt or 3) + completion for prompt, completion in zip(prompts, completions, strict=True)]
    metadata = table(lengths, teachers, group=pa.array(prompts, pa.int64()), trained_tokens=completions)
    (batch,) = Plan(metadata, 64, world_size=world_size, share_prompts=True, allow_overlong=True)
    assert sorted(index for rows in batch.rows for row in rows for index in row) == list(range(len(samples)))
    assert len({len(rows) for rows in batch.rows}) == 1 and batch.tokens == sum(lengths)
    assert len(batch.samples()) == len(samples)
    for rows in batch.rows:
        assert list(order := [teachers[index] for row in rows for index in row]) == sorted(order)
        for row in rows:
            once = sum({prompts[index] or 0 for index in row})
            assert len(row) == 1 or once + sum(lengths[index] - (prompts[index] or 0) for index in row) <= 64


@pytest.mark.parametrize("columns", [{"trained_tokens": [10] * 128}, {"prompt_length": [100] * 128}])
def test_groups_that_share_prompts_stay_in_one_row_of_one_rank(columns):
    metadata = table([110] * 128, group=list(range(16)) * 8, **columns)
    (batch,) = Plan(metadata, 2 * (100 + 8 * 10), world_size=4, share_prompts=True, attention_span=1 << 30)
    assert [[(len(row), len(set(row % 16))) for row in rows] for rows in batch.rows] == [[(16, 2)] * 2] * 4
    assert batch.costs == [4 * 180] * 4


@given(
    st.lists(st.tuples(st.integers(2, 300), st.sampled_from("ab"), st.sampled_from([None, *"uvwxyz"])), min_size=1),
    st.integers(1, 4),
    st.fixed_dictionaries(dict.fromkeys(["padded", "whole_groups", "share_prompts"], st.booleans())),
    st.sampled_from([None, 100]),
)
def test_each_micro_batch_is_one_forward_pass(samples, world_size, options, split_length):
    lengths, teachers, groups = zip(*samples, strict=True)
    metadata = table(lengths, teachers, group=pa.array(groups, pa.string()))
    (batch,) = Plan(metadata, 512, world_size=world_size, split_length=split_length, **options)
    assert len({len(rows) for rows in batch.rows}) == 1
    micro_batches = [row.tolist() for rows in batch.rows for row in rows if len(row)]
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(samples)))
    for indices in micro_batches:
        own, names = [lengths[index] for index in indices], [groups[index] or index for index in indices]
        if options["whole_groups"]:
            assert all(names.count(name) == groups.count(name) for name in names if isinstance(name, str))
        elif split_length:
            assert min(own) > split_length or max(own) <= split_length
        if options["padded"]:
            computed = len(own) * max(own)
        else:  # each prompt is one token
            computed = sum(own) - options["share_prompts"] * (len(names) - len(set(names)))
        assert computed <= 512 or (options["whole_groups"] and len(set(names)) == 1)


@pytest.mark.parametrize("world_size", [1, 8])
def test_padded_micro_batches_are_few_and_hold_little_padding(world_size):
    lengths = np.random.default_rng(0).lognormal(6, 0.8, 2000).clip(1, 8192).astype(int)
    (batch,) = Plan(table(lengths), 8192, world_size=world_size, padded=True)
    computed = [len(row) * lengths[row].max(initial=0) for rows in batch.rows for row in rows]
    assert sum(computed) < 1.2 * lengths.sum() and len(computed) < 1.5 * lengths.sum() / 8192


def test_a_lone_group_still_keeps_all_ranks_busy():
    metadata = table([110] * 8, group=["g"] * 8, trained_tokens=[100] * 8)
    (batch,) = Plan(metadata, 4096, world_size=4, share_prompts=True)
    assert [len(batch.samples(rank)) for rank in range(4)] == [2] * 4


def test_a_plan_follows_the_seed_and_not_the_order_in_which_writers_finished():
    random = np.random.default_rng(0)
    metadata = table(random.integers(1, 50, 200), random.choice(list("ab"), 200), group=random.integers(0, 70, 200))
    options = {"batch_size": 32, "world_size": 3}
    expected = layout(Plan(metadata, 100, **options))
    assert layout(Plan(metadata.take(random.permutation(200)), 100, **options)) == expected
    assert layout(Plan(metadata, 100, seed=1, **options)) != expected


def test_the_shuffle_is_global_and_can_be_turned_off():
    metadata = table([5] * 1000, group=["g"] * 1000)
    first = Plan(metadata, 500, batch_size=100, keep_groups=False)[0].rows[0][0]
    assert len(set(first // 100)) == 10
    plan = Plan(metadata, 500, batch_size=100, keep_groups=False, seed=None)
    assert plan.samples(1, 3).equals(metadata.slice(100, 200))


@pytest.mark.parametrize("count", [64, 1000, 50_000])
def test_ranks_are_balanced_by_a_cost_that_counts_attention(count):
    random = np.random.default_rng(0)
    lengths = random.lognormal(8, 0.7, count).clip(1, 32768).astype(int)
    (batch,) = Plan(table(lengths, random.choice(list("abc"), count)), 32768, world_size=8, attention_span=4096)
    costs = [sum(4096 * n + n * n for n in lengths[np.concatenate(rows)]) for rows in batch.rows]
    assert max(costs) < 1.02 * np.mean(costs)
    assert 8 * len(batch.rows[0]) <= 1.005 * lengths.sum() / 32768 + 16


def test_one_huge_sample_of_the_last_teacher_is_still_balanced():
    (batch,) = Plan(table([10] * 300 + [2900], "a" * 300 + "b"), 4096, world_size=2, attention_span=1 << 30)
    assert batch.costs == [2950, 2950]


def test_teacher_sets_share_rows_where_they_meet():
    (batch,) = Plan(table([10] * 26, "zyxwvutsrqponmlkjihgfedcba"), 100)
    assert [len(row) for row in batch.rows[0]] == [10, 10, 6]


def test_ranks_meet_each_teacher_at_the_same_time():
    teachers = np.random.default_rng(0).permutation(list("ab" * 40))
    (batch,) = Plan(table([10] * 80, teachers), 50, world_size=4)
    for rows in batch.rows:
        assert [(name, len(list(run))) for name, run in groupby(teachers[np.concatenate(rows)])] == [
            ("a", 10),
            ("b", 10),
        ]


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        (table([3, 11]), {}, "'s1' has 11 tokens"),
        (table([3, 0]), {}, "at least 1"),
        (table([3, None]), {}, "'length'"),
        (pa.table({"id": ["a", "b", "a"], "length": [1, 2, 3]}), {}, "the id 'a'"),
        (table([3]), {"batch_size": 0}, "batch_size"),
        (table([3]), {"world_size": 0}, "world_size"),
        (table([3]), {"seed": -1}, "seed"),
        (table([3]), {"share_prompts": True, "keep_groups": False}, "keep_groups"),
        (table([3], prompt_length=["1"]), {"share_prompts": True}, "prompt_length"),
    ],
)
def test_bad_input_is_refused(metadata, options, message):
    with pytest.raises(ValueError, match=message):
        Plan(metadata, 10, **options)


@pytest.mark.parametrize("capacity", [4096, 16884, 32768])
@pytest.mark.parametrize(
    ("teachers", "interleaved", "ranks"), [(1, 1, 8), (1, 1, 16), (4, 1, 8), (12, 12, 8), (12, 6, 8)]
)
def test_ranks_that_go_in_step_wait_little_and_load_each_head_once(capacity, teachers, interleaved, ranks):
    random = np.random.default_rng(0)
    lengths, names = 500 + random.integers(4096, 16385, 512), random.choice(list("abcdefghijkl"[:teachers]), 512)
    options = {"world_size": ranks, "allow_overlong": True, "interleaved_sets": interleaved}
    (batch,) = Plan(table(lengths, names), capacity, **options)
    costs = np.array([[sum(n + n * n / 24576 for n in lengths[row]) for row in rows] for rows in batch.rows])
    assert costs.max(0).sum() <= 1.05 * costs.sum(1).mean()
    for rows in batch.rows:
        rounds = plan_rounds([[frozenset(names[index]) for index in row] for row in rows], slots=interleaved)
        assert sum(len(round.load) for own in rounds for round in own) <= teachers
