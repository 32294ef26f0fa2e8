import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.data import pack


def first_fit_decreasing(lengths, capacity):
    rows = []
    for length in sorted(lengths, reverse=True):
        row = next((row for row, used in enumerate(rows) if used + length <= capacity), None)
        if row is None:
            rows.append(length)
        else:
            rows[row] += length
    return len(rows)


@given(st.integers(1, 200).flatmap(lambda top: st.tuples(st.lists(st.integers(0, top), max_size=150), st.just(top))))
def test_rows_fit_and_are_no_more_than_first_fit_decreasing_needs(case):
    lengths, capacity = case
    rows = pack(lengths, capacity)
    assert len(rows) == len(lengths)
    assert np.bincount(rows).all()
    assert (np.bincount(rows, lengths) <= capacity).all()
    assert len(set(rows)) <= first_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize(
    ("draw", "capacity"),
    [
        (lambda random, count: random.lognormal(6, 1, count), 4096),
        (lambda random, count: random.uniform(200, 2048, count), 4096),  # first fit decreasing alone misses this one
        (lambda random, count: random.uniform(1, 400_000, count), 1 << 20),  # so many sizes that they are rounded
    ],
)
def test_rows_are_within_half_a_percent_of_the_lower_bound(draw, capacity):
    lengths = draw(np.random.default_rng(0), 50_000).clip(1, capacity).astype(np.int32)
    used = np.bincount(pack(lengths, capacity), lengths)
    assert used.max() <= capacity
    assert len(used) <= 1.005 * used.sum() / capacity


def test_narrow_integers_do_not_overflow():
    assert np.bincount(pack(np.full(9, 200, np.uint8), 600)).tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("lengths", "capacity", "message"),
    [
        ([3, 9, 2], 8, "sample 1 has 9 tokens"),
        ([3, -1], 8, "negative"),
        ([1.5], 8, "integers"),
        ([[1]], 8, "integers"),
        ([1], 0, "capacity"),
        ([1], 2.5, "capacity"),
    ],
)
def test_bad_input_is_refused(lengths, capacity, message):
    with pytest.raises(ValueError, match=message):
        pack(lengths, capacity)
