"""Bin packing on the histogram of lengths: a row's pattern is found once, and used as often as the counts allow."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]

_GOOD_ENOUGH = 1.002  # times the lower bound on rows
_PAIRS_TRIED = 48
_MOST_SIZES = 1 << 15
_SIZE_BITS = 12
# A bucket's padding may reach this share of its tokens, and a few more: a pass costs more than so few tokens do.
_PADDING_SHARE = 0.2
_FREE_PADDING = 64


def pack(lengths: ArrayLike, capacity: int) -> Integers:
    """The row that each sample goes into. Rows are numbered from 0, none is empty, and none exceeds `capacity`."""
    check_count("capacity", capacity)
    sizes = np.asarray(lengths)
    if sizes.ndim != 1 or (sizes.size and sizes.dtype.kind not in "iu"):
        raise ValueError(f"lengths must be a list of integers, got {sizes.dtype} of shape {list(sizes.shape)}")
    rows = np.zeros(len(sizes), np.int64)
    if not len(sizes):
        return rows
    if sizes.min() < 0:
        raise ValueError(f"sample {sizes.argmin()} has a negative length, {sizes.min()}")
    if sizes.max() > capacity:
        raise ValueError(f"sample {sizes.argmax()} has {sizes.max()} tokens, more than the capacity of {capacity}")
    sizes, capacity = sizes.astype(np.int64), int(capacity)
    fewest = -(-int(sizes.sum()) // capacity)
    if fewest <= 1:
        return rows

    order = stable_order(sizes)[np.count_nonzero(sizes == 0) :]
    histogram = _histogram(sizes[order], capacity)
    count, entries = _fill_rows(dict(histogram), capacity, close_gaps=False)
    if count > fewest * _GOOD_ENOUGH:
        count, entries = min((count, entries), _fill_rows(histogram, capacity, close_gaps=True))
    table = np.array(entries).reshape(-1, 4)
    _, per_row, first_row, repeats = table[stable_order(table[:, 0])].T
    taken = per_row * repeats
    rows[order] = first_row.repeat(taken) + positions(taken) // per_row.repeat(taken)
    return rows


def bucket(widths: Integers, counts: Integers, sizes: Integers, capacity: int) -> Integers:
    """The padded micro-batch of each bundle, which is `counts` samples of up to `widths` tokens, and `sizes` in all.

    Longest first, each micro-batch is as large as its padding allows. Taken alone, it stays one micro-batch.
    """
    labels, order = np.zeros(len(widths), np.int64), np.argsort(-widths, kind="stable")
    label, width, padded, real = -1, 0, 0, 0
    for index, longest, count, size in np.stack([order, widths[order], counts[order], sizes[order]], 1).tolist():
        padded, real = padded + width * count, real + size
        if label < 0 or padded > min(capacity, real * (1 + _PADDING_SHARE) + _FREE_PADDING):
            label, width, padded, real = label + 1, longest, longest * count, size
        labels[index] = label
    return labels


def runs_within(sizes: Iterable[int], limit: int) -> list[list[int]]:
    """Consecutive runs of numbers whose sizes keep within `limit`. A larger item is alone in its run."""
    runs: list[list[int]] = []
    room = 0
    for index, size in enumerate(sizes):
        if size > room or not runs:
            runs.append([])
            room = limit
        runs[-1].append(index)
        room -= size
    return runs


def positions(lengths: ArrayLike) -> Integers:
    """0, 1, 2, ... restarting for each length."""
    lengths = np.asarray(lengths, np.int64)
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
        # The work grows with the number of sizes. Rounding them up to a few bits wastes at most 0.05% of a row.
        step = 1 << np.maximum(np.frexp(ascending)[1].astype(np.int64) - _SIZE_BITS, 0)
        sizes, counts = np.unique(np.minimum(-(-ascending // step) * step, capacity), return_counts=True)
    return dict(zip(sizes.tolist(), counts.tolist(), strict=True))


def _fill_rows(left: dict[int, int], capacity: int, close_gaps: bool) -> tuple[int, list[int]]:
    """First fit decreasing. The number of rows, and a flat list of (size, samples in a row, first row, rows)."""
    sizes, rows = list(left), 0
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
            entries += size, taken, rows, repeats
            left[size] -= taken * repeats
            if not left[size]:
                del sizes[bisect_left(sizes, size)]
        rows += repeats
    return rows, entries


def _without_gap(pattern: dict[int, int], room: int, sizes: list[int], left: dict[int, int]) -> dict[int, int]:
    """The pattern with its shortest one or two samples traded for a pair that fills the row, if there is one."""
    kept, trades = pattern, []
    for _ in range(min(2, sum(pattern.values()) - 1)):
        kept = dict(kept)
        size, taken = kept.popitem()
        if taken > 1:
            kept[size] = taken - 1
        room += size
        trades.append((kept, room))
    # Two for two comes first, and even pairs first: both leave the short samples to fill later rows.
    for kept, room in reversed(trades):
        middle = bisect_left(sizes, (room + 1) // 2)
        for long in sizes[middle : middle + _PAIRS_TRIED]:
            short = room - long
            if left.get(short, 0) > kept.get(short, 0) + (short == long) and left[long] > kept.get(long, 0):
                kept[long] = kept.get(long, 0) + 1
                kept[short] = kept.get(short, 0) + 1
                return kept
    return pattern
