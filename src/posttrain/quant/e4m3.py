"""MXFP4 values in block-scaled FP8, without loss.

A block's scale puts the 6 of its largest tile at 384. E4M3's finest step is 2^-9, so the 0.5 of a tile whose scale is
2^14 times smaller is still exact.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant import mxfp4_blocks
from posttrain_kernels.mxfp4_format import E4M3_NAN, FP8_BLOCK, FP8_LIFT, NAN_SCALE, TILE

MAX_SPREAD = 14
_TILES_ACROSS = FP8_BLOCK // TILE
_SIXTEEN_MAGNITUDES = 0x7777777777777777


@dataclass(frozen=True, eq=False)
class FP8Tensor:
    """float8_e4m3fn `data`, to be multiplied by float32 `scales`: one power of two for each 128 x 128 block.

    Blocks span `dim` and the last other axis, which for a weight are its last two. Those at the edges may be smaller.
    """

    data: Tensor
    scales: Tensor
    dim: int = -1

    def __post_init__(self) -> None:
        if (self.data.dtype, self.scales.dtype) != (torch.float8_e4m3fn, torch.float32):
            raise ValueError(
                f"data must be float8_e4m3fn and scales float32, got {self.data.dtype} and {self.scales.dtype}"
            )
        data, scales = _as_matrices(self.data, self.dim), _as_matrices(self.scales, self.dim)
        if scales.shape != block_counts(data.shape) or data.device != scales.device or data.shape[-1] % TILE:
            raise ValueError(
                f"data needs a multiple of {TILE} values along dim {self.dim} and, on its device, one scale for each "
                f"128 x 128 block; got data {list(self.data.shape)} and scales {list(self.scales.shape)}"
            )

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        mxfp4_blocks.check_value_dtype(dtype)
        data, scales = _as_matrices(self.data, self.dim), _as_matrices(self.scales, self.dim)
        row_scales = scales.repeat_interleave(FP8_BLOCK, dim=-2)[..., : data.shape[-2], :]
        values = scale_rows(data.flatten(0, -2), row_scales.flatten(0, -2), dtype)
        return _restored(values.view(data.shape), self.data.ndim, self.dim)


def to_fp8(packed: Any) -> FP8Tensor:
    """Of an `MXFP4Tensor`. Waits for the device once, to learn whether every block has room."""
    codes, scales = _packed_matrices(packed)
    data = allocate((*codes.shape[:-1], codes.shape[-1] * 2), torch.uint8, codes.device)
    block_scales = codes.new_empty(block_counts(data.shape), dtype=torch.float32)
    if data.numel() and not data.is_meta:
        if use_triton(data.device):
            from posttrain_kernels import fp8

            lossy = codes.new_zeros((), dtype=torch.int32)
            fp8.from_mxfp4(codes, scales, data, block_scales, lossy)
            if lossy:
                BlockRanges(packed).check()
        else:
            ranges = BlockRanges(packed)
            ranges.check()
            block_scales = (ranges.scale_bytes.int() << 23).view(torch.float32)
            ranges.convert(data)
    data, block_scales = (_restored(part, packed.codes.ndim, packed.dim) for part in (data, block_scales))
    return FP8Tensor(data.view(torch.float8_e4m3fn), block_scales, packed.dim)


def block_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *((size + FP8_BLOCK - 1) // FP8_BLOCK for size in shape[-2:]))


def scale_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """E4M3 `data` [M, K] times `scales` [M, ceil(K / 128)]."""
    data, scales = data.contiguous(), scales.contiguous()
    if dtype != torch.float64 and data.numel() and use_triton(data.device):
        from posttrain_kernels import fp8

        out = data.new_empty(data.shape, dtype=dtype)
        fp8.scale_rows(data.view(torch.uint8), scales, out)
        return out
    values = allocate(data.shape, torch.promote_types(dtype, torch.float32), data.device).copy_(data)
    whole = data.shape[1] // FP8_BLOCK
    values[:, : whole * FP8_BLOCK].unflatten(1, (whole, FP8_BLOCK)).mul_(scales[:, :whole, None])
    if data.shape[1] % FP8_BLOCK:
        values[:, whole * FP8_BLOCK :].mul_(scales[:, whole:])
    return values.to(dtype)


class BlockRanges:
    """For each FP8 block of an `MXFP4Tensor` that is not empty: its scale byte, and how far its tiles' spread."""

    def __init__(self, packed: Any) -> None:
        self._packed = packed
        self._codes, self._scales = _packed_matrices(packed)
        aligned = self._codes.clone() if self._codes.storage_offset() % 8 else self._codes
        first, second = aligned.view(-1).view(torch.int64).view(*self._scales.shape, 2).unbind(-1)
        # A tile of zeros or of NaN is exact under any scale, so its own does not count.
        self._counts = ((first | second) & _SIXTEEN_MAGNITUDES).bool() & (self._scales != NAN_SCALE)
        largest = _block_maximum(self._scales * self._counts).short()
        smallest = 255 - _block_maximum(~self._scales * self._counts).short()
        self.spreads = (largest - smallest).clamp_min(0)
        self.scale_bytes = (largest - FP8_LIFT).clamp_min(1)

    def convert(self, out: Tensor) -> Tensor:
        """E4M3 bytes, with NaN for each value that does not fit."""
        rows, tiles = self._scales.shape[-2:]
        shared = self.scale_bytes.repeat_interleave(_TILES_ACROSS, -1).repeat_interleave(FP8_BLOCK, -2)
        relative = (self._scales - shared[..., :rows, :tiles] + 127).clamp(0, NAN_SCALE - 1).byte()
        relative.masked_fill_(self._scales == NAN_SCALE, NAN_SCALE)
        views = self._codes.view(-1, TILE // 2, 1), relative.view(-1, 1, 1), out.view(-1, TILE, 1)
        mxfp4_blocks.look_up(_e4m3_pairs(out.device), *views)
        return out

    def lossy(self) -> Tensor:
        """Which blocks would lose a value. A spread beyond the limit is harmless if the small tiles are coarse."""
        beyond = self.spreads > MAX_SPREAD
        if not beyond.any():
            return beyond
        data = self.convert(self._codes.new_empty((*self._scales.shape, TILE)))
        return _block_maximum((data == E4M3_NAN).any(-1) & self._counts)

    def check(self) -> None:
        if (lossy := self.lossy()).any():
            spread, block = self.widest(lossy)
            raise ValueError(
                f"FP8 cannot hold block {block} of this {list(self._packed.shape)} tensor, the values "
                f"{self._extent(block)}: its tile scales are 2^{spread} apart, and E4M3 has room for 2^{MAX_SPREAD} "
                f"({int(lossy.sum())} of {lossy.numel()} blocks would lose values)"
            )

    def widest(self, among: Tensor | bool = True) -> tuple[int, tuple[int, ...]]:
        """The largest spread, and its block's index in the FP8 tensor's scales."""
        spreads = _restored(self.spreads * among, self._packed.codes.ndim, self._packed.dim)
        place, shape = int(spreads.argmax()), spreads.shape
        return int(spreads.max()), tuple(
            place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)
        )

    def _extent(self, block: tuple[int, ...]) -> str:
        dim, parts = self._packed.dim, []
        for axis, (at, size) in enumerate(zip(block, self._packed.shape, strict=True), start=-len(block)):
            blocked = axis in (dim, -2 if dim == -1 else -1)
            parts.append(f"{at * FP8_BLOCK}:{min((at + 1) * FP8_BLOCK, size)}" if blocked else str(at))
        return f"[{', '.join(parts)}]"


