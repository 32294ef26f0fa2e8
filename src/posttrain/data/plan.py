"""Decides from metadata alone which rank trains which samples, together with which others, and when."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posttrain.data.balance import balance, deal_rows, in_cost_order, waiting
from posttrain.data.bundles import bundle_groups
from posttrain.data.packing import Integers, bucket, check_count, members, pack, stable_order

_LITTLE_WAITING = 1.02


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """The samples of one optimizer step. `tokens` and `trained_tokens` count all ranks."""

    index: int
    metadata: pa.Table  # the whole plan's
    rows: list[list[Integers]]  # [rank][micro-batch]: indices into `metadata`. Every rank has as many; some are empty.
    costs: list[int]  # [rank]
    tokens: int
    trained_tokens: int

    def samples(self, rank: int | None = None) -> pa.Table:
        """The metadata of one rank's samples in the order they train, or of all ranks' in turn."""
        ranks = self.rows if rank is None else [self.rows[rank]]
        return self.metadata.take(np.concatenate([row for rows in ranks for row in rows]))

    def micro_batches(self, rank: int = 0) -> list[pa.Table]:
        """`samples(rank)`, cut into its micro-batches."""
        table, sizes = self.samples(rank), [len(row) for row in self.rows[rank]]
        return [table.slice(end - size, size) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


class Plan:
    """One pass over the samples, as a sequence of mini-batches. Each is laid out when it is first asked for.

    `metadata` needs `id` and `length`; `trained_tokens`, `teachers` and `group` are used where they exist. With a
    seed, the plan depends on which samples there are and not on their order; `seed=None` keeps the table's order.
    A sample of L tokens costs L + L^2 / `attention_span`: at that length attention costs as much as all the rest.

    `share_prompts` is for a model that computes a common prompt once. A group then stays in one row as far as it fits,
    and its prompt counts once: the least `prompt_length` in the group, or else the least number of untrained tokens.

    Samples with the same set of teachers are consecutive on a rank. If the heads of several sets fit on the device
    together, `interleaved_sets` lets so many take turns, which makes the ranks wait less for one another.
    """

    def __init__(
        self,
        metadata: pa.Table,
        capacity: int,
        *,
        batch_size: int | None = None,
        world_size: int = 1,
        seed: int | None = 0,
        keep_groups: bool = True,
        share_prompts: bool = False,
        whole_groups: bool = False,
        padded: bool = False,
        split_length: int | None = None,
        allow_overlong: bool = False,
        attention_span: int = 24576,
        interleaved_sets: int = 1,
    ) -> None:
        check_count("capacity", capacity)
        check_count("batch_size", 1 if batch_size is None else batch_size)
        check_count("world_size", world_size)
        check_count("seed", 0 if seed is None else seed, least=0)
        check_count("attention_span", attention_span)
        check_count("interleaved_sets", interleaved_sets)
        check_count("split_length", 1 if split_length is None else split_length)
        if (share_prompts or whole_groups) and not keep_groups:
            raise ValueError("share_prompts and whole_groups need keep_groups")
        share_prompts = share_prompts and not padded
        self._whole_groups, self._padded, self._split_length = whole_groups, padded, split_length
        self.metadata, self.capacity, self.world_size = metadata.combine_chunks(), capacity, world_size
        self._attention_span, self._interleaved_sets = attention_span, interleaved_sets
        self._lengths = _checked_lengths(self.metadata, None if allow_overlong else capacity)
        has_counts = "trained_tokens" in metadata.column_names
        self._trained = self.metadata["trained_tokens"].to_numpy() if has_counts else self._lengths - 1
        self._teacher_sets = _teacher_sets(self.metadata)

        by_id = _sorted_by_id(self.metadata["id"])
        start = np.arange(len(metadata)) if seed is None else by_id
        groups = _group_labels(self.metadata, start) if keep_groups else np.arange(len(metadata))
        if seed is not None:
            # numpy keeps a bit generator's raw stream the same between releases, and not its shuffles.
            groups = np.random.PCG64(seed).random_raw(groups.max(initial=0) + 1).argsort()[groups]
        shuffled = stable_order(groups)
        self._order, self._groups = start[shuffled], groups[shuffled] if share_prompts or whole_groups else None
        self._prompts = np.zeros_like(self._lengths)
        if share_prompts:
            self._prompts = _prompt_lengths(self.metadata, self._lengths, self._trained)
        self._bounds = _cut(np.bincount(groups).cumsum(), batch_size or len(metadata)) if len(metadata) else [0]
        self._batches: dict[int, MiniBatch] = {}

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[MiniBatch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> MiniBatch:
        index = range(len(self))[index]
        if index not in self._batches:
            self._batches[index] = self._lay_out(index)
        return self._batches[index]

    def samples(self, start: int = 0, stop: int | None = None) -> pa.Table:
        """The metadata of mini-batches `start` to `stop`, over all ranks."""
        start, stop, _ = slice(start, stop).indices(len(self))
        return self.metadata.take(self._order[self._bounds[start] : self._bounds[stop]])

    @cached_property
    def fingerprint(self) -> str:
        """Equal for plans whose mini-batches hold the same samples, whatever their capacity and world size."""
        ids = self.metadata["id"].take(self._order).to_pylist()
        return hashlib.sha256(json.dumps([ids, self._lengths[self._order].tolist(), self._bounds]).encode()).hexdigest()

    def _lay_out(self, index: int) -> MiniBatch:
        span = slice(*self._bounds[index : index + 2])
        chosen = self._order[span]
        lengths, sets = self._lengths[chosen], self._teacher_sets[chosen]
        if self._groups is None:
            rows, costs = self._share_out(chosen, lengths, self._cost(lengths), sets, lengths, np.ones_like(lengths))
        else:
            prompts = self._prompts[chosen]
            groups = self._groups[span]
            if self._whole_groups:
                _, starts, labels = np.unique(groups, return_index=True, return_inverse=True)
                repeated = np.minimum.reduceat(prompts, starts)[labels]
                repeated[starts] = 0
            else:
                kinds = 2 * sets + (lengths > (self._split_length or np.inf))
                labels, repeated = bundle_groups(groups, kinds, lengths, prompts, self.capacity, self.world_size)
            bundles, firsts = members(labels), np.unique(labels, return_index=True)[1]
            own = lengths - repeated, self._cost(lengths) - self._cost(repeated)
            sizes, work = (np.bincount(labels, each).astype(np.int64) for each in own)
            widths = np.zeros_like(sizes)
            np.maximum.at(widths, labels, lengths)
            rows, costs = self._share_out(
                np.arange(len(bundles)), sizes, work, sets[firsts], widths, np.bincount(labels)
            )
            rows = [[chosen[[i for each in row for i in bundles[each]]] for row in rank] for rank in rows]
        return MiniBatch(index, self.metadata, rows, costs, int(lengths.sum()), int(self._trained[chosen].sum()))

    def _cost(self, lengths: Integers) -> Integers:
        return lengths + lengths * lengths // self._attention_span

    def _share_out(
        self, items: Integers, sizes: Integers, costs: Integers, sets: Integers, widths: Integers, counts: Integers
    ) -> tuple[list[list[Integers]], list[int]]:
        """Each rank's rows of items, and its cost.

        Ranks that share a sharded model go through their i-th rows together, so a step lasts as long as the sum of the
        costliest rows. Balancing the ranks first suits few rows, and packing first suits many.
        """
        ranks, families = self.world_size, sets // self._interleaved_sets
        clipped = np.minimum(sizes, self.capacity)  # an overlong sample fills a row

        def cut(share: Integers) -> Integers:
            if self._padded:
                labels = np.zeros_like(share)
                for chosen in filter(len, members(sets[share])):
                    own = share[chosen]
                    labels[chosen] = labels.max() + 1 + bucket(widths[own], counts[own], sizes[own], self.capacity)
                labels -= 1
            else:
                labels = _pack_by_teachers(clipped[share], sets[share], self.capacity)
            if self._split_length:
                labels = np.unique(2 * labels + (widths[share] > self._split_length), return_inverse=True)[1]
            return labels

        def rows_of(shares: list[Integers], multiple: int) -> list[list[Integers]]:
            """As many for each share. One family's rows rise in cost and the next one's fall, so neighbours match."""
            packed = [cut(share) for share in shares]
            count = (max(labels.max(initial=0) for labels in packed) // multiple + 1) * multiple
            orders = [share[np.lexsort((sets[share], labels))] for share, labels in zip(shares, packed, strict=True)]
            rows = [
                _spread(order, sizes[order], labels, int(count)) for order, labels in zip(orders, packed, strict=True)
            ]
            return rows if ranks == 1 else [in_cost_order(own, costs, families) for own in rows]

        layout = rows_of(members(balance(costs, sets, ranks), ranks), 1)
        if ranks > 1 and waiting(layout, costs) > _LITTLE_WAITING:
            dealt = deal_rows(rows_of([np.arange(len(items))], ranks)[0], costs, sets, ranks)
            if waiting([[np.concatenate(rows)] for rows in dealt], costs) < _LITTLE_WAITING:  # the totals stay even
                layout = min(layout, dealt, key=lambda rows: waiting(rows, costs))
        return [[items[row] for row in rows] for rows in layout], [
            int(costs[np.concatenate(rows)].sum()) for rows in layout
        ]


def _pack_by_teachers(sizes: Integers, sets: Integers, capacity: int) -> Integers:
    """Rows in which the teacher sets follow one another. A set's last row is filled up from the next set."""
    rows, last, used = np.zeros(len(sizes), np.int64), 0, 0
    for chosen in members(np.unique(sets, return_inverse=True)[1]):
        # The open row is packed as one more sample. Its row comes first, and the emptiest of the others last.
        items = np.append(sizes[chosen], used)
        labels = pack(items, capacity)
        fills = np.bincount(labels, items).astype(np.int64)
        order = np.lexsort((-fills, np.arange(len(fills)) != labels[-1]))
        rows[chosen] = last + order.argsort()[labels[:-1]]
        last, used = last + len(fills) - 1, fills[order[-1]]
    return rows


