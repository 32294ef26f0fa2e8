"""Index scores, sum over heads of weight * relu(q . k) with q and k rotated and in MXFP4, and the keys they select."""

from typing import Any

import torch
from torch import Tensor

from posttrain import matmul
from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant.indexer import score_blocks
from posttrain.quant.indexer.keys import HEAD_DIMS, check_head_dim, hadamard, pack_keys
from posttrain.quant.indexer.topk import check_k, top_k
from posttrain.quant.mxfp4 import MXFP4Tensor, check_float, fake_quantize, quantize

MAX_HEADS = 128
# `select_keys` holds this many scores and rounded query values at a time, or those of one query in each sequence.
CPU_CHUNK_VALUES = 1 << 23
ACCELERATOR_CHUNK_VALUES = 1 << 27
# The top-k kernel's loads are vectorised for rows of a multiple of this.
_ROW_ALIGNMENT = 16
# In rows this many times as long as k, the CPU's `torch.topk` uses a heap, and breaks ties alike whatever -inf follow.
_HEAP_ROW = 64


def index_scores(
    queries: Tensor,
    keys: Tensor | MXFP4Tensor,
    weights: Tensor,
    visible: Tensor | None = None,
    *,
    among: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Scores [B, S, T] of queries [B, S, H, D] with head weights [B, S, H], for keys [B, T, D] or their packed form.

    A query sees the first `visible[b, s]` keys, and the rest score -inf. With `among` [B, S, K], such as `select_keys`
    returns, only those keys are scored: the result is [B, S, K], and -inf where an index names no visible key.
    Gradients pass straight through the rounding, to the queries, the weights, and keys that are not packed.
    """
    visible = _check(queries, keys, weights, visible)
    if dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"dtype must be bfloat16 or float32, got {dtype}")
    if among is not None:
        _check_integers("among", among, queries.device)
        if among.ndim != 3 or among.shape[:2] != visible.shape:
            raise ValueError(f"among must be [{len(visible)}, {visible.shape[1]}, any], got {list(among.shape)}")
        among = torch.where((among >= 0) & (among < visible[..., None]), among.long(), -1)
    rotated = None
    if isinstance(keys, Tensor):
        rotated = hadamard(keys)
        keys = quantize(rotated)
    rounded = fake_quantize(hadamard(queries))
    return _scores_op(rounded, rotated, weights.float(), keys.codes, keys.scales, visible, among, dtype)


def attention_kl(scores: Tensor, attention: Tensor) -> Tensor:
    """KL(attention || softmax(scores)) along the last axis, in fp32 nats. Only `scores` gets a gradient.

    `attention` has the same shape: the weight that each key got, summed over heads. It is normalised here, over the
    keys whose score is not -inf. A query without such keys, or without weight on them, gives 0.
    """
    check_float("scores", scores)
    check_float("attention", attention)
    if not scores.ndim or scores.shape != attention.shape or scores.device != attention.device:
        raise ValueError(
            f"scores and attention must have one shape [..., keys] and one device, got {list(scores.shape)} on "
            f"{scores.device} and {list(attention.shape)} on {attention.device}"
        )
    hidden = scores == -torch.inf
    mass = attention.detach().float().masked_fill(hidden, 0)
    total = mass.sum(-1, keepdim=True)
    target = mass / total.masked_fill(total == 0, 1)
    # A finite stand-in keeps NaN out of the rows that are hidden altogether.
    log_probs = scores.float().masked_fill(hidden, torch.finfo(torch.float32).min).log_softmax(-1)
    return (torch.xlogy(target, target) - target * log_probs).sum(-1)


def select_keys(
    queries: Tensor, keys: Tensor | MXFP4Tensor, weights: Tensor, k: int, visible: Tensor | None = None
) -> Tensor:
    """`top_k(index_scores(queries, keys, weights, visible), k)`, holding the scores of only a few queries at a time."""
    visible = _check(queries, keys, weights, visible)
    check_k(k)
    packed = pack_keys(keys) if isinstance(keys, Tensor) else keys
    return _select_op(queries.detach(), weights.detach().float(), packed.codes, packed.scales, visible, k)


@torch.no_grad()
def select_unrounded(queries: Tensor, keys: Tensor, weights: Tensor, k: int, visible: Tensor) -> Tensor:
    """As `select_keys`, but as transformers selects: by `torch.topk` of fp32 scores, with nothing rotated or rounded.

    Each query must see at least `k` keys. The columns come in no order.
    """
    batch, count, _, _ = queries.shape
    keys, visible = keys.to(queries.dtype), visible.int()
    budget = CPU_CHUNK_VALUES if queries.is_cpu else ACCELERATOR_CHUNK_VALUES
    height = max(1, min(count, budget // (2 * batch * keys.shape[1])))
    buffer = allocate((batch * height * keys.shape[1],), torch.float32, queries.device)
    out = queries.new_empty((batch, count, k), dtype=torch.int64)
    for start in range(0, count, height):
        rows, width = slice(start, start + height), keys.shape[1]
        if queries.is_cpu:
            width = min(width, max(int(visible[:, rows].max()), _HEAP_ROW * k))
        scores = buffer[: visible[:, rows].numel() * width].view(batch, -1, width)
        _score(queries[:, rows], keys[:, :width], None, weights[:, rows], visible[:, rows], scores)
        out[:, rows] = scores.topk(k, sorted=False).indices
    return out


def check_heads(heads: int, head_dim: int) -> None:
    check_head_dim(head_dim)
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"the indexer must have from 1 to {MAX_HEADS} heads, got {heads}")


def _check(queries: Tensor, keys: Tensor | MXFP4Tensor, weights: Tensor, visible: Tensor | None) -> Tensor:
    """Returns the visible counts as int32 [B, S], from 0 to T."""
    check_float("queries", queries)
    check_float("weights", weights)
    if not isinstance(keys, MXFP4Tensor):
        check_float("keys", keys)
    elif keys.dim != -1:
        raise ValueError(f"packed keys must be tiled along their last axis, got dim {keys.dim}")
    if queries.ndim != 4:
        raise ValueError(f"queries must be [batch, queries, heads, head_dim], got shape {list(queries.shape)}")
    batch, count, heads, dim = queries.shape
    check_heads(heads, dim)
    if len(keys.shape) != 3 or keys.shape[::2] != (batch, dim):
        raise ValueError(f"keys must be [{batch}, any, {dim}] to match the queries, got {list(keys.shape)}")
    if weights.shape != queries.shape[:3]:
        raise ValueError(f"weights must be {list(queries.shape[:3])} to match the queries, got {list(weights.shape)}")
    if not queries.device == keys.device == weights.device:
        raise ValueError(f"queries are on {queries.device}, keys on {keys.device} and weights on {weights.device}")
    if visible is None:
        return queries.new_full((batch, count), keys.shape[1], dtype=torch.int32)
    _check_integers("visible", visible, queries.device)
    if visible.shape not in ((count,), (1, count), (batch, count)):
        raise ValueError(f"visible must be [{batch}, {count}] or [{count}], got {list(visible.shape)}")
    return visible.clamp(0, keys.shape[1]).int().expand(batch, count)


def _check_integers(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64) or x.device != device:
        got = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be an int32 or int64 tensor on {device}, got {got}")


def _score(
    queries: Tensor, codes: Tensor, scales: Tensor | None, weights: Tensor, visible: Tensor, out: Tensor
) -> None:
    """Without `scales`, `codes` are the keys themselves."""
    if not out.numel():
        return
    _, _, heads, dim = queries.shape
    fits_kernel = scales is not None or (queries.dtype == torch.bfloat16 and dim in HEAD_DIMS and heads <= MAX_HEADS)
    if fits_kernel and use_triton(out.device):
        from posttrain_kernels import indexer

        indexer.score(queries, codes, scales, weights, visible, out)
    else:
        score_blocks.score(queries, codes, scales, weights, visible, out)


def _select(queries: Tensor, weights: Tensor, codes: Tensor, scales: Tensor, visible: Tensor, k: int) -> Tensor:
    batch, count, heads, dim = queries.shape
    width = -(-codes.shape[1] // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    budget = CPU_CHUNK_VALUES if queries.is_cpu else ACCELERATOR_CHUNK_VALUES
    height = max(1, min(count, budget // max(1, batch * (width + 4 * heads * dim))))
    buffer = allocate((batch * height * width,), torch.bfloat16, queries.device)
    out = queries.new_empty((batch, count, k), dtype=torch.int64)
    for start in range(0, count, height):
        rows = slice(start, start + height)
        rounded = fake_quantize(hadamard(queries[:, rows]))
        scores = buffer[: batch * rounded.shape[1] * width].view(*rounded.shape[:2], width)
        _score(rounded, codes, scales, weights[:, rows], visible[:, rows], scores)
        out[:, rows] = top_k(scores, k)
    return out


_select_op = torch.library.custom_op("posttrain::select_keys", _select, mutates_args=())


@_select_op.register_fake
def _selection_shape(queries: Tensor, *rest: Any) -> Tensor:
    return queries.new_empty((*queries.shape[:2], rest[-1]), dtype=torch.int64)


@torch.library.custom_op("posttrain::index_scores", mutates_args=())
def _scores_op(
    queries: Tensor,
    rotated_keys: Tensor | None,
    weights: Tensor,
    codes: Tensor,
    scales: Tensor,
    visible: Tensor,
    among: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`rotated_keys` is not read: it is what `codes` and `scales` were rounded from, and takes their gradient."""
    out = _empty_scores(queries, rotated_keys, weights, codes, scales, visible, among, dtype)
    if among is None:
        _score(queries, codes, scales, weights, visible, out)
        return out
    with matmul.without_autocast(out.device):
        score_blocks.score_among(queries, MXFP4Tensor(codes, scales).dequantize(), weights, among.clamp_min(0), out)
    return out.masked_fill_(among < 0, -torch.inf)


def _empty_scores(queries: Tensor, *rest: Any) -> Tensor:
    _, _, codes, _, _, among, dtype = rest
    return queries.new_empty((*queries.shape[:2], codes.shape[1] if among is None else among.shape[2]), dtype=dtype)


@torch.library.custom_op("posttrain::index_scores_backward", mutates_args=())
def _gradients_op(
    grad: Tensor, queries: Tensor, weights: Tensor, codes: Tensor, scales: Tensor, visible: Tensor, among: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if among is None:
        hidden = torch.arange(codes.shape[1], device=grad.device) >= visible[..., None]
    else:
        hidden, among = among < 0, among.clamp_min(0)
    keys = MXFP4Tensor(codes, scales).dequantize()
    with matmul.without_autocast(grad.device):
        return score_blocks.gradients(grad.masked_fill(hidden, 0), queries, keys, weights, among)


@_gradients_op.register_fake
def _gradient_shapes(grad: Tensor, queries: Tensor, weights: Tensor, codes: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(queries), weights.new_empty((*codes.shape[:2], queries.shape[3])), torch.empty_like(weights)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[2:-1])


def _pass_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    d_queries, d_keys, d_weights = _gradients_op(grad, *ctx.saved_tensors)
    return d_queries, d_keys if ctx.needs_input_grad[1] else None, d_weights, None, None, None, None, None


_scores_op.register_fake(_empty_scores)
_scores_op.register_autograd(_pass_gradients, setup_context=_save_operands)
