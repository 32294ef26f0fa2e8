"""Bundles the samples of a group, so that a plan places them together and counts their prompt once."""

import numpy as np

from posttrain.data.packing import Integers, members, pack

# With several ranks, a bundle is at most this part of a rank's share, or the shares could not be made even.
_LARGEST_SHARE = 0.5


def bundle_groups(
    groups: Integers, sets: Integers, lengths: Integers, prompts: Integers, capacity: int, ranks: int
) -> tuple[Integers, Integers]:
    """Each sample's bundle, and how many of its tokens another sample of that bundle computes.

    A bundle has one group and one set of teachers, and fits in a row unless it is one overlong sample.
    """
    families = members(np.unique(groups * (sets.max() + 1) + sets, return_inverse=True)[1])
    shared = [int(prompts[family].min()) for family in families]
    total = int(lengths.sum()) - sum(
        prompt * (len(family) - 1) for family, prompt in zip(families, shared, strict=True)
    )
    limit = capacity if ranks == 1 else min(capacity, int(_LARGEST_SHARE * total / ranks))
    labels, repeated, count = np.zeros_like(lengths), np.zeros_like(lengths), 0
    for family, prompt in zip(families, shared, strict=True):
        # Cutting a group finer than its prompt would mostly repeat the prompt.
        room = min(capacity - prompt, max(limit - prompt, prompt))
        parts = pack((lengths[family] - prompt).clip(1, room), room) if room > 0 else np.arange(len(family))
        labels[family], repeated[family] = count + parts, prompt
        repeated[family[np.unique(parts, return_index=True)[1]]] = 0
        count += int(parts.max()) + 1
    return labels, repeated
