"""Prompts for a run: read and checked before any training, then dealt out epoch after epoch."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from typing import Any

from posttrain.training.cells import Messages, at_place, effort_of, text_or_messages, tools_of, with_system_column
from posttrain.training.config import Rows
from posttrain.training.tables import read_rows


@dataclass(frozen=True)
class PromptRow:
    place: str
    prompt: str | Messages
    tools: list[Mapping[str, Any]] | None
    effort: str | None
    columns: Mapping[str, Any]


def read_prompts(source: Rows, default_effort: str | None = None) -> list[PromptRow]:
    rows = []
    for place, row in read_rows(source, "prompt"):
        with at_place(place):
            prompt = with_system_column(row, text_or_messages(row["prompt"], "prompt"))
            if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and "task" not in prompt[-1]:
                raise ValueError("the last message is the assistant's, so there is nothing to answer; remove it")
            rows.append(
                PromptRow(place, prompt, tools_of(row), effort_of(row, default_effort), row | {"prompt": prompt})
            )
    if not rows:
        raise ValueError(f"{source}: no prompts" if isinstance(source, str | PathLike) else "there are no prompts")
    return rows


def deal(count: int, seed: int, start: int = 0) -> Iterator[tuple[str, int]]:
    """From the `start`th on: a fresh id, and the number of a prompt. Each epoch has every prompt once, in a new order.

    The ids sort in the order in which they are dealt.
    """
    for epoch in itertools.count(start // count):
        order = _order(count, seed, epoch)
        for position in range(max(start, epoch * count), (epoch + 1) * count):
            yield f"{position:012}-seed{seed}-prompt{order[position % count]}", order[position % count]


@lru_cache(maxsize=2)  # or every step would shuffle all the rows again
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(count), count)
