"""The constants of MXFP4 and block-scaled FP8, shared by the kernels and their torch counterparts."""

import torch

TILE = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NAN_SCALE = 255

# Added to the fp32 bits of a tile's largest magnitude, this carries into the exponent when the rule doubles the
# scale: for a significand above 1.5, never, or from 1.75 on.
CARRY = {"rceil": 0x3FFFFF, "floor": 0, "even": 0x200000}

# The largest finite value of each dtype that has E2M1's two significant bits.
LIMIT = {torch.float32: 1.5 * 2.0**127, torch.bfloat16: 1.5 * 2.0**127, torch.float16: 1.5 * 2.0**15}

# Adding this to a small fp32 number rounds it, ties to even, to an integer that is left in the lowest bits.
ROUNDER = 2.0**23

FP8_BLOCK = 128
# A block's scale is its largest tile scale / 2^FP8_LIFT, which puts that tile's 6 at 384, within E4M3's 448.
FP8_LIFT = 6
E4M3_NAN = 0x7F
# Added to fp32 bits, this carries for a significand above 1.75, which is that of E4M3's largest value, 448.
E4M3_CARRY = 0x1FFFFF
