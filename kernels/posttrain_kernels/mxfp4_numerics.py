"""Device functions for MXFP4. A block of tiles is fp32 [T, 32]; codes and scale bytes are held as int32.

CARRY and LIMIT come from the tables of those names in `mxfp4_format`, by scale rule and by the input's dtype.
"""

import triton
import triton.language as tl

from posttrain_kernels import mxfp4_format

TILE = tl.constexpr(mxfp4_format.TILE)
NAN_SCALE = tl.constexpr(mxfp4_format.NAN_SCALE)
_ROUNDER = tl.constexpr(mxfp4_format.ROUNDER)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To fp32. bf16 is widened on the bits, because the interpreter's cast loses subnormals."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow_exact(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, for MXFP4 values and scales. bf16 holds them all, so it needs no rounding."""
    if dtype == tl.bfloat16:
        return (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def scale_values(scales: tl.tensor) -> tl.tensor:
    """E8M0 bytes as fp32. Byte 0 is the subnormal 2^-127, and byte 255 is NaN."""
    scales = scales.to(tl.int32)
    bits = (scales << 23) | tl.where((scales == 0) | (scales == NAN_SCALE), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def code_values(codes: tl.tensor) -> tl.tensor:
    """E2M1 codes, one in the low nibble of each element, as fp32. Higher bits are ignored."""
    codes = codes.to(tl.int32)
    # Placed in fp16's sign and lowest exponent bits, a code reads as its value / 2^14.
    bits = ((codes & 8) << 12) | ((codes & 7) << 9)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _normalise(x: tl.tensor, CARRY: tl.constexpr, LIMIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Magnitudes [T, 32] in units of their tile's scale, saturated, and the scale bytes [T]."""
    # Integers order as the magnitudes do, and unlike the maximum of floats, theirs keeps NaN.
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
    scales = tl.maximum((peak + (CARRY - (2 << 23))) >> 23, 0)
    inverse = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    largest = tl.minimum(tl.minimum(inverse, 1.0) * LIMIT, 6.0)
    return tl.minimum(tl.abs(x) * inverse[:, None], largest[:, None]), tl.where(peak < 0x7F800000, scales, NAN_SCALE)


@triton.jit
def encode_tiles(x: tl.tensor, CARRY: tl.constexpr, LIMIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Codes [T, 32] and scale bytes [T]. A tile that holds NaN or infinity gets the NaN scale and zero codes."""
    size, scales = _normalise(x, CARRY, LIMIT)
    # The code is a concave function of the size: the least of three lines, each rounded by its addition.
    lines = tl.minimum(tl.minimum(size * 2.0 + _ROUNDER, size + (_ROUNDER + 2)), size * 0.5 + (_ROUNDER + 4))
    codes = lines.to(tl.int32, bitcast=True) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)
    return codes & tl.where(scales == NAN_SCALE, 0, 15)[:, None], scales


@triton.jit
def round_tiles(x: tl.tensor, CARRY: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """The values of `decode_tiles` after `encode_tiles`, without forming the codes."""
    size, scales = _normalise(x, CARRY, LIMIT)
    # The grid's step is half of the size's power of two, and at least 0.5. Beside 2^23 steps, fp32 has no finer digit.
    binade = tl.maximum(size.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000).to(tl.float32, bitcast=True)
    rounded = (size + binade * (_ROUNDER / 2) - binade * (_ROUNDER / 2)) * scale_values(scales)[:, None]
    sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
    return (rounded.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def decode_tiles(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Codes [T, 32] and scale bytes [T] as fp32 [T, 32]."""
    return code_values(codes) * scale_values(scales)[:, None]


@triton.jit
def pack_codes(codes: tl.tensor) -> tl.tensor:
    """Codes [T, W] as uint8 [T, W / 2], with the even element in the low nibble."""
    even, odd = tl.split(tl.reshape(codes, [codes.shape[0], codes.shape[1] // 2, 2]))
    return (even | (odd << 4)).to(tl.uint8)


@triton.jit
def unpack_codes(packed: tl.tensor) -> tl.tensor:
    """uint8 [T, W] as codes [T, 2 * W]."""
    pairs = packed.to(tl.int32)
    return tl.reshape(tl.join(pairs & 15, pairs >> 4), [packed.shape[0], packed.shape[1] * 2])
