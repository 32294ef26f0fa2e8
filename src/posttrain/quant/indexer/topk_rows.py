"""Top-k on the CPU, a row at a time so that it stays in the cache.

The k-th best of some groups' maxima is a floor for the k-th best score, and few scores reach it. Only those are looked
at one by one. numpy does the work, because its partition and nonzero are vectorised and torch's are not.
"""

import numpy as np
import torch
from torch import Tensor

from posttrain_kernels.topk_ranks import HIDDEN, MAGNITUDE_BITS, NAN

# With g groups for each score wanted, about k * (1 + 1 / (2 * g)) scores reach the floor.
GROUPS_PER_CHOICE = 4
MIN_GROUPS = 2048
_NEGATIVE_INFINITY_BITS = 0xFF80


def top_k_rows(scores: Tensor, k: int) -> Tensor:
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
