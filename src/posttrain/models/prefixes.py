"""Finds the prefixes that samples have in common, and cuts samples into passes that compute each prefix once.

In sorted order, a sample's longest common prefix with any earlier one is that with its neighbour. So one number for
each sample describes the whole tree.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from posttrain.data.packing import Integers, members, pack

# Fewer tokens are quicker to compute again than to attend across.
_LEAST_SHARED = 8


class _Bundle(NamedTuple):
    samples: list[int]
    tokens: int  # computed ones


def common_prefixes(token_ids: Sequence[np.ndarray], routings: Sequence[Tensor | None]) -> tuple[list[int], list[int]]:
    """An order, and in that order how many positions each sample takes over from the one before it.

    A routing is [positions, ...], and None is -1 throughout. Positions are shared only as far as routings agree.
    """
    order = sorted(range(len(token_ids)), key=lambda index: token_ids[index].tobytes())
    shared = [0] * min(1, len(order))
    for before, index in pairwise(order):
        count = min(len(token_ids[before]), len(token_ids[index]))
        count = _first(token_ids[before][:count] != token_ids[index][:count])
        given = [each[:count].cpu().numpy() for each in (routings[before], routings[index]) if each is not None]
        if count and given:
            count = _first((given[0] != (given[1] if len(given) > 1 else -1)).reshape(count, -1).any(1))
        shared.append(count if count >= _LEAST_SHARED else 0)
    return order, shared


def split_tree(lengths: Sequence[int], shared: Sequence[int], limit: int) -> list[list[int]]:
    """Passes that compute at most `limit` tokens, for samples in the order of `common_prefixes`.

    From the leaves to the root, the branches of each fork are packed together. So a fork that fits is never cut.
    """
    forks: list[tuple[int, list[_Bundle]]] = [(0, [])]  # the open ones: the length of the prefix, and the branches
    for index, (length, with_next) in enumerate(zip(lengths, [*shared[1:], 0], strict=False)):
        branches = [_Bundle([index], length)]
        while forks[-1][0] > with_next:
            prefix, earlier = forks.pop()
            branches = _packed(earlier + branches, prefix, limit)
        if forks[-1][0] < with_next:
            forks.append((with_next, []))
        forks[-1][1].extend(branches)
    return [bundle.samples for bundle in _packed(forks[0][1], 0, limit)]


def _packed(bundles: list[_Bundle], prefix: int, limit: int) -> list[_Bundle]:
    if prefix >= limit:
        return bundles
    sizes: Integers = np.array([bundle.tokens - prefix for bundle in bundles], np.int64)
    return [
        _Bundle([index for each in chosen for index in bundles[each].samples], prefix + int(sizes[chosen].sum()))
        for chosen in members(pack(sizes.clip(max=limit - prefix), limit - prefix))
    ]


def _first(differs: np.ndarray) -> int:
    return int(differs.argmax()) if differs.any() else len(differs)
