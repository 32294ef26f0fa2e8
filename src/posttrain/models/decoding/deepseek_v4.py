"""The decoder for DeepSeek-V4. A row keeps its compressed entries, and of its tokens only the last few."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posttrain.data.packing import Integers
from posttrain.models.decoding.decoder import Caller, Span
from posttrain.models.deepseek_v4 import layout
from posttrain.models.deepseek_v4.layout import Layout, Stream
from posttrain.models.deepseek_v4.model import accept_layouts, layout_inputs
from posttrain.prefetch import to_device

_GROWTH = 1.25  # of a table that has run out of slots
_NO_SLOTS = np.zeros(0, np.int64)


def cache_bytes(config: Any, dtype: torch.dtype) -> tuple[float, float]:
    """For planning, before there is a decoder: the most that a row takes whatever its length, and for each token."""
    per_row, per_token = len(config.layer_types) * (config.sliding_window - 1) * config.head_dim, 0.0
    for kind in config.layer_types:
        if kind != "sliding_attention":
            rate, is_sparse = config.compress_rates[kind], kind == "compressed_sparse_attention"
            entry, groups = config.head_dim + is_sparse * config.index_head_dim, 1 + is_sparse
            per_row += (groups * rate - 1) * 2 * groups * entry  # a value and a gate for each group that a token is in
            per_token += entry / rate
    return _GROWTH * dtype.itemsize * per_row, _GROWTH * dtype.itemsize * per_token


class CompressedDecoder:
    """Runs all spans as one sequence, without padding, and in memory that grows in line with their tokens."""

    name, crops, chunks = "compressed", False, True

    def __init__(self, model: Any) -> None:
        accept_layouts(model)
        self.call = Caller(model)
        self.routing: list[np.ndarray] = []
        self._pools: dict[Stream, _Pool] = {}
        self.forward([Span(None, [0], 0, 1)])  # shows what the layers keep
        self._names = {stream: list(pool.tables) for stream, pool in self._pools.items()}
        self._slot_bytes = {
            stream: sum(table.shape[1] * table.itemsize for table in pool.tables.values())
            for stream, pool in self._pools.items()
        }
        self.release()

    def bytes_for(self, lengths: Sequence[int]) -> int:
        sizes = np.array(lengths, np.int64)
        return int(_GROWTH * sum(size * stream.most_kept(sizes).sum() for stream, size in self._slot_bytes.items()))

    def reserve(self, lengths: Sequence[int], budget: int) -> bool:
        """Tables grow by themselves. They start over if some grew for many short rows, and others for a few long."""
        if sum(self._slot_bytes[stream] * len(pool.owners) for stream, pool in self._pools.items()) <= budget:
            return False
        self.release()
        return True

    def forward(self, spans: Sequence[Span]) -> Tensor:
        own = [layout.Span(span.row, span.start, span.stop, span.stop) for span in spans]
        row = Layout(own, _Pass(own, self._pools, self.call.device), self.call.device)
        token_ids = row.send(np.array([token for span in spans for token in span.tokens[span.start : span.stop]]))
        ends = row.lengths.cumsum()
        inputs = layout_inputs(row)
        if self.call.takes("output_router_logits"):  # then the caller sets it
            del inputs["output_router_logits"]
        logits, routing = self.call(token_ids[None], row.send(ends - 1), **inputs)
        if routing is not None:
            self.routing = np.split(routing.cpu().numpy(), ends[:-1])
        return logits[0]

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        for pool in self._pools.values():
            pool.assign(row, pool.slots[source])

    def export(self, row: Hashable, length: int) -> tuple[dict[str, Tensor], Any]:
        tensors: dict[str, Tensor] = {}
        for pool in self._pools.values():
            slots = pool.send(pool.slots[row])
            tensors |= {name: table[slots] for name, table in pool.tables.items()}
        return tensors, None

    def load(self, row: Hashable, length: int, tensors: dict[str, Tensor], layout: Any) -> None:
        for stream, names in self._names.items():
            pool = self._pools.setdefault(stream, _Pool(self.call.device))
            pool.assign(row, pool.free_slots(length // stream.step - stream.first_read(length)))
            slots = pool.send(pool.slots[row])
            for name in names:
                pool.write(name, slots, tensors[name].to(self.call.device))

    def drop(self, row: Hashable) -> None:
        for pool in self._pools.values():
            pool.drop(row)

    def release(self) -> None:
        self._pools = {}


class _Pool:
    """One stream's values: a table for each layer, all with the same slots. No value changes, so forks share them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tables: dict[str, Tensor] = {}
        self.slots: dict[Hashable, Integers] = {}  # of each row's values, in order
        self.owners = np.zeros(0, np.int32)

    def send(self, slots: Integers) -> Tensor:
        return to_device(torch.from_numpy(slots), self._device)

    def free_slots(self, count: int) -> Integers:
        if (missing := count + int(np.count_nonzero(self.owners)) - len(self.owners)) > 0:
            self.owners = np.pad(self.owners, (0, max(missing, int(len(self.owners) * (_GROWTH - 1)))))
        return np.flatnonzero(self.owners == 0)[:count]

    def assign(self, row: Hashable, slots: Integers) -> None:
        self.slots[row] = slots
        self.owners[slots] += 1

    def advance(self, row: Hashable, forgotten: int, new: Integers) -> None:
        """The row lets go of its first values, and gains others at its end."""
        slots = self.slots.get(row, _NO_SLOTS)
        self.owners[slots[:forgotten]] -= 1
        self.owners[new] += 1
        self.slots[row] = np.concatenate([slots[forgotten:], new])

    def drop(self, row: Hashable) -> None:
        self.owners[self.slots.pop(row, _NO_SLOTS)] -= 1

    def write(self, name: str, slots: Tensor, values: Tensor) -> Tensor:
        """Returns the table. One grows at a time, so growing takes little room."""
        table = self.tables.get(name, values.new_empty((0, values.shape[1])))
        if len(table) < len(self.owners):
            table = torch.nn.functional.pad(table, (0, 0, 0, len(self.owners) - len(table)))
        self.tables[name] = table.index_copy_(0, slots, values)
        return table


