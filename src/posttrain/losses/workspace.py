"""The buffers that a fused loss reuses for every chunk, and how tall a budget lets them be."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from posttrain import matmul
from posttrain.memory import allocate
from posttrain_kernels.logits import ROW_ALIGNMENT

_CPU_BUDGET = 512 << 20
# With a bf16 head of 151936 x 4096, this and the fp32 sum of its gradient stay within 4 GiB beside that gradient.
CUDA_BUDGET = 2816 << 20
# Taller chunks make CPU matmuls no faster, and every new page has to be cleared.
_CPU_MAX_ROWS = 512

# Fresh CPU pages can cost a quarter of a call. On CUDA, torch's allocator does the keeping.
_spare: dict[torch.device, Tensor] = {}


def default_budget(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BUDGET
    return min(CUDA_BUDGET, torch.cuda.get_device_properties(device).total_memory // 16)


def chunk_height(
    budget: int | None, vocab_size: int, width: int, buffer_dtypes: list[torch.dtype], device: torch.device
) -> int:
    """The most rows that fit `budget` bytes, given one [rows, V] buffer per dtype and hidden states of `width`."""
    budget = budget or default_budget(device)
    widest = max(dtype.itemsize for dtype in buffer_dtypes)
    # Beside its logits a row has copies of its hidden states and their gradient, and its part of a matmul's tile.
    per_row = padded(vocab_size) * sum(dtype.itemsize for dtype in buffer_dtypes)
    per_row += widest * (6 * width + 3 * min(vocab_size, matmul.TILE_ROWS))
    rows = (budget - budget // 16) // per_row  # the rest is for the row step's scratch and for weight tiles
    if rows < 1:
        raise ValueError(f"workspace_bytes is {budget}, but a single token needs {per_row * 16 // 15 + 1}")
    return min(rows, _CPU_MAX_ROWS) if device.type == "cpu" else rows


def gathered_rows(budget: int | None, width: int, device: torch.device) -> int:
    """How many rows of a head to copy out at once. They and their gradient fit the sixteenth kept for tiles."""
    rows = (budget or default_budget(device)) // 16 // (8 * max(width, 1))
    if device.type == "cpu":
        rows = min(rows, matmul.TILE_ROWS)
    return max(rows // ROW_ALIGNMENT, 1) * ROW_ALIGNMENT


@contextmanager
def logit_buffers(
    rows: int, vocab_size: int, dtypes: list[torch.dtype], device: torch.device
) -> Iterator[list[Tensor]]:
    """One [rows, V] buffer per dtype, with every row aligned."""
    stride = padded(vocab_size)
    sizes = [rows * stride * dtype.itemsize for dtype in dtypes]
    memory = _spare.pop(device, None)  # taken out, so that another thread gets memory of its own
    if memory is None or memory.numel() < sum(sizes):
        del memory
        with torch.inference_mode(False):
            memory = allocate((sum(sizes),), torch.uint8, device)
    starts = zip(accumulate(sizes, initial=0), dtypes, strict=False)
    yield [memory[start:].view(dtype).as_strided((rows, vocab_size), (stride, 1)) for start, dtype in starts]
    if device.type == "cpu":
        _spare[device] = memory


def release_workspace() -> None:
    """Free the CPU workspace that the fused losses keep from one call to the next."""
    _spare.clear()


def padded(vocab_size: int) -> int:
    return -(-vocab_size // ROW_ALIGNMENT) * ROW_ALIGNMENT
