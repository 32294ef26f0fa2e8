"""What the row steps in torch are made of.

Rows go a few at a time, so that all passes over them hit the cache. The work is in bits, because torch's exp2 is
up to four times as fast as its exp.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from posttrain.cpu.matmul import CACHED_VALUES
from posttrain.matmul import TILE_ROWS
from posttrain_kernels.logits import Logits

LN2 = math.log(2)


def negligible(like: Tensor) -> float:
    """Below this a value is lost in every sum, and as a denormal it would slow the matmuls that follow."""
    return torch.finfo(like.dtype).tiny * 2**24


def block_height(buffer: Tensor, scratch_buffers: int) -> int:
    count, vocab_size = buffer.shape
    height = torch.get_num_threads() * max(1, CACHED_VALUES // vocab_size) if buffer.is_cpu else count
    # The workspace reserves a sixteenth for scratch, and the room for a matmul's tiles is free by now.
    in_tiles = count * 3 * min(vocab_size, TILE_ROWS) // (scratch_buffers * vocab_size)
    return max(1, min(height, count, max(count // 32, in_tiles)))


def blocks(buffer: Tensor, scratch_buffers: int) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    """Slices of `buffer`'s rows, each with scratch space of its shape."""
    (count, vocab_size), height = buffer.shape, block_height(buffer, scratch_buffers)
    scratch = buffer.new_empty((scratch_buffers, height, vocab_size))
    whole = scratch.unbind()
    for start in range(0, count, height):
        yield slice(start, start + height), whole if start + height <= count else scratch[:, : count - start].unbind()


def centre(logits: Logits, rows: slice, out: Tensor, shift: Tensor, with_slope: bool = False) -> Tensor | None:
    """Write the logits in bits, and the shift that put each row's peak at 0. Returns the softcap's slope, if asked."""
    values, gain, slope = logits.products[rows], logits.scale, None
    if logits.bias is not None:
        values = torch.add(values, logits.bias, out=out)
    if logits.softcap is not None:
        values = torch.mul(values, logits.scale / logits.softcap, out=out).tanh_()
        gain = logits.softcap
        slope = values.square().neg_().add_(1) if with_slope else None
    gain /= logits.temperature * LN2
    torch.add(torch.amax(values, 1, keepdim=True, out=shift).mul_(-gain), values, alpha=gain, out=out)
    return slope


def exponentiate(bits: Tensor, mass: Tensor, total: Tensor) -> None:
    torch.sum(torch.exp2(bits, out=mass), 1, keepdim=True, out=total)


def dot(left: Tensor, right: Tensor, out: Tensor, scratch: Tensor) -> None:
    torch.sum(torch.mul(left, right, out=scratch), 1, keepdim=True, out=out)
