"""Deals the rows of a grouped matmul to programs, from offsets that only the device reads."""

import triton
import triton.language as tl


def count_slots(rows: int, experts: int | None, tokens: int) -> int:
    """Enough runs of up to `tokens` rows. Every expert, and the unrouted rows, may end in one that is not full."""
    return triton.cdiv(rows, tokens) if experts is None else min(rows, rows // tokens + experts + 1)


@triton.jit
def _end_of(offsets: tl.tensor, experts: tl.tensor, rows: int, EXPERTS: tl.constexpr) -> tl.tensor:
    """From 0 to `rows`, whatever the offsets hold."""
    ends = tl.load(offsets + experts, mask=(experts >= 0) & (experts < EXPERTS), other=0)
    return tl.where(experts < EXPERTS, tl.minimum(tl.maximum(ends, 0), rows), rows).to(tl.int32)


@triton.jit
def find_rows(
    offsets: tl.tensor, slot: tl.tensor, rows: int, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The expert, first row and end of the slot-th run of up to TOKENS rows. Unrouted rows go to expert EXPERTS."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    starts = _end_of(offsets, experts - 1, rows, EXPERTS)
    ends = _end_of(offsets, experts, rows, EXPERTS)
    slots = tl.cdiv(tl.maximum(ends - starts, 0), TOKENS)
    place = slot - (tl.cumsum(slots, 0) - slots)
    mine = (place >= 0) & (place < slots)
    first = tl.sum(tl.where(mine, starts + place * TOKENS, 0), 0)
    return tl.sum(tl.where(mine, experts, 0), 0), first, tl.sum(tl.where(mine, ends, 0), 0)
