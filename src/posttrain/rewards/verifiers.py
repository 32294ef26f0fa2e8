"""Rewards that compare with a gold answer. A wrong or missing answer is 0; a gold answer that is unfit raises."""

import re
from decimal import Decimal, InvalidOperation
from numbers import Real
from typing import Any

from posttrain.rewards.math_process import equivalent
from posttrain.rewards.math_text import is_several_numbers, matches_literally, tidy

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed\s+([^\s${]+)")  # as in a few of MATH's solutions
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MATH_MODE = re.compile(r"\$\$([^$]*)\$\$|\$([^$]*)\$|\\\((.*)\\\)|\\\[(.*)\\\]", re.DOTALL)
_LONGEST_BOX = 2000  # characters; no answer is longer, and the parser's time grows fast


def exact_match(completion: str, answer: Any) -> float:
    """1 if the completion is the answer, or one of a list of them, apart from white space at its ends.

    An answer that is a number, rather than text, matches any decimal spelling of it.
    """
    text = completion.strip()
    matches = [
        _is_number(text, gold) if _is_real(each) else text == gold
        for each in _accepted(answer)
        for gold in [_gold_text(each)]
    ]
    return float(any(matches))


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final `\\boxed{}` is equivalent to the answer, or to one of a list of them."""
    box = final_box(completion) or ""
    box = box if len(box) <= _LONGEST_BOX else ""
    matches = [_is_same(_gold_latex(each), box) for each in _accepted(answer)]
    return float(any(matches))


def final_box(text: str) -> str | None:
    """What the last box holds. None if there is no box, or if the last one is never closed."""
    start = max((match.end() for match in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip()
    return None


def _is_same(gold: str, box: str) -> bool:
    if (literal := matches_literally(gold, box)) is not None:
        return literal
    box = tidy(box)
    return equivalent(tidy(gold), "" if is_several_numbers(box) else box)


def _accepted(answer: Any) -> list[Any]:
    return list(answer) if isinstance(answer, list | tuple) and answer else [answer]


def _is_real(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _is_number(text: str, gold: str) -> bool:
    try:
        return Decimal(text) == Decimal(gold)
    except InvalidOperation:
        return False


def _gold_text(answer: Any) -> str:
    if _is_real(answer) and (number := Decimal(str(answer))).is_finite():
        return f"{number:f}"  # LaTeX would read the e of 1e-07 as Euler's number
    if isinstance(answer, str | bool) and (text := str(answer).strip()):
        return text
    raise ValueError(f"the gold answer must be a finite number or text that is not blank, got {answer!r}")


def _gold_latex(answer: Any) -> str:
    """A gold answer may be bare, in maths delimiters, or a worked solution that ends in a box or in `#### 72`."""
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", _gold_text(answer))
    if (box := final_box(text)) is not None:
        return box
    text = text.rpartition("####")[2].strip()
    delimited = _MATH_MODE.fullmatch(text)
    return delimited[delimited.lastindex or 0] if delimited else text
