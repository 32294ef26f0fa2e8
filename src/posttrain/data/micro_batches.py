"""Cuts samples into micro-batches of one forward pass each. It sees lengths, never a token.

Samples that belong together first become a bundle. Bundles are then packed end to end, or sorted into padded buckets.
"""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from posttrain.data.packing import Integers, pack, stable_order

UNRELATED = -1

# A bucket's padding may reach this share of its tokens, and a few more: a pass costs more than so few tokens do.
_PADDING_SHARE = 0.2
_FREE_PADDING = 64


class Bundles(NamedTuple):
    samples: list[list[int]]  # of each bundle
    repeated: Integers  # for each sample, how many of its tokens another sample of its bundle computes


def bundle_prefixes(lengths: Integers, shared: Sequence[int], capacity: float, target: float = math.inf) -> Bundles:
    """Bundles that compute at most `capacity` tokens, and at most `target` where that repeats little of a prefix.

    Sample i has `shared[i]` tokens in common with sample i - 1, or is `UNRELATED` to it, which describes a tree. From
    the leaves to the root, the branches of each fork are packed together. So a fork that fits is never cut.
    """
    # A bundle goes by its first sample. When it joins another, that sample no longer computes the prefix.
    samples = [[sample] for sample in range(len(lengths))]
    tokens, repeated = lengths.tolist(), [0] * len(lengths)

    def join(branches: list[int], prefix: int) -> list[int]:
        room = min(capacity - prefix, max(target - prefix, prefix))
        if room <= 0:
            return branches
        sizes = [tokens[branch] - prefix or 1 for branch in branches]
        parts = [0] * len(sizes) if sum(sizes) <= room else pack(np.minimum(sizes, room), int(room)).tolist()
        firsts: dict[int, int] = {}
        for branch, part in zip(branches, parts, strict=True):
            if (first := firsts.setdefault(part, branch)) != branch:
                tokens[first] += tokens[branch] - prefix
                samples[first] += samples[branch]
                repeated[branch] = prefix
        return [firsts[part] for part in range(len(firsts))]

    forks: list[tuple[int, list[int]]] = [(UNRELATED, [])]  # the open ones: the prefix's length, and the branches
    for sample, with_next in zip(range(len(lengths)), [*shared[1:], UNRELATED], strict=False):
        branches = [sample]
        while forks[-1][0] > with_next:
            prefix, earlier = forks.pop()
            branches = join(earlier + branches, prefix)
        if forks[-1][0] < with_next:
            forks.append((with_next, []))
        forks[-1][1].extend(branches)
    return Bundles([samples[first] for first in forks[0][1]], np.array(repeated, np.int64))


class Cutter:
    """A micro-batch computes at most `capacity` tokens, padding included, unless it is a single bundle.

    Without `bundles`, each sample is one. Samples with the same label in `sets` are consecutive, and a bundle has the
    label of its first sample. Bundles with a sample over `split_length` share no micro-batch with the others.
    """

    def __init__(
        self,
        lengths: Integers,
        capacity: int,
        *,
        bundles: Bundles | None = None,
        sets: Integers | None = None,
        padded: bool = False,
        split_length: int | None = None,
    ) -> None:
        self._capacity, self._bundles, self._padded, self._split_length = capacity, bundles, padded, split_length
        # For each bundle: the tokens that it computes, its label, its longest sample and its number of samples.
        self.sizes = self._widths = lengths
        self.sets = np.zeros_like(lengths) if sets is None else sets
        self._counts = np.ones_like(lengths)
        if bundles is not None:
            self._counts = np.array([len(samples) for samples in bundles.samples])
            self._order, self._starts = self.samples(np.arange(len(self._counts))), self._counts.cumsum() - self._counts
            self.sizes = self.per_bundle(lengths - bundles.repeated)
            self._widths = self.per_bundle(lengths, np.maximum)
            self.sets = self.sets[self._order[self._starts]]

    def micro_batches(self) -> list[Integers]:
        """The samples of each."""
        order, bounds = self.cut(np.arange(len(self.sizes)))
        return [self.samples(order[start:end]) for start, end in pairwise(bounds)]

    def cut(self, chosen: Integers) -> tuple[Integers, Integers]:
        """The chosen bundles in training order, and where in it each micro-batch starts and the last one ends."""
        chosen = chosen[stable_order(self.sets[chosen])]
        labels = self._bucket(chosen) if self._padded else self._pack(chosen)
        if self._split_length:
            is_long = self._widths[chosen] > self._split_length
            labels = np.unique(2 * labels + is_long, return_inverse=True)[1]
        return chosen[stable_order(labels)], np.append(0, np.bincount(labels).cumsum())

    def samples(self, chosen: Integers) -> Integers:
        """Those of the chosen bundles."""
        if self._bundles is None:
            return chosen
        return np.fromiter(chain.from_iterable(self._bundles.samples[bundle] for bundle in chosen.tolist()), np.int64)

    def per_bundle(self, values: Integers, reduction: np.ufunc = np.add) -> Integers:
        """From a value for each sample."""
        return values if self._bundles is None else reduction.reduceat(values[self._order], self._starts)

    def _pack(self, chosen: Integers) -> Integers:
        """Each bundle's micro-batch. A set's last micro-batch is filled up from the next set."""
        sizes = np.minimum(self.sizes[chosen], self._capacity)  # an overlong bundle fills a micro-batch
        labels, last, used = np.zeros_like(chosen), 0, 0
        for start, end in pairwise([0, *np.flatnonzero(np.diff(self.sets[chosen])) + 1, len(chosen)]):
            # The open micro-batch is packed as one more bundle. It comes first, and the emptiest of the others last.
            items = np.append(sizes[start:end], used)
            packed = pack(items, self._capacity)
            fills = np.bincount(packed, items).astype(np.int64)
            order = np.lexsort((-fills, np.arange(len(fills)) != packed[-1]))
            labels[start:end] = last + order.argsort()[packed[:-1]]
            last, used = last + len(fills) - 1, fills[order[-1]]
        return labels

    def _bucket(self, chosen: Integers) -> Integers:
        """Each bundle's micro-batch: within a set the longest first, and as many together as the padding allows."""
        order = np.lexsort((-self._widths[chosen], self.sets[chosen]))
        table = np.stack([column[chosen[order]] for column in (self.sets, self._widths, self._counts, self.sizes)], 1)
        labels, label, open_set = np.zeros_like(chosen), -1, None
        width = padded = real = 0
        for index, (own_set, longest, count, size) in zip(order.tolist(), table.tolist(), strict=True):
            padded, real = padded + width * count, real + size
            if own_set != open_set or padded > min(self._capacity, real * (1 + _PADDING_SHARE) + _FREE_PADDING):
                label, open_set, width = label + 1, own_set, longest
                padded, real = longest * count, size
            labels[index] = label
        return labels
