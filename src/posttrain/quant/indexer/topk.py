"""Top-k of bf16 scores, with one answer for any input on any device."""

import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.quant.indexer import topk_rows

# Columns are 32-bit in the kernel, with room for a last tile.
MAX_KEYS = 1 << 30


def top_k(scores: Tensor, k: int) -> Tensor:
    """The columns of the `k` highest of bf16 `scores` [..., T], as int64 [..., k] in ascending order.

    Among equal scores the lower column wins. Both zeros are equal, and NaN is highest. A score of -inf is never
    chosen, and the slots that stay unused hold -1 and come last.
    """
    if not isinstance(scores, Tensor) or scores.dtype != torch.bfloat16:
        raise ValueError(f"scores must be a bfloat16 tensor, got {getattr(scores, 'dtype', type(scores).__name__)}")
    if not scores.ndim or scores.shape[-1] > MAX_KEYS:
        raise ValueError(f"scores must have a last axis of at most {MAX_KEYS} keys, got shape {list(scores.shape)}")
    check_k(k)
    # An operator's dispatch takes about as long as the selection in one row.
    return (_top_k_op if torch.compiler.is_compiling() else _top_k)(scores.detach(), k)


def check_k(k: int) -> None:
    if not isinstance(k, int | torch.SymInt) or not 0 <= k <= MAX_KEYS:
        raise ValueError(f"k must be an integer from 0 to {MAX_KEYS}, got {k!r}")


def _top_k(scores: Tensor, k: int) -> Tensor:
    shape = (*scores.shape[:-1], k)
    if not k or not scores.numel():
        return scores.new_full(shape, -1, dtype=torch.int64)
    rows = scores.reshape(-1, scores.shape[-1])
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    if not use_triton(scores.device):
        return topk_rows.top_k_rows(rows, k).view(shape)
    from posttrain_kernels import topk

    return topk.top_k_rows(rows, k).view(shape)


_top_k_op = torch.library.custom_op("posttrain::top_k", _top_k, mutates_args=())


@_top_k_op.register_fake
def _selected_shape(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64)
