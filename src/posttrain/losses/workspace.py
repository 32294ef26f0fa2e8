"""The buffers that a fused loss reuses for every chunk, and how tall a budget lets them be."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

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
# Chunks of a multiple of this many rows leave no tile of a GPU's matmul part empty.
TILED_ROWS = 1024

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


class Spans(NamedTuple):
    """Logits are made `height` rows at a time. Their bf16 gradient goes through the head `span` rows at a time."""

    height: int
    span: int
    borrows: bool  # one span holds all tokens, so until its end the head's gradient can lend its memory to the logits

    def head_passes(self, tokens: int, trains_head: bool) -> int:
        """The traffic that depends on the plan, in reads of a bf16 head. Adding to the head's fp32 gradient is four."""
        return 2 * -(-tokens // self.height) + (5 if trains_head else 1) * -(-tokens // self.span)


def plan_spans(budget: int, tokens: int, vocab_size: int, width: int, buffers: int, head_gradient_bytes: int) -> Spans:
    """The plan that moves the fewest bytes, for `buffers` fp32 rows of logits a token. It may be to keep nothing."""
    plain = chunk_height(budget, vocab_size, width, [torch.float32] * buffers + [torch.bfloat16], torch.device("cuda"))
    budget -= budget // 16
    logit_row = 4 * buffers * padded(vocab_size)
    kept_row = 2 * padded(vocab_size) + 8 * width  # with its hidden state and that one's gradient
    plans = [Spans(plain, plain, borrows=False)]
    for height in range(TILED_ROWS, tokens, TILED_ROWS):
        if height * logit_row <= head_gradient_bytes and tokens * kept_row <= budget:
            plans.append(Spans(height, tokens, borrows=True))
        if (chunks := (budget - height * logit_row) // (height * kept_row)) > 0:
            plans.append(Spans(height, min(chunks * height, tokens), borrows=False))
    return min(plans, key=lambda plan: plan.head_passes(tokens, head_gradient_bytes > 0))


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
    size = rows * padded(vocab_size) * sum(dtype.itemsize for dtype in dtypes)
    memory = _spare.pop(device, None)  # taken out, so that another thread gets memory of its own
    if memory is None or memory.numel() < size:
        del memory
        with torch.inference_mode(False):
            memory = allocate((size,), torch.uint8, device)
    yield carve(memory, rows, vocab_size, dtypes)
    if device.type == "cpu":
        _spare[device] = memory


def carve(memory: Tensor, rows: int, vocab_size: int, dtypes: list[torch.dtype]) -> list[Tensor]:
    """Those buffers, from the start of any contiguous tensor that is large enough."""
    stride, memory = padded(vocab_size), memory.flatten().view(torch.uint8)
    starts = zip(accumulate((rows * stride * dtype.itemsize for dtype in dtypes), initial=0), dtypes, strict=False)
    return [memory[start:].view(dtype).as_strided((rows, vocab_size), (stride, 1)) for start, dtype in starts]


def release_workspace() -> None:
    """Free the CPU workspace that the fused losses keep from one call to the next."""
    _spare.clear()


def padded(vocab_size: int) -> int:
    return -(-vocab_size // ROW_ALIGNMENT) * ROW_ALIGNMENT
