"""Attention over a row that is split between ranks.

For the time of the call, ranks trade their tokens for some heads of the whole row, as in DeepSpeed-Ulysses. Where the
heads do not go round, the ranks with the same heads divide each sample's queries. Either way their work is equal.
"""

import math
from copy import copy
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from posttrain.data.packing import Integers, members, runs_within
from posttrain.models.attention.fused import Run
from posttrain.models.attention.packed import Segments, packed_attention, take_rows
from posttrain.models.attention.variant import Variant
from posttrain.parallel.collectives import Route
from posttrain.parallel.context import Split


def traded_values(config: Any, tokens: int, ranks: int) -> float:
    """What a layer keeps for the backward pass beyond its share of a row: repeated key heads, and one more output."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return max(_traded_by_layer(layer, tokens, ranks) for layer in layers)


def _traded_by_layer(config: Any, tokens: int, ranks: int) -> float:
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    sets = math.gcd(heads, ranks)
    keys = key_heads * (_key_copies(heads, key_heads, sets) / sets - 1 / ranks)
    return tokens * (2 * keys + heads / ranks) * (getattr(config, "head_dim", None) or config.hidden_size / heads)


def _key_copies(heads: int, key_heads: int, sets: int) -> int:
    """A key head goes to each set that has queries of it."""
    return heads // key_heads // math.gcd(heads // key_heads, heads // sets)


def split_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, variant: Variant) -> Tensor:
    """As `packed_attention`, with this rank's tokens of `segments.split` in place of the row's."""
    assert segments.split is not None
    split, (_, heads, tokens, _) = segments.split, query.shape
    sets = math.gcd(heads, split.size)
    trades = _TRADES.setdefault(segments, {})
    if sets not in trades:
        trades[sets] = _Trade(segments, split, sets, query.device)
    trade, copies = trades[sets], _key_copies(heads, key.shape[1], sets)

    def by_set(tensor: Tensor, copies: int = 1) -> Tensor:
        """[tokens * sets, heads of a set, D]"""
        tensor = tensor.squeeze(0)
        if copies > 1:
            tensor = take_rows(tensor, torch.arange(len(tensor) * copies, device=tensor.device) // copies)
        return tensor.transpose(0, 1).reshape(tokens * sets, -1, tensor.shape[2])

    query = trade.queries.send(by_set(query))
    key, value = (trade.keys.send(by_set(tensor, copies)) for tensor in (key, value))
    if variant.sinks is not None:
        variant = variant._replace(sinks=variant.sinks.view(sets, -1)[split.rank % sets])
    if len(query):
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output = packed_attention(query, key, value, trade.segments, variant).squeeze(0)
    else:  # the other ranks' backward passes wait for this one's
        output = query[..., :1] + key[:0, :1, :1] + value[:0, :1]
    return trade.queries.send_back(output, tokens * sets).view(1, tokens, heads, output.shape[2])


class _Trade:
    """Rank r takes set `r % sets` of the heads, with part `r // sets` of the queries and all keys."""

    def __init__(self, segments: Segments, split: Split, sets: int, device: torch.device) -> None:
        parts, everything = split.size // sets, np.arange(segments.tokens)
        self.segments, queries = copy(segments), [everything]
        if parts > 1:
            pieces = _pieces(segments, parts)
            part_of = np.empty(segments.tokens, np.int64)
            for part, count, path in pieces:
                part_of[path[-count:]] = part
            queries = members(part_of, parts)
            own = [(count, path) for part, count, path in pieces if part == split.rank // sets]
            self.segments.runs = [
                Run([own[index][0] for index in run], [own[index][1] for index in run], True, device)
                for run in runs_within([len(path) for _, path in own], 2 * segments.tokens)
            ]
        self.queries = _route(split, sets, queries, device)
        self.keys = _route(split, sets, [everything] * parts, device) if parts > 1 else self.queries


_TRADES: WeakKeyDictionary[Segments, dict[int, _Trade]] = WeakKeyDictionary()  # all layers of a pass share them


def _pieces(segments: Segments, parts: int) -> list[tuple[int, int, Integers]]:
    """In the row's order: each piece's part, its number of queries, and its keys' places, which end with the queries'.

    A part has an early piece of each sample and a late one, which between them see as many keys as any other two.
    """
    pieces, seen = [], 0
    for path in segments.paths:
        shared = int(np.count_nonzero(path < seen))
        bounds = shared + np.arange(2 * parts + 1) * (len(path) - shared) // (2 * parts)
        for seat, (start, end) in enumerate(pairwise(bounds.tolist())):
            pieces += [(min(seat, 2 * parts - 1 - seat), end - start, path[:end])] * (end > start)
        seen += len(path) - shared
    return pieces


def _route(split: Split, sets: int, places_of_parts: list[Integers], device: torch.device) -> Route:
    own_rows = [split.rows[places[split.owners[places] == split.rank]] for places in places_of_parts]
    sent = [rows * sets + chosen for rows in own_rows for chosen in range(sets)]
    return Route(sent, split.owners[places_of_parts[split.rank // sets]], split.group, device)
