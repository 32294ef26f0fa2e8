"""Brings one rank's share of a plan to its device, ahead of its use."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from posttrain.data.packing import Integers, check_count, positions, runs_within
from posttrain.data.plan import MiniBatch, Plan
from posttrain.data.sample import Sample
from posttrain.data.shard import Kind, fields_of, to_samples
from posttrain.data.store import Store, check_rows
from posttrain.memory import GIB
from posttrain.prefetch import Load, Prefetcher, to_device

_STATE_VERSION = 1
# One load brings a mini-batch, or a run of its micro-batches of up to this size: enough to spread the fixed costs.
_LOAD_BYTES = 8 << 20
_DEEPEST = 16
_MEMORY = 0.8  # how much of its past a measured time keeps at each load


@dataclass(eq=False)
class PackedBatch:
    """A micro-batch: T tokens of S samples, end to end. Both may be 0. Nothing here waits for the device."""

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
        return fields_of(self.tensors)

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
        return to_samples(self.metadata, [dict(zip(self.tensors, piece, strict=True)) for piece in pieces])


def position_ids(lengths: Sequence[int]) -> Tensor:
    ramp = np.arange(max(lengths, default=0))
    return torch.from_numpy(np.concatenate([ramp[:length] for length in lengths or [0]]))


class _Loaded(NamedTuple):
    tensors: dict[str, Tensor]
    cu_seqlens: Tensor
    metadata: pa.Table
    sizes: list[int]  # samples in each micro-batch
    nbytes: int
    seconds: float


class LoadedBatch:
    """One rank's micro-batches of one optimizer step. Each is released as the next ones come.

    Iterating it a second time, or after the loader has moved on, reads it from the store again.
    """

    def __init__(
        self, plan: MiniBatch, ahead: Iterator[PackedBatch], again: Callable[[], Iterator[PackedBatch]]
    ) -> None:
        self.plan, self.index, self.trained_tokens = plan, plan.index, plan.trained_tokens
        self._ahead, self._again, self._is_started = ahead, again, False

    def __len__(self) -> int:
        return len(self.plan.rows[0])

    def __iter__(self) -> Iterator[PackedBatch]:
        given, is_first, self._is_started = 0, not self._is_started, True
        for micro_batch in self._ahead if is_first else ():
            given += 1
            yield micro_batch
        if given < len(self):
            yield from islice(self._again(), given, None)


class Loader:
    """Iterates a plan's mini-batches. What is loaded and not yet consumed stays within `budget_bytes`.

    `fields` names the per-token fields to load, by default all. `depth` is how many loads it keeps ahead just now.
    """

    def __init__(
        self,
        store: Store,
        plan: Plan,
        rank: int | None = None,
        *,
        device: torch.device | str = "cpu",
        fields: Sequence[str] | None = None,
        budget_bytes: int = GIB,
    ) -> None:
        if rank is None and plan.world_size > 1:
            raise ValueError(f"the plan is for {plan.world_size} ranks, so the loader needs a rank")
        if (rank or 0) not in range(plan.world_size):
            raise ValueError(f"rank {rank!r} is not one of the plan's {plan.world_size}")
        check_count("budget_bytes", budget_bytes)
        check_rows(plan.metadata)
        self._store, self._plan, self._rank, self._fields = store, plan, rank or 0, fields
        self._device, self._budget = torch.device(device), budget_bytes
        if self._device.type == "cuda" and self._device.index is None:  # the loading thread has its own current device
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._resume_at = self._consumed = 0
        self._slowest_load = self._usual_compute = 0.0
        self.depth, self.waited_seconds = 1, 0.0

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[LoadedBatch]:
        """From the start, or once from where `load_state_dict` says."""
        start, self._consumed, self._resume_at = self._resume_at, self._resume_at, 0
        kinds = self._store.kinds(self._plan.samples(start) if start else self._plan.metadata, self._fields)
        with self._prefetching(range(start, len(self)), kinds) as prefetcher:
            for index in range(start, len(self)):
                batch = self._plan[index]
                with closing(self._unpack(batch, prefetcher)) as ahead:
                    yield LoadedBatch(batch, ahead, partial(self._again, batch, kinds))
                    if index + 1 < len(self):
                        deque(ahead, maxlen=0)  # any that the caller skipped
                self._consumed = index + 1

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. A mini-batch counts as consumed once its last micro-batch has been handed out."""
        return {"version": _STATE_VERSION, "plan": self._plan.fingerprint, "consumed": self._consumed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(f"the state has version {state.get('version')!r}, and this release reads {_STATE_VERSION}")
        if state.get("plan") != self._plan.fingerprint or state.get("consumed") not in range(len(self._plan) + 1):
            raise ValueError("the state is from another plan: the samples, the seed or the batch size have changed")
        self._resume_at = self._consumed = state["consumed"]

    def _prefetching(self, indices: range, kinds: Mapping[str, Kind]) -> closing[Prefetcher[_Loaded]]:
        return closing(Prefetcher(self._loads(indices, kinds), self._device, self._budget, self.depth))

    def _again(self, batch: MiniBatch, kinds: Mapping[str, Kind]) -> Iterator[PackedBatch]:
        with self._prefetching(range(batch.index, batch.index + 1), kinds) as prefetcher:
            yield from self._unpack(batch, prefetcher)

    def _loads(self, indices: range, kinds: Mapping[str, Kind]) -> Iterator[Load[_Loaded]]:
        width = sum(kind.width for kind in kinds.values()) + torch.int64.itemsize  # with the positions
        limit = min(_LOAD_BYTES, self._budget // 4)
        lengths = self._plan.metadata["length"].to_numpy()
        for index in indices:
            micro_batches = self._plan[index].rows[self._rank]
            samples, sizes = np.concatenate(micro_batches), [len(rows) for rows in micro_batches]
            bounds, table = np.cumsum([0, *sizes]), self._plan.metadata.take(samples)
            places = np.append(0, lengths[samples].cumsum())[bounds] * width
            for run in runs_within(np.diff(places), limit):
                nbytes, metadata = (
                    int(places[run.stop] - places[run.start]),
                    table[bounds[run.start] : bounds[run.stop]],
                )
                yield Load(nbytes, partial(self._load, metadata, kinds, sizes[run.start : run.stop], nbytes))

    def _load(self, metadata: pa.Table, kinds: Mapping[str, Kind], sizes: list[int], nbytes: int) -> _Loaded:
        start, lengths = time.perf_counter(), metadata["length"].to_numpy()
        tensors = self._store.gather(metadata, kinds, pinned=self._device.type == "cuda")
        if len(lengths) > 1:  # a lone sample's are a plain range, and until asked for cost no private memory
            tensors["position_ids"] = position_ids(lengths.tolist())
        tensors = {name: to_device(tensor, self._device) for name, tensor in tensors.items()}
        cu_seqlens = to_device(_cu_seqlens(lengths, np.array(sizes)), self._device)
        return _Loaded(tensors, cu_seqlens, metadata, sizes, nbytes, time.perf_counter() - start)

    def _unpack(self, batch: MiniBatch, prefetcher: Prefetcher[_Loaded]) -> Generator[PackedBatch, None, None]:
        left = len(batch.rows[self._rank])
        while left:
            asked = time.perf_counter()
            loaded = prefetcher.take()
            arrived = time.perf_counter()
            self.waited_seconds += arrived - asked
            for micro_batch in _micro_batches(loaded, batch.trained_tokens):
                left -= 1
                if not left and self._consumed == batch.index:
                    self._consumed += 1
                yield micro_batch
            prefetcher.depth = self._adapt(loaded.seconds, time.perf_counter() - arrived)
            nbytes = loaded.nbytes
            del loaded, micro_batch
            prefetcher.release(nbytes)

    def _adapt(self, load_seconds: float, compute_seconds: float) -> int:
        """Keep enough ahead that computing on it outlasts the slowest of the recent loads."""
        self._slowest_load = max(load_seconds, _MEMORY * self._slowest_load)
        self._usual_compute = _MEMORY * (self._usual_compute or compute_seconds) + (1 - _MEMORY) * compute_seconds
        self.depth = min(_DEEPEST, max(1, math.ceil(self._slowest_load / self._usual_compute)))
        return self.depth


def _cu_seqlens(lengths: Integers, sizes: Integers) -> Tensor:
    """Those of every micro-batch, one after another."""
    starts, firsts = np.append(0, lengths.cumsum()), (sizes.cumsum() - sizes).repeat(sizes + 1)
    return torch.from_numpy((starts[firsts + positions(sizes + 1)] - starts[firsts]).astype(np.int32))


def _micro_batches(loaded: _Loaded, batch_trained_tokens: int) -> Iterator[PackedBatch]:
    table = loaded.metadata
    lengths, trained = (table[name].to_numpy().tolist() for name in ("length", "trained_tokens"))
    spans = list(pairwise(accumulate(loaded.sizes, initial=0)))
    tokens = [sum(lengths[low:high]) for low, high in spans]
    pieces = zip(*(tensor.split(tokens) for tensor in loaded.tensors.values()), strict=True)
    boundaries = loaded.cu_seqlens.split([size + 1 for size in loaded.sizes])
    for (low, high), piece, cu_seqlens in zip(spans, pieces, boundaries, strict=True):
        tensors, trained_tokens = dict(zip(loaded.tensors, piece, strict=True)), sum(trained[low:high])
        yield PackedBatch(tensors, cu_seqlens, lengths[low:high], trained_tokens, batch_trained_tokens, table, low)
