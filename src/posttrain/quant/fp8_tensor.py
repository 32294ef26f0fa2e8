"""MXFP4 values in block-scaled FP8 without loss, and how much room a tensor has for that.

A block's scale is its largest tile scale / 2^6, which puts that tile's 6 at 384, within E4M3's 448. E4M3's finest
step is 2^-9, so the 0.5 of a tile whose scale is 2^14 times smaller is still exact.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from posttrain import products
from posttrain.quant import mxfp4_blocks
from posttrain.quant.mxfp4 import MXFP4Tensor, ScaleRule, check_quantizable, quantize
from posttrain_kernels.mxfp4_format import E4M3_NAN, FP8_BLOCK, NAN_SCALE, TILE

MAX_SPREAD = 14
_LIFT = 6
_TILES_ACROSS = FP8_BLOCK // TILE


@dataclass(frozen=True, eq=False)
class FP8Tensor:
    """float8_e4m3fn `data`, to be multiplied by float32 `scales`: one power of two for each 128 x 128 block.

    Blocks span `dim` and the last other axis, which for a weight are its last two. Those at the edges may be smaller.
    """

    data: Tensor
    scales: Tensor
    dim: int = -1

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        data, scales = _as_matrices(self.data, self.dim), _as_matrices(self.scales, self.dim)
        row_scales = scales.repeat_interleave(FP8_BLOCK, dim=-2)[..., : data.shape[-2], :]
        return _restored(scale_rows(data, row_scales, dtype), self.data, self.dim)


@dataclass(frozen=True)
class Headroom:
    """`spread` is the largest difference between the exponents of two tile scales in one block, `worst_block`."""

    name: str
    spread: int
    worst_block: tuple[int, ...]
    lossless: bool

    @property
    def headroom(self) -> int:
        """How many more doublings the spread can take. From 0 up, `to_fp8` is sure to succeed."""
        return MAX_SPREAD - self.spread


class HeadroomReport(tuple[Headroom, ...]):
    """One `Headroom` for each tensor, the tightest first. It prints as a table."""

    def __str__(self) -> str:
        width = max(len(name) for name in ["tensor", *(row.name for row in self)])
        lines = [f"{'tensor':<{width}}  spread  headroom  lossless  worst block"]
        for row in self:
            lossless = "yes" if row.lossless else "NO"
            lines.append(f"{row.name:<{width}}  {row.spread:>6}  {row.headroom:>8}  {lossless:<8}  {row.worst_block}")
        return "\n".join(lines)


def fp8_headroom(
    tensors: Mapping[str, Tensor | MXFP4Tensor] | Iterable[tuple[str, Tensor | MXFP4Tensor]],
    dim: int = -1,
    scale_rule: ScaleRule = "rceil",
) -> HeadroomReport:
    """How far each named tensor is from losing a value in `to_fp8`. Dense tensors are quantized first, one at a time."""
    rows = []
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(tensor, MXFP4Tensor):
            check_quantizable(name, tensor, dim, scale_rule)
            tensor = quantize(tensor, dim, scale_rule)
        blocks = _Blocks(tensor)
        spreads = blocks.largest - blocks.smallest
        spread = max(int(spreads.max()), 0) if spreads.numel() else 0
        worst = blocks.index(spreads) if spreads.numel() else ()
        rows.append(Headroom(name, spread, worst, spread <= MAX_SPREAD or not blocks.inexact(blocks.convert()).any()))
    return HeadroomReport(sorted(rows, key=lambda row: row.headroom))


def to_fp8(packed: MXFP4Tensor) -> FP8Tensor:
    """Waits for the device once, to learn whether every block has room."""
    blocks = _Blocks(packed)
    data = blocks.convert()
    spreads = blocks.largest - blocks.smallest
    if not data.is_meta and (spreads > MAX_SPREAD).any() and (inexact := blocks.inexact(data)).any():
        spreads = spreads * inexact
        index = blocks.index(spreads)
        raise ValueError(
            f"FP8 cannot hold block {index} of this {list(packed.shape)} tensor, the values {blocks.extent(index)}: "
            f"its tile scales are 2^{int(spreads.max())} apart, and E4M3 has room for 2^{MAX_SPREAD} "
            f"({int(inexact.sum())} of {inexact.numel()} blocks would lose values)"
        )
    scales = (blocks.scale_bytes.int() << 23).view(torch.float32)
    data, scales = (_restored(each, packed.codes, packed.dim) for each in (data, scales))
    return FP8Tensor(data.view(torch.float8_e4m3fn), scales, packed.dim)


def scale_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """E4M3 `data` [..., K] times `scales` [..., ceil(K / 128)]."""
    values = data.to(torch.promote_types(dtype, torch.float32), memory_format=torch.contiguous_format)
    whole = data.shape[-1] // FP8_BLOCK
    values[..., : whole * FP8_BLOCK].unflatten(-1, (whole, FP8_BLOCK)).mul_(scales[..., :whole, None])
    if data.shape[-1] % FP8_BLOCK:
        values[..., whole * FP8_BLOCK :].mul_(scales[..., whole:])
    return values.to(dtype)


class _Blocks:
    """A packed tensor as matrices with tiles along their rows, and the range of the scale bytes in each block."""

    def __init__(self, packed: MXFP4Tensor) -> None:
        self.packed = packed
        self.codes = _as_matrices(packed.codes, packed.dim).contiguous()
        self.scales = _as_matrices(packed.scales, packed.dim).contiguous()
        # A tile of zeros or of NaN is exact under any scale, so its own does not count.
        halves = self.codes.view(-1).clone() if self.codes.storage_offset() % 8 else self.codes.view(-1)
        halves = halves.view(torch.int64).view(*self.scales.shape, 2) if halves.numel() else self.scales[..., None]
        self.counts = ((halves[..., 0] | halves[..., -1]) & 0x7777777777777777).bool() & (self.scales != NAN_SCALE)
        self.largest = _block_maximum(self.scales * self.counts).short()
        self.smallest = 255 - _block_maximum(~self.scales * self.counts).short()
        self.scale_bytes = (self.largest - _LIFT).clamp_min(1)

    def convert(self) -> Tensor:
        """E4M3 bytes, with NaN for each value that does not fit."""
        rows, tiles = self.scales.shape[-2:]
        own = self.scale_bytes.repeat_interleave(FP8_BLOCK, -2).repeat_interleave(_TILES_ACROSS, -1)[..., :rows, :tiles]
        relative = (self.scales - own + 127).clamp(0, NAN_SCALE - 1).byte()
        relative.masked_fill_(self.scales == NAN_SCALE, NAN_SCALE)
        data = products.allocate((*self.scales.shape[:-1], tiles * TILE), torch.uint8, self.codes.device)
        if data.numel():
            views = self.codes.view(-1, TILE // 2, 1), relative.view(-1, 1, 1), data.view(-1, TILE, 1)
            mxfp4_blocks.look_up(_e4m3_pairs(data.device), *views)
        return data

    def inexact(self, data: Tensor) -> Tensor:
        return _block_maximum((data == E4M3_NAN).unflatten(-1, (-1, TILE)).any(-1) & self.counts)

    def index(self, values: Tensor) -> tuple[int, ...]:
        """Where the block with the largest of `values` is in the FP8 tensor's scales."""
        values = _restored(values, self.packed.codes, self.packed.dim)
        return tuple(int(each) for each in torch.unravel_index(values.argmax(), values.shape))

    def extent(self, index: tuple[int, ...]) -> str:
        dim, parts = self.packed.dim, []
        for axis, (at, size) in enumerate(zip(index, self.packed.shape, strict=True), start=-len(index)):
            blocked = axis in (dim, -2 if dim == -1 else -1)
            parts.append(f"{at * FP8_BLOCK}:{min((at + 1) * FP8_BLOCK, size)}" if blocked else str(at))
        return f"[{', '.join(parts)}]"


def _block_maximum(tiles: Tensor) -> Tensor:
    """From [..., rows, tiles] of unsigned values to one for each block."""
    padded = F.pad(tiles, (0, -tiles.shape[-1] % _TILES_ACROSS, 0, -tiles.shape[-2] % FP8_BLOCK))
    *leading, rows, columns = padded.shape
    columns_of_blocks = padded.view(*leading, rows // FP8_BLOCK, FP8_BLOCK, columns).amax(-2)
    return columns_of_blocks.unflatten(-1, (columns // _TILES_ACROSS, _TILES_ACROSS)).amax(-1)


def _as_matrices(x: Tensor, dim: int) -> Tensor:
    return torch.atleast_2d(x.movedim(dim, -1))


def _restored(matrices: Tensor, like: Tensor, dim: int) -> Tensor:
    return matrices[0] if like.ndim == 1 else matrices.movedim(-1, dim).contiguous()


@cache
def _e4m3_pairs(device: torch.device) -> Tensor:
    exact = mxfp4_blocks.exact_values()
    rounded = exact.to(torch.float8_e4m3fn)
    return mxfp4_blocks.pair_table(rounded.view(torch.uint8).masked_fill(rounded.double() != exact, E4M3_NAN)).to(
        device
    )
