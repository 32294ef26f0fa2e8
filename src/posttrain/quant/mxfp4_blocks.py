"""MXFP4 in plain torch, a cache-sized block at a time.

Every tensor is contiguous and seen as [groups, width, inner], with a tile along the middle axis: the width is 32 for
values, 16 for packed codes and 1 for scales. Magnitudes are compared as int32 bits, which order as the floats do,
with infinity and NaN on top.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from posttrain_kernels.mxfp4_format import CARRY, LIMIT, MAGNITUDES, NAN_SCALE, ROUNDER, TILE

# Values in a block, for each thread. A block and its scratch should stay in a core's L2 cache.
BLOCK_VALUES = 1 << 16
DECODE_BLOCK_VALUES = 1 << 17
_ACCELERATOR_BLOCK_VALUES = 1 << 24

_INFINITY_BITS = 0x7F800000
# Below these magnitudes (2^100, and 2^15 for fp16) nothing saturates and no rounding constant overflows.
_ORDINARY_BITS = {torch.float32: 227 << 23, torch.bfloat16: 227 << 23, torch.float16: 142 << 23}
_PAIR_DTYPES = {1: torch.int16, 2: torch.int32, 4: torch.int64, 8: torch.complex128}


@cache
def _constant(value: float, dtype: torch.dtype = torch.int32) -> Tensor:
    """torch wraps and converts a Python number anew in every call, which takes as long as a small operation."""
    return torch.tensor(value, dtype=dtype, device="cpu")


def encode(x: Tensor, codes: Tensor, scales: Tensor, rule: str) -> None:
    for work, block_codes, block_scales in _loaded(x, codes, scales):
        work.encode(block_codes, block_scales, rule)


def round_to_grid(x: Tensor, out: Tensor, rule: str) -> None:
    """The values of `decode` after `encode`, without forming the codes."""
    for work, block_out in _loaded(x, out):
        if work.ordinary:
            work.round_to_grid(block_out, rule)
        else:
            codes, scales = torch.empty_like(work.bytes[:, ::2]), torch.empty_like(work.bytes[:, :1])
            work.encode(codes, scales, rule)
            decode(codes, scales, block_out)


def decode(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    look_up(_decoded_pairs(out.dtype, out.device), codes, scales, out)


def look_up(pairs: Tensor, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Decode by a table from `pair_table`, which has both values for every scale and every byte of codes."""
    index = None
    for block_out, block_codes, block_scales in _blocks(DECODE_BLOCK_VALUES, out, codes, scales):
        if index is None or index.shape != block_codes.shape:
            index = torch.empty(block_codes.shape, dtype=torch.int32, device=out.device)
        flat = index.copy_(block_codes).add_(block_scales.int(), alpha=256).view(-1)
        if out.shape[2] == 1 and out.is_contiguous():
            torch.index_select(pairs, 0, flat, out=block_out.view(-1).view(pairs.dtype))
        else:
            found = pairs.index_select(0, flat).view(out.dtype).view(*index.shape, 2)
            block_out.unflatten(1, (-1, 2)).copy_(found.transpose(2, 3))


def exact_values() -> Tensor:
    """float64 [256 scale bytes, 16 codes], on the CPU."""
    powers = [2.0 ** (byte - 127) for byte in range(NAN_SCALE)] + [torch.nan]
    signed = [*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]
    return torch.outer(*(torch.tensor(side, dtype=torch.float64, device="cpu") for side in (powers, signed)))


def pair_table(values: Tensor) -> Tensor:
    """From [256 scale bytes, 16 codes] to [256 * 256], where one wide element holds the two values of a byte."""
    low, high = torch.broadcast_tensors(values[:, None, :], values[:, :, None])
    return torch.stack([low, high], dim=-1).view(-1).view(_PAIR_DTYPES[values.itemsize])


@cache
def _decoded_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    return pair_table(exact_values().to(dtype)).to(device)


