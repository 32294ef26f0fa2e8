"""What one of DeepSeek-V4's attention layers computes, from its own modules and for the tokens of a `Layout`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from posttrain.backend import use_triton
from posttrain.models.deepseek_v4.attend import KeyLists, Keys, aligned, attend, has_values, weights_on_last
from posttrain.models.deepseek_v4.layout import Layout
from posttrain.quant.indexer import attention_kl, index_scores, pack_keys, select_keys
from posttrain.quant.indexer.deepseek_v4 import head_weights, selector_of
from posttrain.quant.indexer.keys import as_records, from_records
from posttrain.quant.indexer.scores import select_unrounded

Rope = tuple[Tensor, Tensor]  # cos and sin, [1, tokens, rotated width]

# Pairs of a query and a listed key that the selection and the indexer's loss work on at one time.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1 << 20, 1 << 24
# Of the indexer's keys, for decoding rows that select together.
_COPIED_KEYS = 1 << 21


def attention_output(attention: Any, hidden: Tensor, rope: Rope, layout: Layout) -> Tensor:
    """[1, T, width], like `hidden`."""
    name, (cos, sin) = str(attention.layer_idx), rope
    low_rank = attention.q_a_norm(attention.q_a_proj(hidden))
    queries = _rotate(attention.q_b_norm(attention.q_b_proj(low_rank).unflatten(2, (attention.num_heads, -1))), rope)
    queries = queries.squeeze(0)
    own = _rotate(attention.kv_norm(attention.kv_proj(hidden)).unsqueeze(2), rope).flatten(0, 2)
    keys = [layout.window(f"{name}.window", own, attention.sliding_window)]
    if (compressor := attention.compressor) is not None:
        new = _compress(compressor, hidden, layout, f"{name}.compressor")
        keys.append(layout.entries(f"{name}.entries", new, compressor.compress_rate))
        if getattr(compressor, "indexer", None) is not None:
            keys[-1] = _index(attention, hidden.detach(), low_rank.detach(), queries.detach(), keys, layout)
    dropout = attention.attention_dropout if attention.training else 0.0
    mixed = attend(queries, keys, attention.sinks, attention.scaling, dropout)
    # The values were keys, and carry their rotation.
    groups = _rotate(mixed[None], (cos, -sin)).reshape(*hidden.shape[:2], attention.config.o_groups, -1)
    return attention.o_b_proj(attention.o_a_proj(groups).flatten(2))


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    """[1, T, heads, D]. How cos and sin are laid out differs between transformers' releases."""
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

    return apply_rotary_pos_emb(x, *rope, unsqueeze_dim=2)


def _compress(compressor: Any, hidden: Tensor, layout: Layout, name: str) -> Tensor:
    """[groups, D]: one entry for each group of tokens that ends in this pass. An indexer makes its keys so too."""
    rate, size = compressor.compress_rate, compressor.head_dim
    projected = torch.cat([compressor.kv_proj(hidden), compressor.gate_proj(hidden)], 2).squeeze(0)
    overlaps = projected.shape[1] == 4 * size
    members, positions = layout.groups(name, projected, rate, int(overlaps))
    values, gates = members.chunk(2, 2)
    gates = gates + compressor.position_bias.repeat(1 + overlaps, 1)
    if overlaps:  # a token has one half for the next group, and one for its own
        values = torch.cat([values[:, :rate, :size], values[:, rate:, size:]], 1)
        earlier = gates[:, :rate, :size].masked_fill(positions[:, None, None] == 0, -torch.inf)
        gates = torch.cat([earlier, gates[:, rate:, size:]], 1)
    entries = compressor.kv_norm((values * gates.softmax(1, dtype=torch.float32).to(values.dtype)).sum(1)[None])
    rope = compressor.rotary_emb(entries, position_ids=positions[None], layer_type="compress")
    return _rotate(entries.unsqueeze(2), rope).flatten(0, 2)


def _index(attention: Any, hidden: Tensor, low_rank: Tensor, queries: Tensor, keys: list[Keys], layout: Layout) -> Keys:
    """The entries that the indexer chooses. If it is being trained, its loss is left with its selector.

    Whether its keys are made must not depend on this rank's tokens, since other ranks wait for them.
    """
    indexer, name, (window, entries) = attention.compressor.indexer, f"{attention.layer_idx}.indexer", keys
    selector, lists = selector_of(indexer), layout.selections.get(name)
    learns = selector is not None and selector.loss is not None and torch.is_grad_enabled()
    if lists is not None and not learns:
        return Keys(entries.table, lists)
    with torch.set_grad_enabled(learns):
        new = _compress(indexer, hidden, layout, name)
        new = _as_mxfp4(new) if selector and not learns else new
        index_keys, visible = layout.entries(f"{name}_keys", new, indexer.compress_rate)
        takes_all = visible.longest <= indexer.index_topk or (selector is not None and selector.loss == "dense")
        if learns or not takes_all:
            rope = indexer.rotary_emb(hidden, position_ids=layout.positions[None], layer_type="compress")
            index_queries = _rotate(indexer.q_b_proj(low_rank).unflatten(2, (indexer.num_heads, -1)), rope).squeeze(0)
            weights = head_weights(indexer.scorer, hidden).squeeze(0)
    if takes_all:
        lists = visible
    elif lists is None:
        searched = Keys(_as_mxfp4(index_keys) if learns else index_keys, visible)
        lists = _select(index_queries, searched, weights, indexer, layout)
    if torch.is_grad_enabled():
        layout.selections[name] = lists
    chosen = Keys(entries.table, lists)
    if selector and learns:
        per_token = _indexer_kl(attention, queries, [window, chosen], index_queries, index_keys, weights)
        selector.offer(per_token[None], layout.multiplicity)
    return chosen


