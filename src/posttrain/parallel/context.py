"""Context parallelism: a group of ranks computes one packed row, each of them some of its tokens.

Who computes a token (`Split`) and who holds it for the loss (`SampleSlice`) are apart. The first changes with the
model's prompts and packing, and the second is the same for the student and every teacher.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.data import Sample, SampleSlice
from posttrain.data.packing import Integers, members
from posttrain.parallel.collectives import fetch_rows, gather_integers
from posttrain.prefetch import to_device

# A long row is dealt in blocks of at least this many tokens. Each block of a windowed layer needs its neighbour's end.
_BLOCK = 4096


class Split:
    """Place p of the row is computed by rank `owners[p]`, as token `rows[p]` of its own.

    `places_of` [ranks, L] is the other way round. Every rank ends with padding, whose place is the row's length.
    Not a dataclass, which FSDP2 would take apart and rebuild.
    """

    def __init__(self, owners: Integers, group: dist.ProcessGroup, device: torch.device) -> None:
        self.owners, self.group, self.rank, self.size = owners, group, group.rank(), group.size()
        self.rows, own_places = rows_by_owner(owners), members(owners, self.size)
        self.places_of = np.full((self.size, max(map(len, own_places)) + 1), len(owners))
        self.places_of[owners, self.rows] = np.arange(len(owners))
        self.places = to_device(torch.from_numpy(self.places_of[self.rank]), device)

    @classmethod
    def balanced(cls, tokens: int, group: dist.ProcessGroup, device: torch.device) -> Self:
        """Blocks go to ranks 0 to N - 1 and back again, so all ranks' queries have as many keys before them."""
        turn = 2 * group.size()
        blocks = turn * max(1, tokens // (turn * _BLOCK))
        seats = np.arange(tokens) * blocks // tokens % turn
        return cls(np.minimum(seats, turn - 1 - seats), group, device)

    def own(self, values: Tensor, padding: Tensor) -> Tensor:
        """This rank's part of a value for each place of the row."""
        return torch.cat([values, padding[None]])[self.places]

    def fetch(self, own: Tensor, wanted: Sequence[Integers]) -> Tensor:
        """The values at the places `wanted[rank]`, from each rank's values for its own tokens."""
        return fetch_rows(own, self.group, self.owners, self.rows, wanted)


def rows_by_owner(owners: Integers) -> Integers:
    """For each item, how many before it have the same owner."""
    rows = np.empty(len(owners), np.int64)
    for items in members(owners):
        rows[items] = np.arange(len(items))
    return rows


def pool_samples(samples: Sequence[Sample], group: dist.ProcessGroup, device: torch.device) -> list[SampleSlice]:
    """The samples of the whole group, as this rank's slices of them. All its ranks call this together.

    Either they pass their slices of the same samples, or each passes whole samples of its own. Of those, the others
    learn the tokens and get empty slices, rank after rank.
    """
    if slices := [sample for sample in samples if isinstance(sample, SampleSlice)]:
        if len(slices) < len(samples):
            raise ValueError("slices and whole samples cannot share a pass")
        for own in slices:
            own.check()
        return slices
    lengths = gather_integers(torch.tensor([len(sample) for sample in samples]), group, device)
    # A token and its place in the loss mask travel as one number.
    coded = [2 * sample.token_ids.long().cpu() + sample.loss_mask.cpu() for sample in samples]
    tokens = gather_integers(torch.cat(coded) if coded else torch.zeros(0), group, device)
    for rank in range(group.size()):
        for index, values in enumerate(tokens[rank].split(lengths[rank].tolist())):
            whole = Sample(f"{index} of context rank {rank}", (values >> 1).int(), (values & 1).bool())
            if rank == group.rank():
                whole = replace(samples[index], token_ids=whole.token_ids, loss_mask=whole.loss_mask)
            slices.append(SampleSlice.of(whole, np.full(len(whole), rank, np.int16), group.rank()))
    return slices
