"""Which row is drawn at any place of a run. It keeps no state, so a resumed run finds its place at once."""

import hashlib
import math
import random
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

_MOST_LISTED = 1 << 16  # the order of more rows is computed place by place
_ROUNDS = 6


def shuffled_index(place: int, count: int, seed: str, always_listed: bool = False) -> int:
    """Each `count` places in turn have every index once, in a new order."""
    epoch, position = divmod(place, count)
    if always_listed or count <= _MOST_LISTED:
        return _listed_order(count, f"{seed}/{epoch}")[position]
    return _permuted(position, count, f"{seed}/{epoch}")


def weighted_turn(place: int, weights: Sequence[float]) -> tuple[int, int]:
    """Whose turn a place is, and how many turns that one had before. Turns are spread evenly, by weight."""
    for index, weight in enumerate(weights):
        share = Fraction(weight) / sum(map(Fraction, weights[index:]))
        before, after = (math.floor(places * share + Fraction(1, 2)) for places in (place, place + 1))
        if after > before:
            break
        place -= before  # the others share the places that are left
    return index, before


@lru_cache(maxsize=16)  # or every step would shuffle all the rows again
def _listed_order(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def _permuted(index: int, count: int, seed: str) -> int:
    """A Feistel network permutes the next power of four. It is applied until the result is below `count`."""
    bits = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for step in range(_ROUNDS):
            noise = hashlib.blake2b(f"{seed}/{step}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) % (1 << bits))
        if (index := (left << bits) | right) < count:
            return index
