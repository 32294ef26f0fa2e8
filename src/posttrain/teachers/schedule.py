"""Decides what is held, in which order, and when. It sees names and sizes, never a tensor."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class Round(NamedTuple):
    """One call of the fused loss."""

    load: list[str]  # heads to bring in before it
    pairs: list[tuple[int, str]]  # (sample within the micro-batch, head) to score
    drop: list[str]  # heads to let go after it


def choose_resident(sizes: Mapping[K, int], budget: float, window: int) -> set[K]:
    """What stays loaded: everything if it fits, or else, first come first, what leaves `window` bytes for the rest."""
    if sum(sizes.values()) <= budget:
        return set(sizes)
    resident, room = set(), budget - window
    for key, size in sizes.items():
        if size <= room:
            resident.add(key)
            room -= size
    return resident


def plan_rounds(
    micro_batches: Sequence[Sequence[frozenset[str]]], slots: int, resident: frozenset[str] = frozenset()
) -> list[list[Round]]:
    """Each micro-batch's rounds, given each sample's heads. At most `slots` heads are held beside the resident ones.

    Every (sample, head) pair is in exactly one round, and a sample whose heads fit is in only one.
    """
    batches, latest = [], set[str]()
    for samples in micro_batches:
        groups = _group(samples, slots, resident)
        groups.sort(key=lambda group: not group[0] & latest)  # begin with heads that are still there
        batches.append(groups)
        latest = groups[-1][0]

    needs = [heads for groups in batches for heads, _ in groups]
    moves = iter(_moves(needs, slots))
    return [
        [Round(load, pairs, drop) for (_, pairs), (load, drop) in zip(groups, moves, strict=False)]
        for groups in batches
    ]


def _group(
    samples: Sequence[frozenset[str]], slots: int, resident: frozenset[str]
) -> list[tuple[set[str], list[tuple[int, str]]]]:
    """Rounds filled by first fit: each with the heads that need a slot, and its pairs."""
    groups: list[tuple[set[str], list[tuple[int, str]]]] = [(set(), [])]
    by_heads: dict[frozenset[str], list[int]] = {}
    for index, heads in enumerate(samples):
        by_heads.setdefault(heads, []).append(index)
    for heads, indices in by_heads.items():
        pieces = [heads] if len(heads - resident) <= slots else [frozenset([head]) for head in sorted(heads)]
        for piece in pieces:
            loaded = piece - resident
            fitting = [group for group in groups if len(group[0] | loaded) <= slots]
            if not fitting:
                groups.append((set(), []))
            held, pairs = min(fitting or groups[-1:], key=lambda group: len(loaded - group[0]))
            held |= loaded
            pairs += [(index, head) for head in sorted(piece) for index in indices]
    return groups


def _moves(needs: Sequence[set[str]], slots: int) -> Iterable[tuple[list[str], list[str]]]:
    """Loads before and drops after each round. When one has to go, it is the head that is needed last."""
    uses: dict[str, deque[int]] = {}
    for position, heads in enumerate(needs):
        for head in heads:
            uses.setdefault(head, deque()).append(position)
    held: set[str] = set()
    for position, heads in enumerate(needs):
        load = sorted(heads - held)
        held |= heads
        for head in heads:
            uses[head].popleft()
        upcoming = needs[position + 1] if position + 1 < len(needs) else set()
        later = sorted((head for head in held - upcoming if uses[head]), key=lambda head: (uses[head][0], head))
        keep = (held & upcoming) | set(later[: slots - len(upcoming)])
        yield load, sorted(held - keep)
        held = keep
