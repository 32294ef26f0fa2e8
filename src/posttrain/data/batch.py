"""A micro-batch: samples laid end to end in one row, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from posttrain.data import shard
from posttrain.data.sample import Sample


@dataclass(eq=False)
class PackedBatch:
    """T tokens of S samples; both are 0 where a rank has nothing to do. Nothing here waits for the device."""

    tensors: Mapping[str, Tensor]  # each [T, ...]: the store's heavy columns, and `position_ids` at least where S > 1
    cu_seqlens: Tensor  # [S + 1], int32: where each sample starts, then T
    lengths: list[int]  # [S]
    trained_tokens: int
    batch_trained_tokens: int  # in the whole mini-batch, on all ranks: what a summed loss is divided by
    _table: pa.Table
    _first: int

    @property
    def token_ids(self) -> Tensor:
        """[T], int32."""
        return self.tensors["token_ids"]

    @property
    def loss_mask(self) -> Tensor:
        """[T], bool. It is False at the start of every sample, so no token is predicted across a boundary."""
        return self.tensors["loss_mask"]

    @property
    def fields(self) -> dict[str, Tensor]:
        return shard.fields_of(self.tensors)

    @cached_property
    def position_ids(self) -> Tensor:
        """[T], int64, from 0 again in each sample."""
        if "position_ids" in self.tensors:
            return self.tensors["position_ids"]
        return torch.arange(len(self.token_ids), device=self.token_ids.device)

    @cached_property
    def metadata(self) -> pa.Table:
        """[S], the samples' rows of the store's table."""
        return self._table.slice(self._first, len(self.lengths))

    @cached_property
    def trained_indices(self) -> Tensor:
        """[trained tokens], int64. The hidden states at `trained_indices - 1` predict these tokens."""
        return self.loss_mask.nonzero_static(size=self.trained_tokens).squeeze(1)

    @cached_property
    def samples(self) -> list[Sample]:
        """Views of the same memory."""
        pieces = zip(*(tensor.split(self.lengths) for tensor in self.tensors.values()), strict=True)
        return shard.to_samples(self.metadata, [dict(zip(self.tensors, each, strict=True)) for each in pieces])


def position_ids(lengths: Sequence[int]) -> Tensor:
    ramp = np.arange(max(lengths, default=0))
    return torch.from_numpy(np.concatenate([ramp[:length] for length in lengths or [0]]))
