"""Where the tokens of a forward pass lie in their sequences, and where a layer finds what earlier tokens made.

A pass holds spans, each a run of one sequence's positions. What a span needs from before its start may be elsewhere in
the same row (a shared prefix), on another rank (context parallelism) or in a cache (decoding). A layer need not know.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.data.packing import Integers
from posttrain.models.deepseek_v4.attend import KeyLists, Keys
from posttrain.parallel.collectives import all_to_all
from posttrain.prefetch import to_device


class Span(NamedTuple):
    sequence: Any
    start: int
    stop: int
    length: int  # of the whole sequence, as far as it is known


class Stream(NamedTuple):
    """Values that a layer makes, one for each `step` tokens, and which of them later tokens read."""

    kind: Literal["window", "groups", "entries"]
    step: int
    back: int | None = None  # a token reads this many before its group; None is all
    group: int = 1

    def first_read(self, position: int) -> int:
        """The earliest value that tokens from this position on need."""
        return 0 if self.back is None else max(0, position // self.group * self.group - self.back)

    def most_kept(self, lengths: Integers) -> Integers:
        """How many values a sequence must keep at a time on its way to each length."""
        return lengths // self.step if self.back is None else lengths.clip(max=self.back + self.group - 1)

    def made(self, span: Span) -> Integers:
        return np.arange(span.start // self.step, span.stop // self.step)

    def read(self, span: Span) -> Integers:
        return np.arange(self.first_read(span.start), span.stop // self.step)


class Source(Protocol):
    """Joins the values that a pass makes with the earlier ones that it reads, in one table."""

    def rows(self, stream: Stream) -> list[Integers]:
        """For each span, the table's rows of `stream.read(span)`. Asked once, for all layers."""

    def table(self, stream: Stream, name: str, new: Tensor) -> Tensor:
        """`new` has `stream.made(span)`, span after span. `name` tells one layer's values from another's."""


class Layout:
    """One pass. Not a dataclass or a tuple, which FSDP and its like would take apart and rebuild."""

    def __init__(self, spans: Sequence[Span], source: Source, device: torch.device) -> None:
        self.spans, self._source, self._device = spans, source, device
        self.lengths = np.array([span.stop - span.start for span in spans])
        self._positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        self.positions = self.send(self._positions)
        self.multiplicity: Tensor | None = None  # how many samples each token stands for, if not one
        self.selections: dict[str, KeyLists] = {}  # for layers that run again in the backward pass
        self.errors: list[Tensor] | None = None  # in a probe: from the layers' own results, which are then used
        self._lists: dict[Stream, KeyLists] = {}
        self._members: dict[Stream, tuple[Tensor, Tensor]] = {}

    def send(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)

    def window(self, name: str, keys: Tensor, size: int) -> Keys:
        """Each token's last `size` keys, its own included."""
        return self._keys(Stream("window", 1, size - 1), name, keys)

    def entries(self, name: str, new: Tensor, rate: int) -> Keys:
        """The compressed entries of all groups that are complete at each token, from those that `groups` gave."""
        return self._keys(Stream("entries", rate), name, new)

    def groups(self, name: str, values: Tensor, rate: int, overlap: int) -> tuple[Tensor, Tensor]:
        """The groups of `rate` tokens that end in this pass, and the position at which each starts.

        They are [groups, (overlap + 1) * rate, width], with the `overlap` groups before each in front. Where a sequence
        has no such group, its first token stands in.
        """
        stream = Stream("groups", 1, overlap * rate, rate)
        if stream not in self._members:
            starts = [Stream("entries", rate).made(span) * rate for span in self.spans]
            members = [
                rows[(own[:, None] + np.arange(-overlap * rate, rate)).clip(0) - stream.first_read(span.start)]
                for span, rows, own in zip(self.spans, self._source.rows(stream), starts, strict=True)
            ]
            self._members[stream] = self.send(np.concatenate(members)), self.send(np.concatenate(starts))
        rows, positions = self._members[stream]
        table = self._source.table(stream, name, values)
        return table.index_select(0, rows.flatten()).unflatten(0, rows.shape), positions

    def _keys(self, stream: Stream, name: str, new: Tensor) -> Keys:
        if stream not in self._lists:
            rows = self._source.rows(stream)
            sizes = np.array([len(own) for own in rows])
            origins = sizes.cumsum() - sizes - [stream.first_read(span.start) for span in self.spans]
            end = (self._positions + 1) // stream.step
            first = np.zeros_like(end) if stream.back is None else (self._positions - stream.back).clip(0)
            flat = self.send(np.concatenate(rows, dtype=np.int32))
            self._lists[stream] = KeyLists(flat, origins.repeat(self.lengths) + first, end - first)
        return Keys(self._source.table(stream, name, new), self._lists[stream])


