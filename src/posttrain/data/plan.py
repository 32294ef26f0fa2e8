"""Decides from metadata alone which rank trains which samples, together with which others, and when."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from posttrain.data.balance import distribute
from posttrain.data.micro_batches import UNRELATED, Bundles, Cutter, bundle_prefixes
from posttrain.data.packing import Integers, check_count, runs_within, stable_order

# With several ranks, a bundle is at most this part of a rank's share, or the shares could not be made even.
_LARGEST_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class MiniBatch:
    """The samples of one optimizer step. `tokens` and `trained_tokens` count all ranks."""

    index: int
    metadata: pa.Table  # the whole plan's
    rows: list[list[Integers]]  # [rank][micro-batch]: rows of `metadata`. Every rank has as many; some are empty.
    costs: list[int]  # [rank]
    tokens: int
    trained_tokens: int

    def samples(self, rank: int | None = None) -> pa.Table:
        """The metadata of one rank's samples in the order they train, or of all ranks' in turn."""
        ranks = self.rows if rank is None else [self.rows[rank]]
        return self.metadata.take(np.concatenate([micro_batch for own in ranks for micro_batch in own]))

    def micro_batches(self, rank: int = 0) -> list[pa.Table]:
        """`samples(rank)`, cut into its micro-batches."""
        table, sizes = self.samples(rank), [len(micro_batch) for micro_batch in self.rows[rank]]
        return [table.slice(end - size, size) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


class Plan:
    """One pass over the samples, as a sequence of mini-batches. Each is laid out when it is first asked for.

    `metadata` needs `id` and `length`; `trained_tokens`, `teachers` and `group` are used where they exist. With a
    seed, the plan depends on which samples there are and not on their order; `seed=None` keeps the table's order.
    A sample of L tokens costs L + L^2 / `attention_span`: at that length attention costs as much as all the rest.

    Each micro-batch is one forward pass. `share_prompts` is for a model that computes a common prompt once. A group
    then stays in one micro-batch as far as it fits, and its prompt counts once: the least `prompt_length` in the
    group, or else the least number of untrained tokens. With `whole_groups` it stays in one whatever its size.
    `padded` is for a model that cannot pack, and `split_length` for one that must keep longer samples from the others.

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
        self._share_prompts = share_prompts and not padded
        self._whole_groups, self._split_length = whole_groups, split_length
        self._cutter = partial(Cutter, capacity=capacity, padded=padded, split_length=split_length)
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
        self._order, self._groups = start[stable_order(groups)], np.empty_like(groups)
        self._groups[start] = groups
        self._prompts = np.zeros_like(self._lengths)
        if self._share_prompts:
            self._prompts = _prompt_lengths(self.metadata, self._lengths, self._trained)
        group_sizes = np.bincount(groups)
        ends = group_sizes.cumsum()
        self._bounds = [0, *(int(ends[run[-1]]) for run in runs_within(group_sizes, batch_size or len(metadata)))]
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
        chosen, bundles = self._order[slice(*self._bounds[index : index + 2])], None
        if self._share_prompts or self._whole_groups:
            chosen, bundles = self._bundle_groups(chosen)
        lengths = self._lengths[chosen]
        cutter = self._cutter(lengths, bundles=bundles, sets=self._teacher_sets[chosen])
        costs = cutter.per_bundle(self._cost(lengths) - (self._cost(bundles.repeated) if bundles else 0))
        layout = distribute(cutter, costs, self.world_size, self._interleaved_sets)
        rows = [[chosen[cutter.samples(micro_batch)] for micro_batch in own] for own in layout]
        totals = [int(costs[np.concatenate(own)].sum()) for own in layout]
        return MiniBatch(index, self.metadata, rows, totals, int(lengths.sum()), int(self._trained[chosen].sum()))

    def _bundle_groups(self, chosen: Integers) -> tuple[Integers, Bundles]:
        """The samples in a new order, and their bundles. Unless it is whole, a group is divided by teachers too."""
        keys = self._groups[chosen]
        if not self._whole_groups:
            sets, is_long = self._teacher_sets[chosen], self._lengths[chosen] > (self._split_length or math.inf)
            keys = 2 * (keys * (sets.max() + 1) + sets) + is_long
        order = keys.argsort(kind="stable")
        chosen, (_, firsts, counts) = chosen[order], np.unique(keys[order], return_index=True, return_counts=True)
        lengths, shared = self._lengths[chosen], np.minimum.reduceat(self._prompts[chosen], firsts).repeat(counts)
        shared[firsts] = UNRELATED
        if self._whole_groups:
            return chosen, bundle_prefixes(lengths, shared.tolist(), math.inf)
        share = (lengths - shared.clip(0)).sum() / self.world_size
        target = int(_LARGEST_SHARE * share) if self.world_size > 1 else math.inf
        return chosen, bundle_prefixes(lengths, shared.tolist(), self.capacity, target)

    def _cost(self, lengths: Integers) -> Integers:
        return lengths + lengths * lengths // self._attention_span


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
            f"of {capacity}; raise the capacity, or pass allow_overlong=True to give each such sample a micro-batch"
        )
    return lengths.astype(np.int64)


def _prompt_lengths(metadata: pa.Table, lengths: Integers, trained: Integers) -> Integers:
    if "prompt_length" not in metadata.column_names:
        return (lengths - trained).clip(0)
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
