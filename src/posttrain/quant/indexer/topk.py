"""Top-k of bf16 scores, with one answer for any input on any device."""

import numpy as np
import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain_kernels.topk_ranks import HIDDEN, MAGNITUDE_BITS, NAN

# Columns are 32-bit in the kernel, with room for a last tile.
MAX_KEYS = 1 << 30
# With g groups for each score wanted, about k * (1 + 1 / (2 * g)) scores reach the floor.
GROUPS_PER_CHOICE = 4
MIN_GROUPS = 2048
_NEGATIVE_INFINITY_BITS = 0xFF80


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
        return _top_k_rows(rows, k).view(shape)
    from posttrain_kernels import topk

    return topk.top_k_rows(rows, k).view(shape)


_top_k_op = torch.library.custom_op("posttrain::top_k", _top_k, mutates_args=())


@_top_k_op.register_fake
def _selected_shape(scores: Tensor, k: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int64)


def _top_k_rows(scores: Tensor, k: int) -> Tensor:
    """On the CPU, a row at a time so that it stays in the cache.

    The k-th best of some groups' maxima is a floor for the k-th best score, and few scores reach it. Only those are
    looked at one by one. numpy does the work, because its partition and nonzero are vectorised and torch's are not.
    """
    out = np.full((len(scores), k), -1, np.int64)
    for bits, slots in zip(scores.view(torch.int16).cpu().numpy(), out, strict=True):
        columns = _best_columns(bits, k)
        slots[: len(columns)] = columns
    return torch.from_numpy(out).to(scores.device)


def _best_columns(bits: np.ndarray, k: int) -> np.ndarray:
    # Above zero, bits order as ranks do. That is enough unless the cut is lower or a NaN has its sign set.
    ranks, floor = bits, _floor(bits, k)
    if not 0 < floor < NAN or bits.view(np.uint16).max() > _NEGATIVE_INFINITY_BITS:
        ranks = _ranks(bits)
        floor = _floor(ranks, k)
    columns = _reaching(ranks, floor, k)
    if len(columns) <= k:
        return columns
    values = ranks.take(columns).astype(np.int32)
    np.minimum(values, NAN, out=values)
    cut = _kth_best(values, k)
    taken = values > cut
    ties = (values == cut).nonzero()[0]
    taken[ties[: k - np.count_nonzero(taken)]] = True
    return columns[taken]


def _floor(ranks: np.ndarray, k: int) -> int:
    """A rank that k scores reach, or else the lowest that may be chosen."""
    if len(ranks) <= k:
        return HIDDEN + 1
    # A group takes scores far apart, so a run of high scores lifts many groups.
    depth = max(1, len(ranks) // max(GROUPS_PER_CHOICE * k, MIN_GROUPS))
    peaks = np.maximum.reduce(ranks[: len(ranks) // depth * depth].reshape(depth, -1))
    return max(_kth_best(peaks, k), HIDDEN + 1)


def _kth_best(values: np.ndarray, k: int) -> int:
    values = values.astype(np.int32)  # 16-bit partitions are vectorised on fewer processors
    values.partition(len(values) - k)
    return int(values[-k])


def _reaching(ranks: np.ndarray, floor: int, k: int) -> np.ndarray:
    """The columns that reach the floor. Where many do, those that only tie with it after the first k are left out."""
    reached = ranks >= floor
    if np.count_nonzero(reached) > 4 * k:
        end = 2 * k
        while np.count_nonzero(reached[:end]) < k:
            end *= 2
        np.greater(ranks[end:], floor, out=reached[end:])
    return reached.nonzero()[0]


def _ranks(bits: np.ndarray) -> np.ndarray:
    ranks, signs = bits & MAGNITUDE_BITS, bits >> 15
    if ranks.max() >= NAN:
        signs[ranks >= NAN] = 0
        np.minimum(ranks, NAN, out=ranks)
    ranks ^= signs
    ranks -= signs
    return ranks
