"""How close each of a model's tensors is to losing a value on the way from MXFP4 to FP8."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from posttrain.quant.e4m3 import MAX_SPREAD, BlockRanges
from posttrain.quant.mxfp4 import MXFP4Tensor, ScaleRule, check_quantizable, quantize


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
    """The headroom of each named tensor. Dense ones are quantized first, one at a time, by `dim` and `scale_rule`."""
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise ValueError(f"tensors must be a dict of tensors or (name, tensor) pairs, got {type(tensors).__name__}")
    rows = []
    for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
        if not isinstance(tensor, MXFP4Tensor):
            check_quantizable(name, tensor, dim, scale_rule)
            tensor = quantize(tensor, dim, scale_rule)
        if tensor.nbytes:
            ranges = BlockRanges(tensor)
            rows.append(Headroom(name, *ranges.widest(), lossless=not ranges.lossy().any()))
        else:
            rows.append(Headroom(name, 0, (), lossless=True))
    return HeadroomReport(sorted(rows, key=lambda row: row.headroom))