def _spread(samples: Integers, sizes: Integers, labels: Integers, steps: int) -> list[Integers]:
    """Exactly `steps` rows: the fullest are cut in two, and empty ones follow once no row holds two samples."""
    bounds, tokens = np.append(0, np.bincount(labels).cumsum()), np.append(0, sizes.cumsum())
    while len(bounds) <= min(steps, len(samples)):
        row = (np.diff(tokens[bounds]) * (np.diff(bounds) > 1)).argmax()
        low, high = bounds[row : row + 2]
        middle = low + 1 + np.abs(2 * tokens[low + 1 : high] - tokens[low] - tokens[high]).argmin()
        bounds = np.insert(bounds, row + 1, middle)
    edges = bounds.tolist() + [len(samples)] * (steps + 1 - len(bounds))
    return [samples[low:high] for low, high in pairwise(edges)]


def _checked_lengths(metadata: pa.Table, capacity: int | None) -> Integers:
    for name in ("id", "length"):
        if name not in metadata.column_names or metadata[name].null_count:
            raise ValueError(f"every sample needs a value in the column {name!r}")
    lengths = metadata["length"].to_numpy()
    if len(lengths) and (lengths.dtype.kind not in "iu" or lengths.min() < 1):
        raise ValueError("lengths must be integers of at least 1")
    if capacity is not None and lengths.max(initial=0) > capacity:
        raise ValueError(
            f"sample {metadata['id'][lengths.argmax()].as_py()!r} has {lengths.max()} tokens, more than the capacity "
            f"of {capacity}; raise the capacity, or pass allow_overlong=True to give such samples rows of their own"
        )
    return lengths.astype(np.int64)


