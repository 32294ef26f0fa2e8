"""What a rank holds of a sample that several ranks train on together."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from posttrain.data.sample import Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleSlice(Sample):
    """Its ids, mask and fields are those of this rank's tokens, which may be none. All else is the sample's."""

    whole: Sample  # without its fields
    owners: NDArray[np.int16]  # [len(whole)]: the rank that holds each token
    rank: int

    @classmethod
    def of(cls, sample: Sample, owners: NDArray[np.int16], rank: int) -> Self:
        """It copies, and reads the fields only at this rank's tokens."""
        own = torch.from_numpy(np.flatnonzero(owners == rank))
        whole = replace(sample, token_ids=sample.token_ids.clone(), loss_mask=sample.loss_mask.clone(), fields={})
        values = {setting.name: getattr(sample, setting.name) for setting in fields(Sample)}
        values |= {"token_ids": whole.token_ids[own], "loss_mask": whole.loss_mask[own]}
        values["fields"] = {name: field[own] for name, field in sample.fields.items()}
        return cls(**values, whole=whole, owners=owners, rank=rank)

    @classmethod
    def even(cls, sample: Sample, rank: int, ranks: int) -> Self:
        """Each rank gets an equal stretch of the trained tokens, and one of the others."""
        mask, owners = sample.loss_mask.cpu().numpy(), np.empty(len(sample), np.int16)
        for chosen in (mask, ~mask):
            count = int(chosen.sum())
            owners[chosen] = np.arange(count) * ranks // max(1, count)
        return cls.of(sample, owners, rank)

    @property
    def positions(self) -> Tensor:
        """Of its tokens in the whole sample."""
        return torch.from_numpy(np.flatnonzero(self.owners == self.rank))

    def like(self, other: Sample) -> Self:
        """The matching slice of a sample that trains the same tokens, such as after another prompt."""
        owners = np.zeros(len(other), np.int16)
        owners[other.loss_mask.cpu().numpy()] = self.owners[self.whole.loss_mask.cpu().numpy()]
        return self.of(other, owners, self.rank)

    def check(self) -> None:
        """The model reads `whole`, and would not see a change to the slice."""
        own = self.positions
        if not (self.token_ids.equal(self.whole.token_ids[own]) and self.loss_mask.equal(self.whole.loss_mask[own])):
            raise ValueError(f"the slice of sample {self.id!r} was changed; change samples before they are distributed")


def whole_sample(sample: Sample) -> Sample:
    """For its ids and its mask: the sample itself, or the one that it is a slice of."""
    return sample.whole if isinstance(sample, SampleSlice) else sample
