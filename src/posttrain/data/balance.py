"""Distributes a mini-batch among ranks so that their costs are even, in all and in each micro-batch."""

from heapq import heapreplace
from itertools import pairwise

import numpy as np

from posttrain.data.micro_batches import Cutter
from posttrain.data.packing import Integers, members

_EVEN = 1.002  # the heaviest rank over the mean
_EVEN_ENOUGH = 1.01
_LITTLE_WAITING = 1.02
_TRADES_PER_RANK = 4

Layout = list[list[Integers]]  # [rank][micro-batch]: bundles


def distribute(cutter: Cutter, costs: Integers, ranks: int, interleaved_sets: int) -> Layout:
    """As many micro-batches for each rank, given each bundle's cost.

    Ranks that share a sharded model go through their i-th micro-batches together, so a step lasts as long as the sum
    of the costliest ones. Balancing the ranks first suits few micro-batches, and cutting first suits many.
    """
    families = cutter.sets // interleaved_sets

    def cut(shares: list[Integers], multiple: int) -> Layout:
        cuts = [cutter.cut(share) for share in shares]
        count = -(-max(len(bounds) - 1 for _, bounds in cuts) // multiple) * multiple
        layout = [_spread(order, cutter.sizes[order], bounds, count) for order, bounds in cuts]
        return layout if ranks == 1 else [_in_cost_order(own, costs, families) for own in layout]

    layout = cut(members(_balance(costs, cutter.sets, ranks), ranks), 1)
    if ranks > 1 and _waiting(layout, costs) > _LITTLE_WAITING:
        (micro_batches,) = cut([np.arange(len(costs))], ranks)
        other = _assign_micro_batches(micro_batches, costs, cutter.sets, ranks)
        if _waiting([[np.concatenate(own)] for own in other], costs) < _LITTLE_WAITING:  # the totals stay even
            return min(layout, other, key=lambda candidate: _waiting(candidate, costs))
    return layout


def _spread(order: Integers, sizes: Integers, bounds: Integers, count: int) -> list[Integers]:
    """Exactly `count` micro-batches: the fullest are cut in two, and empty ones follow once none holds two bundles."""
    tokens = np.append(0, sizes.cumsum())
    while len(bounds) <= min(count, len(order)):
        fullest = (np.diff(tokens[bounds]) * (np.diff(bounds) > 1)).argmax()
        low, high = bounds[fullest : fullest + 2]
        middle = low + 1 + np.abs(2 * tokens[low + 1 : high] - tokens[low] - tokens[high]).argmin()
        bounds = np.insert(bounds, fullest + 1, middle)
    edges = bounds.tolist() + [len(order)] * (count + 1 - len(bounds))
    return [order[low:high] for low, high in pairwise(edges)]


def _waiting(layout: Layout, costs: Integers) -> float:
    """The time of ranks that go through their micro-batches in step, over the mean rank's work."""
    table = np.array([_totals(own, costs) for own in layout])
    return float(table.max(0).sum() / table.sum(1).mean())


def _in_cost_order(micro_batches: list[Integers], costs: Integers, labels: Integers) -> list[Integers]:
    """Sorted within each label, down and up in turn, so that neighbours match. Where labels meet, nothing moves."""
    filled = [bundles for bundles in micro_batches if len(bundles)]
    first, last = (labels[[bundles[end] for bundles in filled]] for end in (0, -1))
    signs = np.where(np.unique(first, return_inverse=True)[1] % 2, 1, -1)
    order = np.lexsort((signs * _totals(filled, costs), last, first))
    return [filled[index] for index in order] + micro_batches[len(filled) :]


def _assign_micro_batches(micro_batches: list[Integers], costs: Integers, labels: Integers, ranks: int) -> Layout:
    """Neighbours go to the ranks together, each to the free rank with least work, in all and of its label."""
    layout: Layout = [[] for _ in range(ranks)]
    work, loads = _totals(micro_batches, costs), np.zeros((labels.max() + 1, ranks), np.int64)
    totals = np.zeros(ranks, np.int64)
    for start in range(0, len(micro_batches), ranks):
        free = list(range(ranks))
        for index in start + np.argsort(-work[start : start + ranks], kind="stable"):
            load = loads[labels[micro_batches[index]].max(initial=0)]
            rank = free.pop(int((load + totals)[free].argmin()))
            load[rank] += work[index]
            totals[rank] += work[index]
            layout[rank].append(micro_batches[index])
    return layout


def _totals(micro_batches: list[Integers], costs: Integers) -> Integers:
    ends = np.cumsum([0, *map(len, micro_batches)])
    return np.diff(np.append(0, costs[np.concatenate([ends[:0], *micro_batches])].cumsum())[ends])


def _balance(costs: Integers, labels: Integers, ranks: int) -> Integers:
    """The rank of each bundle. Each label is spread evenly too, unless that leaves the totals uneven."""
    if ranks == 1:
        return np.zeros(len(costs), np.int64)
    orders = [np.argsort(-costs, kind="stable")]
    if labels.min() < labels.max():
        orders.insert(0, orders[0][labels[orders[0]].argsort(kind="stable")])
    for order in orders:
        owners = _assign_greedily(costs, order, ranks)
        loads = np.bincount(owners, costs, ranks).astype(np.int64)
        for _ in range(_TRADES_PER_RANK * ranks):
            if loads.max() <= _EVEN * loads.mean() or not _trade(costs, owners, loads):
                break
        if loads.max() <= _EVEN_ENOUGH * loads.mean():
            break
    return owners


def _assign_greedily(costs: Integers, order: Integers, ranks: int) -> Integers:
    """Each bundle in turn goes to the lightest rank. The heap holds load * ranks + rank: plain integers are quick."""
    heap, owners = list(range(ranks)), np.empty(len(costs), np.int64)
    owners[order] = [heapreplace(heap, heap[0] + cost) % ranks for cost in (costs[order] * ranks).tolist()]
    return owners


def _trade(costs: Integers, owners: Integers, loads: Integers) -> bool:
    """Make the swap or move that lightens the heaviest rank most, in place. False if there is none."""
    heavy = loads.argmax()
    own = np.flatnonzero(owners == heavy)
    own = own[costs[own].argsort(kind="stable")]
    # What it may take in return: any bundle, or nothing from the lightest rank.
    offers, partners = np.append(costs, 0), np.append(owners, loads.argmin())
    gaps = loads[heavy] - loads[partners]
    above = costs[own].searchsorted(offers + gaps // 2)
    given = own[np.stack([above - 1, above]).clip(0, len(own) - 1)]
    shifts = costs[given] - offers
    gains = np.minimum(shifts, gaps - shifts)
    best = np.unravel_index(gains.argmax(), gains.shape)
    if gains[best] <= 0:
        return False
    offer, partner = best[1], partners[best[1]]
    owners[given[best]] = partner
    owners[offer : offer + 1] = heavy  # an empty slice when it takes nothing
    loads[heavy] -= shifts[best]
    loads[partner] += shifts[best]
    return True
