"""The packed matmul in plain torch: the weight is decoded and multiplied a cache-sized panel of rows at a time.

A table look-up takes one byte at a time, on one thread. Here every step is a vector operation. Two bytes of codes are
one 16-bit word, and each of its four codes is moved to where fp16 keeps a sign, an exponent's lowest two bits and a
fraction's highest bit, which makes it 2^-14 of its value. The four are not interleaved again: a panel's row has every
word's first value, then every word's second, and so on, and the inputs are put in that order instead.
"""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from posttrain.cpu.matmul import HAS_BF16, linear
from posttrain.quant import mxfp4_blocks
from posttrain_kernels.mxfp4_format import TILE

# Weights decoded at a time, for each thread. With few tokens the panel should stay in the L2 cache. With many, the
# matmul dominates, and it runs faster on a taller panel, and in bf16 if the inputs are and the processor has it.
_PANEL_VALUES = 1 << 17
_TALL_PANEL_VALUES = 1 << 20
_MANY_TOKENS = 64

_LIFT = 14
_LARGEST_LIFTED_SCALE = 254 - _LIFT


def multiply(
    inputs: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    count, width = inputs.shape
    spans = list(pairwise([0, count] if offsets is None else [0, *offsets.tolist()]))
    for expert, (start, end) in enumerate(spans):
        if not start <= end <= count:
            raise ValueError(
                f"offsets must rise from 0 to at most the {count} rows of inputs, "
                f"but expert {expert} has rows {start} to {end}"
            )
    out[spans[-1][1] :] = 0
    many = max(end - start for start, end in spans) >= _MANY_TOKENS
    values = (_TALL_PANEL_VALUES if many else _PANEL_VALUES) * torch.get_num_threads()
    height = min(max(values // width // 16, 1) * 16, codes.shape[1])
    # A bias would be added to a sum that is already rounded.
    in_bf16 = many and HAS_BF16 and inputs.is_cpu and inputs.dtype == torch.bfloat16 and bias is None
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    inputs = inputs.unflatten(1, (-1, 4)).mT.reshape(count, width).to(dtype).contiguous()
    panels = {rows: _Panel(rows, width, dtype, out.device) for rows in {height, codes.shape[1] % height} if rows}

    for expert, (start, end) in enumerate(spans):
        if start == end:
            continue
        routed, own_codes, own_scales = inputs[start:end], codes[expert].contiguous(), scales[expert].contiguous()
        if int(own_scales.max()) > _LARGEST_LIFTED_SCALE or own_codes.storage_offset() % 2:
            decode, sources = _Panel.look_up, (own_codes, own_scales)
        else:
            # Each scale eight times, once for each word of its tile.
            repeated = own_scales.long().mul_(0x0101010101010101).view(torch.uint8)
            decode, sources = _Panel.shift, (own_codes.view(torch.int16).unsqueeze(1), repeated.unsqueeze(1))
        pieces = zip(*(source.split(height) for source in sources), strict=True)
        total = torch.cat([linear(routed, decode(panels[piece[0].shape[0]], *piece)) for piece in pieces], dim=1)
        out[start:end] = total if bias is None else total.add_(bias[expert])


class _Panel:
    """Scratch for panels of one height. Its views are made once, because a view costs as much as a small operation."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._words = torch.empty((rows, 4, width // 4), dtype=torch.int16, device=device)
        self._halves = self._words.view(torch.float16)
        self._values = torch.empty_like(self._words, dtype=torch.float32)
        self._scale_bits = self._words.new_empty((rows, 1, width // 4), dtype=torch.int32)
        self._scales = self._scale_bits.view(torch.float32)
        self._narrow = self._words.view(dtype) if dtype.itemsize == 2 else None
        self._matrix = (self._values if self._narrow is None else self._narrow).view(rows, width)

    def shift(self, codes: Tensor, scales: Tensor) -> Tensor:
        """From `codes` as int16 words and a scale byte for each, both [rows, 1, width / 4]."""
        to_the_top, gap, mask, lift = _constants(codes.device)
        # Shifting down copies the sign into the gap, which the mask clears along with the other codes.
        torch.mul(codes, to_the_top, out=self._words).bitwise_right_shift_(gap).bitwise_and_(mask)
        torch.add(lift, self._scale_bits.copy_(scales), alpha=1 << 23, out=self._scale_bits)
        self._values.copy_(self._halves).mul_(self._scales)
        return self._finish()

    def look_up(self, codes: Tensor, scales: Tensor) -> Tensor:
        """For any bytes, NaN and the largest scales included."""
        values = self._values.new_empty((scales.numel(), TILE, 1))
        mxfp4_blocks.decode(codes.view(-1, TILE // 2, 1), scales.view(-1, 1, 1), values)
        self._values.copy_(values.view(len(codes), -1, 4).mT)
        return self._finish()

    def _finish(self) -> Tensor:
        if self._narrow is not None:
            self._narrow.copy_(self._values)
        return self._matrix


@cache
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    words = [[1 << 12], [1 << 8], [1 << 4], [1]], 3, 0x8E00 - (1 << 16)
    lift = torch.tensor(_LIFT << 23, dtype=torch.int32, device=device)
    return *(torch.tensor(word, dtype=torch.int16, device=device) for word in words), lift
