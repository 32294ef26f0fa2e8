"""Divides the memory budget between weights that stay loaded and room for those that come and go."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from posttrain.models.skeleton import Part
from posttrain.teachers.schedule import choose_resident
from posttrain.teachers.teacher import Teacher
from posttrain.teachers.weights import loading_bytes


class Residency(NamedTuple):
    resident: list[tuple[str, Part]]  # each part once, with a teacher that uses it
    window: float  # bytes left for the rest
    head_of: dict[str, str]  # by teacher: the first teacher with the same head
    head_slots: int  # heads that may be held beside the resident ones


def divide_budget(
    teachers: Mapping[str, Teacher], budget: float, resident_heads: int | None, offload: bool
) -> Residency:
    """Heads come first, since every micro-batch needs them; then parts that the most teachers share."""
    owners: dict[object, str] = {}
    head_of = {
        name: owners.setdefault((teacher.description.weights.source, *(part.key for part in teacher.head_parts)), name)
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