class _Pass:
    """The source of one pass. Entries are read in their pool. Tokens are read from a copy, as few of them are kept."""

    def __init__(self, spans: Sequence[layout.Span], pools: dict[Stream, _Pool], device: torch.device) -> None:
        self._spans, self._pools, self._device = spans, pools, device
        self._moves: dict[Stream, tuple[Tensor, Tensor, Tensor]] = {}

    def rows(self, stream: Stream) -> list[Integers]:
        pool = self._pools.setdefault(stream, _Pool(self._device))
        earlier = [pool.slots.get(span.sequence, _NO_SLOTS) for span in self._spans]
        made = [stream.made(span) for span in self._spans]
        kept = [own >= stream.first_read(span.stop) for span, own in zip(self._spans, made, strict=True)]
        for span in self._spans:  # a layer copies the values that leave before it writes into their slots
            pool.advance(span.sequence, stream.first_read(span.stop) - stream.first_read(span.start), _NO_SLOTS)
        counts = np.array([own.sum() for own in kept])
        slots = pool.free_slots(int(counts.sum()))
        for span, new in zip(self._spans, np.split(slots, counts.cumsum()[:-1]), strict=True):
            pool.advance(span.sequence, 0, new)
        copied = _NO_SLOTS if stream.back is None else np.concatenate(earlier)
        self._moves[stream] = pool.send(copied), pool.send(np.flatnonzero(np.concatenate(kept))), pool.send(slots)
        if stream.back is None:
            return [pool.slots[span.sequence] for span in self._spans]
        sizes = np.array([len(own) for own in (*earlier, *made)])
        pieces = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
        return [np.concatenate(pieces[index :: len(made)]) for index in range(len(made))]

    def table(self, stream: Stream, name: str, new: Tensor) -> Tensor:
        pool, (copied, kept, slots) = self._pools[stream], self._moves[stream]
        if stream.back is None:
            return pool.write(name, slots, new)
        table = torch.cat([pool.tables[name][copied], new]) if len(copied) else new
        pool.write(name, slots, new[kept])
        return table