def _prompt_lengths(metadata: pa.Table, lengths: Integers, trained: Integers) -> Integers:
    if "prompt_length" not in metadata.column_names:
        return lengths - trained
    if not pa.types.is_integer(metadata["prompt_length"].type):
        raise ValueError(f"the column 'prompt_length' must hold integers, got {metadata['prompt_length'].type}")
    return metadata["prompt_length"].fill_null(0).to_numpy().astype(np.int64).clip(0, lengths)


def _sorted_by_id(ids: pa.ChunkedArray) -> Integers:
    order = pc.sort_indices(ids).to_numpy().astype(np.int64)
    ids = ids.take(order)
    if repeated := ids[1:].filter(pc.equal(ids[1:], ids[:-1])):
        raise ValueError(f"more than one sample has the id {repeated[0].as_py()!r}")
    return order


def _group_labels(metadata: pa.Table, order: Integers) -> Integers:
    """For the samples in `order`: 0, 1, ... by first appearance. A sample without a group is a group of one."""
    firsts = np.arange(len(order))
    if "group" not in metadata.column_names or metadata["group"].null_count == len(order):
        return firsts
    codes = metadata["group"].take(order).combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    leaders = np.where(codes < 0, firsts, first[inverse])
    return (leaders == firsts).cumsum()[leaders] - 1


def _teacher_sets(metadata: pa.Table) -> Integers:
    """A label for each sample. Labels follow the order of the teachers' names, so similar sets are neighbours."""
    if "teachers" not in metadata.column_names or not len(metadata):
        return np.zeros(len(metadata), np.int64)
    teachers = metadata["teachers"].combine_chunks()
    if not pa.types.is_map(teachers.type):
        raise ValueError(f"the column 'teachers' must be a map from name to weight, got {teachers.type}")
    names = pc.binary_join(pa.ListArray.from_arrays(teachers.offsets, teachers.keys), "\0").dictionary_encode()
    return pc.sort_indices(names.dictionary).to_numpy().argsort()[names.indices.to_numpy()]


def _cut(ends: Integers, batch_size: int) -> list[int]:
    """Mini-batches of as many whole groups as fit in `batch_size` samples, and at least one."""
    bounds, group = [0], -1
    while bounds[-1] < ends[-1]:
        group = max(group + 1, int(ends.searchsorted(bounds[-1] + batch_size, side="right")) - 1)
        bounds.append(int(ends[group]))
    return bounds
