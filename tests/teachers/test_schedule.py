from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.data.micro_batches import Cutter
from posttrain.teachers.schedule import choose_resident, plan_rounds

names = st.sampled_from("abcdefg")
limits = {"max_tokens": st.integers(1, 30), "slots": st.integers(1, 4)}


def samples_of(max_heads):
    return st.lists(st.tuples(st.frozensets(names, min_size=1, max_size=max_heads), st.integers(1, 12)), max_size=30)


def schedule(samples, max_tokens, slots, resident=frozenset()):
    sets = np.unique(["".join(sorted(heads)) for heads, _ in samples], return_inverse=True)[1]
    groups = Cutter(np.array([length for _, length in samples], np.int64), max_tokens, sets=sets).micro_batches()
    return groups, plan_rounds([[samples[index][0] for index in group] for group in groups], slots, resident)


@settings(max_examples=200)
@given(samples=samples_of(5), resident=st.frozensets(names, max_size=2), **limits)
def test_every_pair_once_within_the_slots(samples, resident, max_tokens, slots):
    groups, plans = schedule(samples, max_tokens, slots, resident)
    scored, visits, held = Counter(), Counter(), set()
    for group, rounds in zip(groups, plans, strict=True):
        assert len(group) == 1 or sum(samples[index][1] for index in group) <= max_tokens
        for each in rounds:
            assert not set(each.load) & (held | resident)
            held |= set(each.load)
            assert len(held) <= slots
            assert {head for _, head in each.pairs} <= held | resident
            scored.update((group[sample], head) for sample, head in each.pairs)
            visits.update({group[sample] for sample, _ in each.pairs})
            assert set(each.drop) <= held
            held -= set(each.drop)
    assert not held
    assert scored == Counter((index, head) for index, (heads, _) in enumerate(samples) for head in heads)
    assert all(visits[index] == 1 for index, (heads, _) in enumerate(samples) if len(heads - resident) <= slots)


@settings(max_examples=200)
@given(samples=samples_of(1), **limits)
def test_with_one_teacher_a_sample_each_head_loads_once(samples, max_tokens, slots):
    _, plans = schedule(samples, max_tokens, slots)
    loads = [head for rounds in plans for each in rounds for head in each.load]
    assert sorted(loads) == sorted({head for heads, _ in samples for head in heads})


def test_cycling_starts_each_micro_batch_with_the_head_that_is_there():
    _, plans = schedule([(frozenset("abc"), 1)] * 4, max_tokens=1, slots=1)
    assert [sum(len(each.load) for each in rounds) for rounds in plans] == [3, 2, 2, 2]


@given(st.dictionaries(names, st.integers(1, 20)), st.integers(0, 80), st.integers(0, 30))
def test_residents_fit_and_leave_the_window(sizes, budget, window):
    resident = choose_resident(sizes, budget, window)
    if sum(sizes.values()) <= budget:
        assert resident == set(sizes)
    else:
        assert sum(sizes[name] for name in resident) <= max(budget - window, 0)
