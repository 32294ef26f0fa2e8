"""Decides, before the loop starts, which tokens and teachers each chunk of the fused KL takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class TeacherRows(NamedTuple):
    teacher: int
    rows: slice | Tensor  # within the chunk; a slice wherever they are adjacent


class Chunk(NamedTuple):
    tokens: Tensor  # [n], indices into the batch
    teachers: list[TeacherRows]
    mixed: bool  # some token has several teachers; if not, the teachers' rows are slices, one after another


def find_active(teacher_weight: Tensor, token_weight: Tensor) -> np.ndarray:
    """[K, N] booleans: where each teacher counts. This is the only time that the host waits for the device."""
    weights = torch.cat([token_weight.unsqueeze(0), teacher_weight]).cpu().numpy()
    bad = ~np.isfinite(weights) | (weights < 0)
    bad[1:] &= weights[0] != 0
    if bad.any():
        row, token = np.argwhere(bad)[0]
        name = f"targets[{row - 1}].weight" if row else "token_weight"
        raise ValueError(f"{name} must be finite and not negative, got {weights[row, token]} at token {token}")
    return (weights[1:] > 0) & (weights[0] > 0)


def plan_chunks(active: np.ndarray, max_rows: int, device: torch.device) -> list[Chunk]:
    """Chunks of near-equal height over the tokens that have a teacher, sorted so that like tokens are adjacent."""
    counts = active.sum(axis=0)
    order = np.lexsort((*np.packbits(~active, axis=0)[::-1], counts))
    order = order[counts[order] > 0]
    if not len(order):
        return []

    def upload(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(device, non_blocking=True)

    chunks = []
    for tokens in np.array_split(order, -(-len(order) // max_rows)):
        teachers = []
        for teacher, mask in enumerate(active[:, tokens]):
            rows = np.flatnonzero(mask)
            if len(rows):
                first, stop = int(rows[0]), int(rows[-1]) + 1
                teachers.append(TeacherRows(teacher, slice(first, stop) if stop - first == len(rows) else upload(rows)))
        chunks.append(Chunk(upload(tokens), teachers, mixed=bool(counts[tokens].max() > 1)))
    return chunks
