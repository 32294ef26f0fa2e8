"""Causal attention over samples laid end to end. A prefix that they have in common appears only once.

It costs the sum of the samples' squares, and builds no mask for the row.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from posttrain.data.packing import Integers, runs_within
from posttrain.models.attention.fused import Run, fused_attention, has_kernel
from posttrain.models.attention.variant import Variant, attend
from posttrain.parallel.context import Split
from posttrain.prefetch import to_device

# Queries taken at a time where a mask or the scores must be written out.
_BLOCK = 512
_LARGEST_SHARED_MASK = 1 << 22  # values
# Each sample attends to a copy of its keys and values. The copies that exist at one time may be this many rows long.
_MOST_COPIED = 2


class Segments:
    """The samples of a row. Not a dataclass or a tuple, which FSDP and its like would take apart and rebuild.

    Sample i takes its first `shared[i]` positions from sample i - 1, and only the rest of it is in the row.
    `paths[i]` has the place in the row of each of its positions.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, shared: Sequence[int] | None = None) -> None:
        shared = shared or [0] * len(lengths)
        own = [np.arange(start, end) for start, end in zip(shared, lengths, strict=True)]
        self.positions = to_device(torch.from_numpy(np.concatenate(own)), device)
        self.paths: list[Integers] = []
        path, self.tokens = np.zeros(0, np.int64), 0
        for start, positions in zip(shared, own, strict=True):
            path = np.concatenate([path[:start], positions + (self.tokens - start)])
            self.paths.append(path)
            self.tokens += len(positions)
        queries = [len(positions) for positions in own if len(positions)]
        paths = [path for path, positions in zip(self.paths, own, strict=True) if len(positions)]
        copies = sum(map(len, paths)) > self.tokens
        self.runs = [
            Run([queries[index] for index in run], [paths[index] for index in run], copies, device)
            for run in runs_within([len(path) for path in paths], _MOST_COPIED * self.tokens)
        ]
        self.split: Split | None = None  # under context parallelism, the model sees only this rank's tokens
        self.was_seen = False  # set once the model has been given these boundaries in place of a mask


def take_rows(tensor: Tensor, places: Tensor) -> Tensor:
    """`tensor[places]`. The gradients of a row that is taken many times add up in at least fp32."""
    if tensor.dtype.itemsize < 4 and tensor.requires_grad:
        return _TakeRows.apply(tensor, places)
    return tensor.index_select(0, places)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Tensor) -> Tensor:
        ctx.shape, ctx.places = tensor.shape, places
        return tensor.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.places, grad.float()).to(grad.dtype), None


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, variant: Variant) -> Tensor:
    """[1, T, heads, D], from a query [1, heads, T, D], and a key and a value [1, key heads, T, D]."""
    if torch.amp.is_autocast_available(device := query.device.type) and torch.is_autocast_enabled(device):
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if len(segments.runs) == 1:
        return _attend_run(query, key, value, segments.runs[0], variant)[None]
    # Copies of a long prefix are made again in the backward pass: kept, they would outweigh the row's activations.
    pieces = zip(query.split([sum(run.queries) for run in segments.runs]), segments.runs, strict=True)
    return torch.cat([_recomputed(_attend_run, piece, key, value, run, variant) for piece, run in pieces])[None]


def _attend_run(query: Tensor, key: Tensor, value: Tensor, run: Run, variant: Variant) -> Tensor:
    """All are [tokens, heads, D]: the run's queries, and the whole row's keys and values."""
    if run.places is not None:
        key, value = (take_rows(tensor, run.places.to(tensor.device)) for tensor in (key, value))
    if has_kernel(query, value, variant):
        return fused_attention(query, key, value, run, variant)
    samples = zip(_apart(query, run.queries), _apart(key, run.keys), _apart(value, run.keys), strict=True)
    return _joined(
        [block.transpose(1, 2) for q, k, v in samples for block in _attend_blocks(q, k, v, variant)], 1
    ).squeeze(0)


def _apart(tensor: Tensor, lengths: list[int]) -> list[Tensor]:
    """[1, heads, length, D] each. One split, and not slices: every slice's gradient would be as long as the row."""
    return [piece.transpose(1, 2) for piece in tensor[None].split(lengths, 1)]


def _attend_blocks(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> list[Tensor]:
    """One sample's output, in blocks of [1, heads, queries, D]. The queries are the last of the keys' positions."""
    length, earlier = query.shape[2], key.shape[2] - query.shape[2]
    window = min(variant.window or key.shape[2], key.shape[2])
    if window == key.shape[2] and not variant.needs_scores:
        if not earlier:
            return [attend(query, key, value, None, variant)]
        if length > max(_BLOCK, earlier):  # idle queries cost less than a mask, behind which nothing is skipped
            return [attend(pad(query, (0, 0, earlier, 0)), key, value, None, variant)[:, :, earlier:]]
    if earlier >= window:
        key, value, earlier = key[:, :, earlier - window + 1 :], value[:, :, earlier - window + 1 :], window - 1
    if length <= _BLOCK and length * earlier <= _BLOCK**2:
        return [_attend_block(query, [key], [value], window, variant)]
    queries = query.split(_BLOCK, dim=2)
    keys, values = (tensor.split([earlier, *(block.shape[2] for block in queries)], dim=2) for tensor in (key, value))
    seen = (slice(max(0, (index * _BLOCK - window + 1) // _BLOCK + 1), index + 2) for index in range(len(queries)))
    # Only one block's scores and mask exist at a time.
    return [
        _recomputed(_attend_block, block, keys[blocks], values[blocks], window, variant)
        for block, blocks in zip(queries, seen, strict=True)
    ]


def _recomputed(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    return checkpoint(function, *arguments, use_reentrant=False) if torch.is_grad_enabled() else function(*arguments)


def _joined(pieces: Sequence[Tensor], dim: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def _attend_block(
    query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], window: int, variant: Variant
) -> Tensor:
    key, value = _joined(keys, 2), _joined(values, 2)
    is_shared = type(query) is Tensor and query.is_cpu and query.shape[2] * key.shape[2] <= _LARGEST_SHARED_MASK
    mask = (_shared_mask if is_shared else _mask)(query.shape[2], key.shape[2], window, query.dtype, query.device)
    return attend(query, key, value, mask, variant)


@torch.inference_mode(False)  # it may be used again in training
def _mask(queries: int, keys: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    earlier = keys - queries
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(earlier).triu_(earlier - window + 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


# A window's blocks all have one mask. Made anew for each, it would leave a gap in the heap behind every block's output.
_shared_mask = lru_cache(maxsize=2)(_mask)
