"""Causal attention over samples laid end to end. It costs the sum of their squares and builds no mask for the row."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from posttrain.prefetch import to_device

# Queries taken at a time where a mask or the scores must be written out.
_BLOCK = 512


class Segments:
    """The samples of a row. Not a dataclass or a tuple, which FSDP and its like would take apart and rebuild."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.longest = list(lengths), max(lengths)
        self.bounds = to_device(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


class Variant(NamedTuple):
    scale: float | None = None
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax and has no value
    dropout: float = 0.0

    @property
    def needs_scores(self) -> bool:
        return self.softcap is not None or self.sinks is not None


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, variant: Variant) -> Tensor:
    """[1, T, heads, D], from a query [1, heads, T, D], and a key and a value [1, key heads, T, D]."""
    if torch.amp.is_autocast_available(device := query.device.type) and torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    if _has_flash_kernel(query, value, variant):
        return _flash(query, key, value, segments, variant)
    if query.is_cuda:  # of the fused kernels only flash takes grouped heads, and the unfused one keeps all the scores
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    # One split, and not a slice for each sample: every slice's gradient would be as long as the row.
    samples = zip(*(each.split(segments.lengths, dim=2) for each in (query, key, value)), strict=True)
    return torch.cat([block.transpose(1, 2) for q, k, v in samples for block in _attend(q, k, v, variant)], dim=1)


def _has_flash_kernel(query: Tensor, value: Tensor, variant: Variant) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and size == value.shape[-1] <= 256
        and size % 8 == 0
        and not (variant.needs_scores or variant.dropout)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, variant: Variant) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 takes no grouped heads here.
    query, key, value = (_for_each_head(each, query)[0].transpose(0, 1) for each in (query, key, value))
    bounds, longest = segments.bounds.to(query.device), segments.longest
    window = (-1 if variant.window is None else variant.window - 1, 0)
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=variant.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output[None]


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // tensor.shape[1]
    return tensor.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> list[Tensor]:
    """One sample's output, in blocks of [1, heads, queries, D]."""
    length = query.shape[2]
    window = min(variant.window or length, length)
    if window == length and not variant.needs_scores:
        return [_fused(query, key, value, None, variant)]
    if length <= _BLOCK:
        return [_attend_block(query, [key], [value], window, variant)]
    queries, keys, values = (each.split(_BLOCK, dim=2) for each in (query, key, value))
    # Computed again in the backward pass, so that only one block's scores and mask exist at a time.
    attend = partial(checkpoint, _attend_block, use_reentrant=False) if torch.is_grad_enabled() else _attend_block
    seen = (slice(max(0, index * _BLOCK - window + 1) // _BLOCK, index + 1) for index in range(len(queries)))
    return [attend(block, keys[each], values[each], window, variant) for block, each in zip(queries, seen, strict=True)]


def _attend_block(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], window: int, variant: Variant
) -> Tensor:
    """The queries are the last of the keys' positions."""
    key, value = torch.cat(list(keys), dim=2), torch.cat(list(values), dim=2)
    earlier = key.shape[2] - query.shape[2]
    visible = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_(earlier).triu_(earlier - window + 1)
    if not variant.needs_scores:
        return _fused(query, key, value, visible, variant)
    scores = query @ _for_each_head(key, query).mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if variant.scale is None else variant.scale)
    if variant.softcap is not None:
        scores = (scores / variant.softcap).tanh() * variant.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return torch.dropout(weights, variant.dropout, train=True) @ _for_each_head(value, query)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, variant: Variant) -> Tensor:
    return scaled_dot_product_attention(
        query,
        key,
        value,
        visible,
        variant.dropout,
        is_causal=visible is None,
        scale=variant.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
