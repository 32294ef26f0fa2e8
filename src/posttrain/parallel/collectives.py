"""Exchanges of rows between the ranks of a group. Gradients travel back the same way."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from posttrain.data.packing import Integers, stable_order
from posttrain.prefetch import to_device


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Each rank r in turn gets `sent[r]` of these rows, and gives `received[r]` of the result's."""
    return _AllToAll.apply(rows, list(sent), list(received), group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.way_back), None, None, None


class Route:
    """Rank r gets the rows `sent[r]` of this rank's table, and this rank gets row i of its result from `sources[i]`.

    Both ends work that out for themselves, so no sizes have to travel.
    """

    def __init__(
        self, sent: Sequence[Integers], sources: Integers, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self._group, self._sent = group, list(map(len, sent))
        self._received = np.bincount(sources, minlength=group.size()).tolist()
        arrival = stable_order(sources)
        indices = np.concatenate(sent), arrival, arrival.argsort(kind="stable")
        self._rows, self._arrival, self._order = (to_device(torch.from_numpy(index), device) for index in indices)

    def send(self, table: Tensor) -> Tensor:
        received = all_to_all(table.index_select(0, self._rows), self._sent, self._received, self._group)
        return received.index_select(0, self._order)

    def send_back(self, rows: Tensor, length: int) -> Tensor:
        """A table of that length, in which each row was sent at most once. Those that were not sent are zero."""
        returned = all_to_all(rows.index_select(0, self._arrival), self._received, self._sent, self._group)
        return returned.new_zeros(length, *rows.shape[1:]).index_put_((self._rows,), returned)


def fetch_rows(
    table: Tensor, group: dist.ProcessGroup, owners: Integers, rows: Integers, wanted: Sequence[Integers]
) -> Tensor:
    """The items `wanted[rank]`, where item i is row `rows[i]` of the `table` of rank `owners[i]`."""
    sent = [rows[items[owners[items] == group.rank()]] for items in wanted]
    return Route(sent, owners[wanted[group.rank()]], group, table.device).send(table)


def gather_integers(values: Tensor, group: dist.ProcessGroup, device: torch.device) -> list[Tensor]:
    """Every rank's vector, of any length, on the host. It travels by way of `device`."""
    own = to_device(values.to("cpu", torch.int64), device)
    ones = [1] * group.size()
    lengths = all_to_all(own.new_full((group.size(),), len(own)), ones, ones, group).tolist()
    return list(all_to_all(own.repeat(group.size()), [len(own)] * group.size(), lengths, group).cpu().split(lengths))
