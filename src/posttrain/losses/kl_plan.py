"""Decides, before the loop starts, which tokens and teachers each chunk of the fused KL takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from posttrain.losses.checks import check_values
from posttrain.losses.chunks import split_evenly, upload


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
    check_values("token_weight", weights[0], "token", negative=False)
    for index, row in enumerate(weights[1:]):
        check_values(f"targets[{index}].weight", np.where(weights[0] != 0, row, 0), "token", negative=False)
    return (weights[1:] > 0) & (weights[0] > 0)


def plan_chunks(active: np.ndarray, max_rows: int, device: torch.device) -> list[Chunk]:
    """Chunks of near-equal height over the tokens that have a teacher, sorted so that like tokens are adjacent."""
    counts = active.sum(axis=0)
    order = np.lexsort((*np.packbits(~active, axis=0)[::-1], counts))
    chunks = []
    for tokens in split_evenly(order[counts[order] > 0], max_rows):
        teachers = []
        for teacher, mask in enumerate(active[:, tokens]):
            rows = np.flatnonzero(mask)
            if len(rows):
                first, stop = int(rows[0]), int(rows[-1]) + 1
                place = slice(first, stop) if stop - first == len(rows) else upload(rows, device)
                teachers.append(TeacherRows(teacher, place))
        chunks.append(Chunk(upload(tokens, device), teachers, mixed=bool(counts[tokens].max() > 1)))
    return chunks
