"""The control tokens of DeepSeek-V4's format, and the pieces that keep them apart from text."""

import re
from collections.abc import Iterable
from typing import Any, Literal, get_args

Effort = Literal["none", "high", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class Control(str):
    """A control token in a list of pieces. A plain `str` there is text, whatever it spells."""

    __slots__ = ()


def _barred(name: str) -> Control:
    return Control(f"<{_BAR}{name}{_BAR}>")


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
BEGIN, END = _barred("begin▁of▁sentence"), _barred("end▁of▁sentence")
USER, ASSISTANT, REMINDER = _barred("User"), _barred("Assistant"), _barred("latest_reminder")
THINK, END_THINK = Control("<think>"), Control("</think>")
DSML = Control(f"{_BAR}DSML{_BAR}")
TASKS = {name: _barred(name) for name in ("action", "query", "authority", "domain", "read_url", "title")}
EXTRACTED_URL = _barred("extracted_url")
CONTROLS = (BEGIN, END, USER, ASSISTANT, REMINDER, THINK, END_THINK, DSML, *TASKS.values(), EXTRACTED_URL)


def missing_controls(tokenizer: Any) -> list[str]:
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    return [str(control) for control in CONTROLS if control not in added]


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, as a tokenizer does, and captures it."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


_SPELLING = any_of(CONTROLS)


def split_controls(text: str, spelling: re.Pattern[str] = _SPELLING) -> list[str]:
    """The pieces of a text in which every spelling is meant as its token."""
    return [Control(piece) if index % 2 else piece for index, piece in enumerate(spelling.split(text)) if piece]


def thinks(effort: object) -> bool:
    if effort not in EFFORTS:
        raise ValueError(f"effort must be 'none', 'high' or 'max', got {effort!r}")
    return effort != "none"


def or_high(effort: str | None) -> str:
    thinks(effort := "high" if effort is None else effort)
    return effort
