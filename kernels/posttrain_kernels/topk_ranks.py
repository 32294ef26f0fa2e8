"""The order of bf16 scores as 16-bit integers, shared by the top-k kernel and its CPU counterpart.

A score's rank is the bits of its magnitude, with its sign. Both zeros share rank 0, and every NaN has the top rank.
"""

MAGNITUDE_BITS = 0x7FFF
INFINITY = 0x7F80
NAN = INFINITY + 1
HIDDEN = -INFINITY