def _blocks(values_per_thread: int, values: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = values_per_thread * torch.get_num_threads() if values.is_cpu else _ACCELERATOR_BLOCK_VALUES
    tensors, tiles, inner = (values, *others), size // TILE, values.shape[2]
    if values.numel() <= size:
        yield tensors
    elif inner <= tiles:
        yield from zip(*(tensor.split(tiles // inner) for tensor in tensors), strict=True)
    else:
        for group in zip(*(tensor.split(1) for tensor in tensors), strict=True):
            yield from zip(*(tensor.split(tiles, dim=2) for tensor in group), strict=True)


class _Workspace:
    """Scratch for blocks of one shape. Its views are made once, because a view costs as much as a small operation."""

    def __init__(self, block: Tensor) -> None:
        self.dtype = block.dtype
        self.size, self.spare, self.widened = block.new_empty((3, *block.shape), dtype=torch.float32)
        self.size_bits, self.spare_bits = self.size.view(torch.int32), self.spare.view(torch.int32)
        self.bytes = torch.empty_like(self.size, dtype=torch.uint8)
        self.peak_bits = block.new_empty((len(block), 1, block.shape[2]), dtype=torch.int32)
        self.peak = self.peak_bits.view(torch.float32)

    def load(self, block: Tensor) -> None:
        self.signed = block if self.dtype == torch.float32 else self.widened.copy_(block)
        torch.abs(self.signed, out=self.size)
        torch.amax(self.size_bits, 1, keepdim=True, out=self.peak_bits)
        self.ordinary = int(self.peak_bits.max()) < _ORDINARY_BITS[self.dtype]

    def round_to_grid(self, out: Tensor, rule: str) -> None:
        """For ordinary blocks. It never divides by the scales, since each broadcast over a tile is slow."""
        self._scale_bits(rule).clamp_min_(1 << 22)
        if rule == "floor":
            torch.minimum(self.size, self.peak * 6, out=self.size)
        # The grid's step is half of the scale or of the size's power of two, whichever is more. Beside a rounder of
        # 2^23 steps, fp32 has no finer digit.
        torch.bitwise_and(self.size_bits, _constant(_INFINITY_BITS), out=self.spare_bits)
        torch.maximum(self.spare_bits, self.peak_bits, out=self.spare_bits)
        rounded = self.size.add_(self.spare, alpha=ROUNDER / 2).sub_(self.spare, alpha=ROUNDER / 2)
        if out.dtype == torch.float32:
            torch.copysign(rounded, self.signed, out=out)
        else:
            out.copy_(rounded.copysign_(self.signed))

    def encode(self, codes: Tensor, scales: Tensor, rule: str) -> None:
        if not self.ordinary:
            broken = self.peak_bits >= _INFINITY_BITS
            self.size.clamp_max_(LIMIT[self.dtype])
        scales.copy_(self._scale_bits(rule).clamp_min_(0) >> _constant(23))
        torch.sub(_constant(254 << 23), self.peak_bits, out=self.peak_bits)
        self.size.mul_(self.peak)
        if rule == "floor":
            self.size.clamp_max_(6)
        # As above, but each rounder's lowest bits start from the even code at which its grid would put zero.
        torch.bitwise_right_shift(self.size_bits, _constant(23), out=self.spare_bits).clamp_min_(127)
        torch.add(_constant((22 << 23) - 2 * 127), self.spare_bits, alpha=(1 << 23) + 2, out=self.spare_bits)
        self.size.add_(self.spare)
        minus_sign = torch.bitwise_right_shift(self.signed.view(torch.int32), _constant(31), out=self.spare_bits)
        # Narrowing an integer keeps its lowest byte.
        _pack(self.bytes.copy_(self.size_bits.sub_(minus_sign, alpha=8)), codes)
        if not self.ordinary:
            scales.masked_fill_(broken, NAN_SCALE)
            codes.masked_fill_(broken, 0)

    def _scale_bits(self, rule: str) -> Tensor:
        """Turns the peaks into the bits of their scales, which are 0 or less for 2^-127."""
        return self.peak_bits.add_(_constant(CARRY[rule] - (2 << 23))).bitwise_and_(_constant(-1 << 23))


def _loaded(x: Tensor, *others: Tensor) -> Iterator[tuple[Any, ...]]:
    """A workspace that holds each block of `x` in turn, and the matching blocks of the others."""
    work = None
    for block, *rest in _blocks(BLOCK_VALUES, x, *others):
        if work is None or work.size.shape != block.shape:
            work = _Workspace(block)
        work.load(block)
        yield work, *rest


def _pack(codes: Tensor, out: Tensor) -> None:
    if codes.shape[2] > 1:
        torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16, out=out)
    else:
        pairs = codes.view(-1).view(torch.int16)
        out.copy_(pairs.bitwise_or_(pairs >> _constant(4, torch.int16)).view(out.shape))


def check_value_dtype(dtype: torch.dtype) -> None:
    if dtype not in LIMIT and dtype != torch.float64:
        raise ValueError(f"dtype must be float32, bfloat16, float16 or float64, got {dtype}")