def _as_mxfp4(keys: Tensor) -> Tensor:
    return as_records(pack_keys(keys[None])).squeeze(0)


@torch.no_grad()
def _select(queries: Tensor, keys: Keys, weights: Tensor, indexer: Any, layout: Layout) -> KeyLists:
    """Each query's best keys. The table holds floats, or the records of MXFP4 keys."""
    (table, lists), k = keys, indexer.index_topk
    selected = lists.rows.new_empty((len(queries), k))
    chosen = KeyLists(selected.view(-1), np.arange(len(queries)) * k, lists.count.clip(max=k))
    if not has_values(queries):
        return chosen
    height = _height(queries, k)
    for at in range(0, len(queries), height):  # final for the queries that see no more than k
        selected[at : at + height] = lists.padded(slice(at, at + height), k)[0]
    for tokens, last, width in _searches(lists, indexer, layout, height):
        rows, _ = lists.padded(last, width)
        first, end = lists.bounds[:, tokens].reshape(2, len(rows), -1)
        own_queries, own_weights = (tensor[tokens].unflatten(0, first.shape) for tensor in (queries, weights))
        if table.dtype == torch.uint8:
            columns = select_keys(own_queries, from_records(table[rows]), own_weights, k, end - first)
        else:
            columns = select_unrounded(own_queries, table[rows], own_weights, k, end - first)
        selected[tokens] = rows.gather(1, columns.flatten(1)).view(-1, k)
    return chosen


def _searches(
    lists: KeyLists, indexer: Any, layout: Layout, height: int
) -> Iterator[tuple[slice | Tensor, slice | Tensor, int]]:
    """The queries that must choose, in batches: neighbours in a span, or the tokens of several spans of one.

    With each comes the last query of each span, which sees all that the others do, and the width of a row of scores.
    """
    alone, has_kernels = [], use_triton(lists.rows.device)
    for span, end in zip(layout.spans, accumulate(layout.lengths.tolist()), strict=True):
        choosing = int((lists.count[end - (span.stop - span.start) : end] > indexer.index_topk).sum())
        if choosing == 1 and has_kernels:
            alone.append(end - 1)
            continue
        for at in range(end - choosing, end, height):
            stop = min(at + height, end)
            # On a CPU, how torch breaks ties depends on a row's width. This is transformers' for the sample alone.
            width = aligned(int(lists.count[stop - 1])) if has_kernels else -(-span.length // indexer.compress_rate)
            yield slice(at, stop), slice(stop - 1, stop), width
    alone.sort(key=lambda token: -lists.count[token])
    while alone:
        width = aligned(int(lists.count[alone[0]]))
        count = max(1, _COPIED_KEYS // width)
        tokens, alone = layout.send(np.array(alone[:count])), alone[count:]
        yield tokens, tokens, width


def _height(queries: Tensor, width: int) -> int:
    return max(1, (_CPU_PAIRS if queries.is_cpu else _ACCELERATOR_PAIRS) // max(1, width))


def _indexer_kl(
    attention: Any, queries: Tensor, keys: list[Keys], index_queries: Tensor, index_keys: Tensor, weights: Tensor
) -> Tensor:
    """[T]: the KL from attention's weights on the last of `keys` to the indexer's. It keeps only its arguments."""
    (window, window_lists), (entries, lists), scale = *keys, attention.scaling
    height = _height(queries, lists.longest)

    def kl(part: slice, *tensors: Tensor) -> Tensor:
        own_queries, own_weights, index_keys, queries, sinks, window, entries = tensors
        rows, is_padding = lists.padded(part, lists.longest)
        among = rows.masked_fill(is_padding, -1)[None]
        scores = index_scores(own_queries[None], index_keys[None], own_weights[None], among=among, dtype=torch.float32)
        target = weights_on_last(queries, [Keys(window, window_lists), Keys(entries, lists)], sinks, scale, part)
        return attention_kl(scores.squeeze(0), target)

    shared = index_keys, queries, attention.sinks.detach(), window.detach(), entries.detach()
    pieces = zip(range(0, len(queries), height), index_queries.split(height), weights.split(height), strict=True)
    return torch.cat(
        [
            checkpoint(kl, slice(at, at + len(own[0])), *own, *shared, use_reentrant=False, preserve_rng_state=False)
            for at, *own in pieces
        ]
    )