def _block_maximum(tiles: Tensor) -> Tensor:
    """From unsigned values [..., rows, tiles] to one for each block."""
    padded = F.pad(tiles, (0, -tiles.shape[-1] % _TILES_ACROSS, 0, -tiles.shape[-2] % FP8_BLOCK))
    return padded.unflatten(-2, (-1, FP8_BLOCK)).amax(-2).unflatten(-1, (-1, _TILES_ACROSS)).amax(-1)


def _packed_matrices(packed: Any) -> tuple[Tensor, Tensor]:
    return _as_matrices(packed.codes, packed.dim).contiguous(), _as_matrices(packed.scales, packed.dim).contiguous()


def _as_matrices(x: Tensor, dim: int) -> Tensor:
    return torch.atleast_2d(x.movedim(dim, -1))


def _restored(matrices: Tensor, ndim: int, dim: int) -> Tensor:
    return matrices[0] if ndim == 1 else matrices.movedim(-1, dim).contiguous()


@cache
def _e4m3_pairs(device: torch.device) -> Tensor:
    exact = mxfp4_blocks.exact_values()
    rounded = exact.to(torch.float8_e4m3fn)
    return mxfp4_blocks.pair_table(rounded.view(torch.uint8).masked_fill(rounded.double() != exact, E4M3_NAN)).to(
        device
    )
