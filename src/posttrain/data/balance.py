"""Shares samples among ranks so that their costs are even, in all and in each micro-batch."""

from heapq import heapreplace

import numpy as np

from posttrain.data.packing import Integers

_EVEN = 1.002  # the heaviest rank over the mean
_EVEN_ENOUGH = 1.01
_TRADES_PER_RANK = 4


def balance(costs: Integers, labels: Integers, ranks: int) -> Integers:
    """The rank of each sample. Each label is spread evenly too, unless that leaves the totals uneven."""
    if ranks == 1:
        return np.zeros(len(costs), np.int64)
    orders = [np.argsort(-costs, kind="stable")]
    if labels.min() < labels.max():
        orders.insert(0, orders[0][labels[orders[0]].argsort(kind="stable")])
    for order in orders:
        owners = _deal(costs, order, ranks)
        loads = np.bincount(owners, costs, ranks).astype(np.int64)
        for _ in range(_TRADES_PER_RANK * ranks):
            if loads.max() <= _EVEN * loads.mean() or not _trade(costs, owners, loads):
                break
        if loads.max() <= _EVEN_ENOUGH * loads.mean():
            break
    return owners


def waiting(layout: list[list[Integers]], costs: Integers) -> float:
    """The time of ranks that go through their rows in step, over the mean rank's work."""
    table = np.array([_row_costs(rows, costs) for rows in layout])
    return float(table.max(0).sum() / table.sum(1).mean())


def in_cost_order(rows: list[Integers], costs: Integers, labels: Integers) -> list[Integers]:
    """Sorts the rows within each label, downwards and upwards in turn. Rows in which labels meet keep their place."""
    filled = [row for row in rows if len(row)]
    first, last = (labels[[row[end] for row in filled]] for end in (0, -1))
    signs = np.where(np.unique(first, return_inverse=True)[1] % 2, 1, -1)
    order = np.lexsort((signs * _row_costs(filled, costs), last, first))
    return [filled[index] for index in order] + rows[len(filled) :]


def deal_rows(rows: list[Integers], costs: Integers, labels: Integers, ranks: int) -> list[list[Integers]]:
    """Neighbouring rows go to the ranks together, each to the free rank with least work, in all and of its label."""
    layout: list[list[Integers]] = [[] for _ in range(ranks)]
    row_costs, loads = _row_costs(rows, costs), np.zeros((labels.max() + 1, ranks), np.int64)
    totals = np.zeros(ranks, np.int64)
    for start in range(0, len(rows), ranks):
        free = list(range(ranks))
        for index in start + np.argsort(-row_costs[start : start + ranks], kind="stable"):
            load = loads[labels[rows[index]].max(initial=0)]
            rank = free.pop(int((load + totals)[free].argmin()))
            load[rank] += row_costs[index]
            totals[rank] += row_costs[index]
            layout[rank].append(rows[index])
    return layout


def _row_costs(rows: list[Integers], costs: Integers) -> Integers:
    ends = np.cumsum([0, *map(len, rows)])
    return np.diff(np.append(0, costs[np.concatenate([ends[:0], *rows])].cumsum())[ends])


def _deal(costs: Integers, order: Integers, ranks: int) -> Integers:
    """Each sample in turn goes to the lightest rank. The heap holds load * ranks + rank: plain integers are quick."""
    heap, owners = list(range(ranks)), np.empty(len(costs), np.int64)
    owners[order] = [heapreplace(heap, heap[0] + cost) % ranks for cost in (costs[order] * ranks).tolist()]
    return owners


def _trade(costs: Integers, owners: Integers, loads: Integers) -> bool:
    """Make the swap or move that lightens the heaviest rank most, in place. False if there is none."""
    heavy = loads.argmax()
    own = np.flatnonzero(owners == heavy)
    own = own[costs[own].argsort(kind="stable")]
    # What it may take in return: any sample, or nothing from the lightest rank.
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
