"""Bin packing on the histogram of lengths: a bin's pattern is found once, and used as often as the counts allow."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]

_GOOD_ENOUGH = 1.002  # times the lower bound on bins
_PAIRS_TRIED = 48
_MOST_SIZES = 1 << 15
_SIZE_BITS = 12


def pack(lengths: ArrayLike, capacity: int) -> Integers:
    """The bin that each sample goes into. Bins are numbered from 0, none is empty, and none exceeds `capacity`."""
    check_count("capacity", capacity)
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a list of integers, got {sizes.dtype} of shape {list(sizes.shape)}")
    bins = np.zeros(len(sizes), np.int64)
    if not len(sizes):
        return bins
    if sizes.min() < 0:
        raise ValueError(f"sample {sizes.argmin()} has a negative length, {sizes.min()}")
    if sizes.max() > capacity:
        raise ValueError(f"sample {sizes.argmax()} has {sizes.max()} tokens, more than the capacity of {capacity}")
    sizes, capacity = sizes.astype(np.int64), int(capacity)
    fewest = -(-int(sizes.sum()) // capacity)
    if fewest <= 1:
        return bins

    order = stable_order(sizes)[np.count_nonzero(sizes == 0) :]
    histogram = _histogram(sizes[order], capacity)
    count, entries = _fill_bins(dict(histogram), capacity, close_gaps=False)
    if count > fewest * _GOOD_ENOUGH:
        count, entries = min((count, entries), _fill_bins(histogram, capacity, close_gaps=True))
    table = np.array(entries).reshape(-1, 4)
    _, per_bin, first_bin, repeats = table[stable_order(table[:, 0])].T
    taken = per_bin * repeats
    bins[order] = first_bin.repeat(taken) + positions(taken) // per_bin.repeat(taken)
    return bins


def runs_within(sizes: ArrayLike, limit: int) -> list[range]:
    """Consecutive runs of indices whose sizes keep within `limit`. A larger item is alone in its run."""
    starts, bounds = np.append(0, np.asarray(sizes, np.int64).cumsum()), [0]
    while (first := bounds[-1]) < len(starts) - 1:
        bounds.append(max(first + 1, int(starts.searchsorted(starts[first] + limit, side="right")) - 1))
    return [range(first, end) for first, end in pairwise(bounds)]


def positions(lengths: Integers) -> Integers:
    """0, 1, 2, ... restarting for each length."""
    result = (lengths - lengths.cumsum()).repeat(lengths)
    result += np.arange(len(result))
    return result


def stable_order(keys: Integers) -> Integers:
    """A stable argsort of non-negative keys. numpy sorts keys of up to 16 bits in linear time."""
    return keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")


def members(labels: Integers, count: int = 0) -> list[Integers]:
    """The indices that have label 0, those that have label 1, and so on: at least `count` arrays."""
    order, ends = stable_order(labels), np.bincount(labels, minlength=count).cumsum().tolist()
    return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def _histogram(ascending: Integers, capacity: int) -> dict[int, int]:
    sizes, counts = np.unique(ascending, return_counts=True)
    if len(sizes) > _MOST_SIZES:
        # The work grows with the number of sizes. Rounding them up to a few bits wastes at most 0.05% of a bin.
        step = 1 << np.maximum(np.frexp(ascending)[1].astype(np.int64) - _SIZE_BITS, 0)
        sizes, counts = np.unique(np.minimum(-(-ascending // step) * step, capacity), return_counts=True)
    return dict(zip(sizes.tolist(), counts.tolist(), strict=True))


def _fill_bins(left: dict[int, int], capacity: int, close_gaps: bool) -> tuple[int, list[int]]:
    """First fit decreasing. The number of bins, and a flat list of (size, samples in a bin, first bin, bins)."""
    sizes, bins = list(left), 0
    entries: list[int] = []
    while sizes:
        pattern, room, top = {}, capacity, len(sizes)
        while top := bisect_right(sizes, room, 0, top):
            top -= 1
            size = sizes[top]
            pattern[size] = taken = min(left[size], room // size)
            room -= size * taken
        if room and close_gaps:
            pattern = _without_gap(pattern, room, sizes, left)
        repeats = min([left[size] // taken for size, taken in pattern.items()])
        for size, taken in pattern.items():
            entries += size, taken, bins, repeats
            left[size] -= taken * repeats
            if not left[size]:
                del sizes[bisect_left(sizes, size)]
        bins += repeats
    return bins, entries


def _without_gap(pattern: dict[int, int], room: int, sizes: list[int], left: dict[int, int]) -> dict[int, int]:
    """The pattern with its shortest one or two samples traded for a pair that fills the bin, if there is one."""
    kept, trades = pattern, []
    for _ in range(min(2, sum(pattern.values()) - 1)):
        kept = dict(kept)
        size, taken = kept.popitem()
        if taken > 1:
            kept[size] = taken - 1
        room += size
        trades.append((kept, room))
    # Two for two comes first, and even pairs first: both leave the short samples to fill later bins.
    for kept, room in reversed(trades):
        middle = bisect_left(sizes, (room + 1) // 2)
        for long in sizes[middle : middle + _PAIRS_TRIED]:
            short = room - long
            if left.get(short, 0) > kept.get(short, 0) + (short == long) and left[long] > kept.get(long, 0):
                kept[long] = kept.get(long, 0) + 1
                kept[short] = kept.get(short, 0) + 1
                return kept
    return pattern
