"""Index scores and their gradients in plain torch, a bounded block of heads x queries x keys at a time.

Queries [B, S, H, D] hold MXFP4 values, weights are fp32 [B, S, H], and no `visible` count [B, S] exceeds T.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from posttrain import matmul
from posttrain.cpu.matmul import linear
from posttrain.quant.mxfp4 import MXFP4Tensor

# Dot products in a block on the CPU, for each thread, and the fewest keys that it spans.
BLOCK_DOTS = 1 << 18
MIN_BLOCK_KEYS = 512
_ACCELERATOR_BLOCK_DOTS = 1 << 26
# The backward pass takes whole rows of keys, and has three matmuls over which to spread each call.
_CPU_ROW_BLOCK_VALUES = 1 << 21


def score(queries: Tensor, codes: Tensor, scales: Tensor | None, weights: Tensor, visible: Tensor, out: Tensor) -> None:
    """Fill `out` [B, S, at least T]. Without `scales`, `codes` are the keys themselves."""
    _, count, heads, dim = queries.shape
    budget = BLOCK_DOTS * torch.get_num_threads() if out.is_cpu else _ACCELERATOR_BLOCK_DOTS
    span = max(1, min(codes.shape[1], max(MIN_BLOCK_KEYS, budget // max(count * heads, dim))))
    height = max(1, budget // (span * heads))
    queries = queries.float()
    out.fill_(-torch.inf)
    for sequence, counts in enumerate(visible.tolist()):
        parts = (tensor[sequence].split(height) for tensor in (queries, weights, visible[..., None], out))
        limits = [counts[start : start + height] for start in range(0, count, height)]
        blocks = list(zip(*parts, map(min, limits), map(max, limits), strict=True))
        for start in range(0, max(counts), span):
            tile = sequence, slice(start, start + span)
            keys = codes[tile].float() if scales is None else MXFP4Tensor(codes[tile], scales[tile]).dequantize()
            end = start + len(keys)
            for block, block_weights, block_visible, block_out, fewest, most in blocks:
                if most <= start:
                    continue
                with matmul.without_autocast(out.device):
                    dots = linear(block.reshape(-1, dim), keys).view(len(block), heads, -1)
                scores = _weigh_heads(dots, block_weights)
                if fewest < end:
                    scores.masked_fill_(torch.arange(start, end, device=out.device) >= block_visible, -torch.inf)
                block_out[:, start:end] = scores


def score_among(queries: Tensor, keys: Tensor, weights: Tensor, among: Tensor, out: Tensor) -> None:
    """Fill `out` [B, S, K] with the scores of the fp32 `keys` [B, T, D] that `among` names."""
    for rows, _, _, dots in _whole_rows(queries, keys, among):
        out[rows] = _weigh_heads(dots, weights[rows])


def gradients(
    grad: Tensor, queries: Tensor, keys: Tensor, weights: Tensor, among: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For the queries, the keys and the weights. The dot products are formed again rather than kept."""
    d_queries, d_keys, d_weights = (torch.zeros_like(tensor) for tensor in (queries, keys, weights))
    for rows, block, block_keys, dots in _whole_rows(queries, keys, among):
        upstream = grad[rows].float()[:, None, :]
        d_weights[rows] = (dots.relu_() @ upstream.mT).squeeze(2)
        d_dots = dots.sign_().mul_(upstream).mul_(weights[rows][..., None])
        d_queries[rows] = d_dots @ block_keys
        if among is None:
            d_keys[rows[0]].addmm_(d_dots.flatten(0, 1).T, block.flatten(0, 1))
        else:
            d_keys[rows[0]].index_add_(0, among[rows].flatten(), (d_dots.mT @ block).flatten(0, 1))
    return d_queries, d_keys, d_weights


def _whole_rows(
    queries: Tensor, keys: Tensor, among: Tensor | None
) -> Iterator[tuple[tuple[int, slice], Tensor, Tensor, Tensor]]:
    """For each block of queries: its index, its values, its keys ([T, D] or [rows, K, D]), and their dot products."""
    batch, count, heads, dim = queries.shape
    per_query = heads * keys.shape[1] if among is None else among.shape[2] * (heads + 2 * dim)
    if not per_query or not keys.shape[1]:
        return
    height = max(1, (_CPU_ROW_BLOCK_VALUES if keys.is_cpu else _ACCELERATOR_BLOCK_DOTS) // per_query)
    for sequence in range(batch):
        for start in range(0, count, height):
            rows = sequence, slice(start, start + height)
            block = queries[rows].float()
            block_keys = keys[sequence] if among is None else torch.nn.functional.embedding(among[rows], keys[sequence])
            yield rows, block, block_keys, block @ block_keys.mT


def _weigh_heads(dots: Tensor, weights: Tensor) -> Tensor:
    """[rows, H, keys] to [rows, keys], in place.

    The upper half of the heads is added to the lower until one is left, as in the kernel. A library's sum would choose
    its order by the shape, and a query could then pick other keys in training than it did in the rollout.
    """
    terms = dots.relu_().mul_(weights[..., None])
    heads = terms.shape[1]
    while heads > 1:
        half = 1 << (heads - 1).bit_length() - 1
        terms[:, : heads - half].add_(terms[:, half:heads])
        heads = half
    return terms[:, 0]
