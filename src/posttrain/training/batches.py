"""A step's samples on their way to the ranks: through the store, into balanced micro-batches, whole or in slices."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from posttrain.data import MiniBatch, Sample, SampleSlice, Store
from posttrain.parallel.layout import Layout
from posttrain.training.distributed import World


@dataclass(frozen=True, eq=False)
class Batch:
    """The samples of one optimizer step."""

    micro_batches: list[list[Sample]]  # this rank's. Every rank has as many, so some may be empty
    metadata: list[dict[str, Any]]  # of all ranks' samples
    tokens: int  # on all ranks, with the prompts
    trained_tokens: int  # on all ranks

    @property
    def samples(self) -> list[Sample]:
        """This rank's."""
        return [sample for samples in self.micro_batches for sample in samples]


def pool_in_store(samples: Sequence[Sample], store: Store, world: World) -> tuple[pa.Table, bool]:
    """All ranks' samples take the place of the store's. Returns their metadata, and whether any reply to one prompt."""
    count, replies = world.sum([len(samples), sum("prompt_length" in sample.metadata for sample in samples)])
    world.on_main(partial(shutil.rmtree, store.folder, ignore_errors=True))
    with world.barrier_after():
        store.write(samples, durable=False)  # the token logs are what survives a crash
    with world.barrier_after():
        metadata = store.metadata(["prompt_length"] if replies else []).sort_by("id")
        if len(metadata) != count:
            raise ValueError(
                f"rank {world.rank} sees {len(metadata)} of {count:.0f} samples; "
                f"all ranks must share the folder {store.folder.parent}"
            )
    return metadata, replies == count and len(metadata["group"].unique()) < count


def read_batch(step: MiniBatch, store: Store, world: World, layout: Layout, sliced: bool, whole_groups: bool) -> Batch:
    """This rank's part. A context group has one micro-batch between its ranks, in slices or as whole samples."""
    ranks, micro_batches = layout.context_parallel, list[list[Sample]]()
    group, rank = divmod(world.rank, ranks)
    for planned in step.micro_batches(group):
        if not len(rows := planned.filter(pc.field("length") > 1)):  # one token only kept a sample's place in the step
            continue
        if sliced and ranks > 1:
            micro_batches.append([SampleSlice.even(sample, rank, ranks) for sample in store.read(rows)])
        else:
            micro_batches.append(list(map(_copy, store.read(_own_rows(rows, rank, ranks, whole_groups)))))
    micro_batches += [[] for _ in range(world.max(len(micro_batches)) - len(micro_batches))]
    all_ranks = [json.loads(text or "{}") for text in step.samples()["metadata"].to_pylist()]
    return Batch(micro_batches, all_ranks, step.tokens, step.trained_tokens)


def _own_rows(rows: pa.Table, rank: int, ranks: int, whole_groups: bool) -> pa.Table:
    """Each sample, or each group, goes to the rank with the fewest trained tokens so far, the largest first."""
    if ranks == 1:
        return rows
    groups = rows["group"].to_pylist()
    keys = [group if whole_groups and group is not None else index for index, group in enumerate(groups)]
    sizes, loads, own = Counter[str | int](), [0] * ranks, set()
    for key, tokens in zip(keys, rows["trained_tokens"].to_pylist(), strict=True):
        sizes[key] += tokens
    for key, size in sizes.most_common():
        lightest = loads.index(min(loads))
        loads[lightest] += size
        if lightest == rank:
            own.add(key)
    return rows.filter([key in own for key in keys])


def _copy(sample: Sample) -> Sample:
    """A batch may outlive the store's files."""
    fields = {name: values.clone() for name, values in sample.fields.items()}
    return replace(sample, token_ids=sample.token_ids.clone(), loss_mask=sample.loss_mask.clone(), fields=fields)
