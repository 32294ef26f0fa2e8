"""Decides which weights stay on the device, and when the other heads come and go. It sees sizes, never a tensor."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from posttrain.models.loading.meta_model import WeightGroup
from posttrain.teachers.teacher import Teacher, loading_bytes

K = TypeVar("K", bound=Hashable)


class Residency(NamedTuple):
    resident: list[tuple[str, WeightGroup]]  # each part once, with a teacher that uses it
    window: float  # bytes left for the rest
    head_of: dict[str, str]  # by teacher: the first teacher with the same head
    head_slots: int  # heads that may be held beside the resident ones


class Round(NamedTuple):
    """One call of the fused loss."""

    load: list[str]  # heads to bring in before it
    pairs: list[tuple[int, str]]  # (sample within the micro-batch, head) to score
    drop: list[str]  # heads to let go after it


def divide_budget(
    teachers: Mapping[str, Teacher], budget: float, resident_heads: int | None, offload: bool
) -> Residency:
    """Heads come first, since every micro-batch needs them; then parts that the most teachers share."""
    owners: dict[object, str] = {}
    head_of = {
        name: owners.setdefault((teacher.spec.weights.source, *(part.key for part in teacher.head_parts)), name)
        for name, teacher in teachers.items()
    }
    heads = {part.key: (name, part) for name in owners.values() for part in teachers[name].head_parts}
    users = Counter(part.key for teacher in teachers.values() for part in teacher.body_parts)
    bodies = {part.key: (name, part) for name, teacher in teachers.items() for part in teacher.body_parts}
    everything = heads | dict(sorted(bodies.items(), key=lambda item: -users[item[0]]))

    largest_head = max(sum(map(loading_bytes, teacher.head_parts)) for teacher in teachers.values())
    window = 2 * max(largest_head, *(loading_bytes(part) for _, part in everything.values()))
    candidates = {key: part.nbytes for key, (_, part) in everything.items()}
    if offload:
        keys = set()
    elif resident_heads is not None and resident_heads < len(owners):
        window = max(window, (resident_heads + 1) * largest_head)
        candidates = {key: size for key, size in candidates.items() if key not in heads}
        keys = choose_resident(candidates, budget - window, 0)
    else:
        keys = choose_resident(candidates, budget, window)

    room = budget - sum(candidates[key] for key in keys)
    slots = resident_heads or max(1, int(room // largest_head))
    return Residency([entry for key, entry in everything.items() if key in keys], room, head_of, slots)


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