def row_layout(
    paths: Sequence[Integers], places: Sequence[Integers], group: dist.ProcessGroup | None, device: torch.device
) -> Layout:
    """This rank's part of a packed row, in which `paths[i]` has the place of each position of sample i.

    Each rank of `group` holds its `places`. A place that is not in the row is padding.
    """
    row = _Row(paths, places, group, device)
    layout = Layout(row.spans[row.rank], row, device)
    multiplicity = np.bincount(np.concatenate(paths), minlength=len(row.positions))[row.places[row.rank]]
    if (multiplicity != 1).any():
        layout.multiplicity = layout.send(multiplicity)
    return layout


class _Transfer(NamedTuple):
    sent: Tensor  # rows of this rank's values, in the order of the ranks that read them
    sent_counts: list[int]
    received_counts: list[int]
    group: dist.ProcessGroup


class _Row:
    """A value is known by the place of the token that completes it. A table has this rank's, then those it fetched."""

    def __init__(
        self,
        paths: Sequence[Integers],
        places: Sequence[Integers],
        group: dist.ProcessGroup | None,
        device: torch.device,
    ) -> None:
        self._group, self._device, self.rank = group, device, 0 if group is None else group.rank()
        self._paths, self.places = list(paths), [np.array(own, np.int64) for own in places]
        size = tokens = 1 + max(int(path.max(initial=-1)) for path in paths)
        for own in self.places:  # a rank's padding is one more sample
            padding = (own < 0) | (own >= tokens)
            own[padding] = np.arange(size, size := size + padding.sum())
            self._paths.append(own[padding])
        is_split = (np.bincount(np.concatenate(self.places), minlength=size) == 1).all() and all(map(len, places))
        if not is_split or len(places) != (1 if group is None else group.size()):
            raise ValueError("places must give each rank of the group a token, and each token of the row to one rank")
        self.positions, sequences, self._owners = np.empty((3, size), np.int64)
        for index, path in reversed(list(enumerate(self._paths))):
            self.positions[path], sequences[path] = np.arange(len(path)), index
        self.spans: list[list[Span]] = []
        for rank, own in enumerate(self.places):
            self._owners[own] = rank
            self.spans.append(self._runs(sequences[own], self.positions[own]))
        self._plans: dict[Stream, tuple[list[Integers], _Transfer | None]] = {}

    def rows(self, stream: Stream) -> list[Integers]:
        return self._plan(stream)[0]

    def table(self, stream: Stream, name: str, new: Tensor) -> Tensor:
        transfer = self._plan(stream)[1]
        return new if transfer is None else torch.cat([new, _Fetch.apply(new, transfer)])

    def _runs(self, sequences: Integers, positions: Integers) -> list[Span]:
        cuts = 1 + np.flatnonzero((np.diff(sequences) != 0) | (np.diff(positions) != 1))
        return [
            Span(index := int(sequences[at]), int(positions[at]), int(positions[end - 1]) + 1, len(self._paths[index]))
            for at, end in pairwise([0, *cuts, len(positions)])
        ]

    def _plan(self, stream: Stream) -> tuple[list[Integers], _Transfer | None]:
        """Every rank works out what each one reads, so none has to ask."""
        if stream not in self._plans:
            reads = [
                [self._paths[span.sequence][(stream.read(span) + 1) * stream.step - 1] for span in spans]
                for spans in self.spans
            ]
            fetched = [self._from_others(rank, np.concatenate(own)) for rank, own in enumerate(reads)]
            own = self.places[self.rank]
            held = np.concatenate([own[(self.positions[own] + 1) % stream.step == 0], fetched[self.rank]])
            rows = np.empty_like(self.positions)
            rows[held] = np.arange(len(held))
            transfer = None
            if self._group is not None and any(map(len, fetched)):
                sent = [rows[wanted[self._owners[wanted] == self.rank]] for wanted in fetched]
                received = np.bincount(self._owners[fetched[self.rank]], minlength=len(fetched)).tolist()
                on_device = to_device(torch.from_numpy(np.concatenate(sent)), self._device)
                transfer = _Transfer(on_device, [len(part) for part in sent], received, self._group)
            self._plans[stream] = [rows[places] for places in reads[self.rank]], transfer
        return self._plans[stream]

    def _from_others(self, rank: int, places: Integers) -> Integers:
        """Those that the rank does not hold, once each, in the order of their owners."""
        wanted = np.zeros(len(self._owners), bool)
        wanted[places] = True
        wanted[self.places[rank]] = False
        return np.concatenate([own[wanted[own]] for own in self.places])


class _Fetch(torch.autograd.Function):
    """The other ranks' rows that this one reads. Their gradients go back, and add up in at least fp32."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer, ctx.shape = transfer, values.shape
        sent, sent_counts, received_counts, group = transfer
        return all_to_all(values.index_select(0, sent), sent_counts, received_counts, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sent, sent_counts, received_counts, group = ctx.transfer
        returned = all_to_all(grad, received_counts, sent_counts, group)
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return total.index_add_(0, sent, returned.to(total.dtype)).to(grad.dtype), None
