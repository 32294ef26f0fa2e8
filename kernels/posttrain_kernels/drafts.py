"""Guesses a sequence's next tokens: those that followed when its last few occurred before, in it or in a sibling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from posttrain_kernels.launch import launch

LONGEST_MATCH = 4


@triton.jit
def _tokens_at(
    history: tl.tensor, pages: tl.tensor, places: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    wanted &= places >= 0
    page = tl.load(pages + places // PAGE, mask=wanted, other=0)
    return tl.load(history + page * PAGE + places % PAGE, mask=wanted, other=-1)


@triton.jit(do_not_specialize_on_alignment=["table", "table_starts", "lengths", "last_tokens", "sources"])
def _match_ngrams_kernel(
    history: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    lengths: tl.tensor,
    last_tokens: tl.tensor,
    sources: tl.tensor,
    matches: tl.tensor,
    drafts: tl.tensor,
    COUNT: tl.constexpr,
    LONGEST: tl.constexpr,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """A program searches one source of one row for its longest match, and of those for the latest."""
    row = tl.program_id(0)
    pair = row * tl.num_programs(1) + tl.program_id(1)
    source = tl.load(sources + pair)
    if source < 0:
        tl.store(matches + pair, -1)
        return
    own_pages, own_length = table + tl.load(table_starts + row), tl.load(lengths + row).to(tl.int32)
    pages, length = table + tl.load(table_starts + source), tl.load(lengths + source).to(tl.int32)
    last = tl.load(last_tokens + row)

    best = tl.zeros([PAGES, PAGE], tl.int64)  # a match's length in the upper half, and its end in the lower
    for first in range(0, tl.cdiv(length, PAGE), PAGES):
        members, offsets = first + tl.arange(0, PAGES)[:, None], tl.arange(0, PAGE)[None, :]
        page = tl.load(pages + members, mask=members * PAGE < length, other=0)
        ends = members * PAGE + offsets
        matching = (tl.load(history + page * PAGE + offsets) == last) & (ends < length - 1)
        matched = matching.to(tl.int64)
        for back in tl.static_range(1, LONGEST):
            wanted = _tokens_at(history, own_pages, own_length - back, own_length >= back, PAGE)
            found = _tokens_at(history, pages, ends - back, matching, PAGE)
            matching &= (found == wanted) & (found >= 0)
            matched += matching.to(tl.int64)
        best = tl.maximum(best, tl.where(matched > 0, (matched << 32) + ends, 0))
    winner = tl.max(best)
    tl.store(matches + pair, winner >> 32)
    for ahead in tl.static_range(COUNT):
        place = tl.minimum((winner & 0x7FFFFFFF) + 1 + ahead, length - 1)
        tl.store(drafts + pair * COUNT + ahead, tl.maximum(_tokens_at(history, pages, place, winner > 0, PAGE), 0))


def draft_tokens(
    history: Tensor,
    table: Tensor,
    table_starts: Tensor,
    lengths: Tensor,
    last_tokens: Tensor,
    sources: Tensor,
    page: int,
    count: int,
) -> Tensor:
    """[rows, count] tokens that may follow each row's last. They are zeros where that token never occurred.

    A row's earlier `lengths[row]` tokens lie in the int32 `history`, in the pages from `table[table_starts[row]]` on.
    `sources` [rows, any] lists the rows to search, padded with -1; the first wins a tie. All else is contiguous int64.
    """
    matches, drafts = torch.empty_like(sources), sources.new_zeros((*sources.shape, count))
    tensors = history, table, table_starts, lengths, last_tokens, sources, matches, drafts
    options = {"COUNT": count, "LONGEST": LONGEST_MATCH, "PAGE": page, "PAGES": 16}
    launch(_match_ngrams_kernel, tuple(sources.shape), history.device, *tensors, **options)
    return drafts.take_along_dim(matches.argmax(1)[:, None, None], 1)[:, 0]
