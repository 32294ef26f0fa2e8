"""Device functions that give the same numbers on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, to nearest even. bf16 is rounded on the bits, because the interpreter's cast truncates."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few units in the last place: a Pade approximant below 1, where the exponential form cancels."""
    size = tl.abs(x)
    square = tl.minimum(size, 1.0) * tl.minimum(size, 1.0)
    decay = tl.exp(-2.0 * size)
    above = tl.where(size < 1.0, size * (945.0 + square * (105.0 + square)), 1.0 - decay)
    below = tl.where(size < 1.0, 945.0 + square * (420.0 + square * 15.0), 1.0 + decay)
    return tl.where(x < 0, -above, above) / below
