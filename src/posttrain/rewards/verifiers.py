"""Rewards that compare with a gold answer. A wrong or missing answer is 0; a gold answer that is unfit raises."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any

from posttrain.columns import CsvCell, Row, TableRow, from_cell
from posttrain.rewards.math.answers import Answer, matches, read_gold
from posttrain.rewards.math.text import final_answer

_DECIMAL = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""")
# A list of texts as Python or NumPy prints it, which is how pandas and datasets write one into a CSV cell.
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})(?:,\s*|\s+|(?=\])))+\]")


def exact_match(completion: str, answer: Any, row: Row | None = None) -> float:
    """1 if the completion is the answer, or one of a list of them, apart from white space at its ends.

    An answer that is a number, rather than text, matches any decimal spelling of it.
    """
    golds, text = _exact_golds(answer, row), completion.strip()
    return float(text in golds or (bool(_DECIMAL.fullmatch(text)) and Decimal(text) in golds))


def math(completion: str, answer: Any) -> float:
    """1 if the completion's final answer is equivalent to the answer, or to one of a list of them."""
    golds, given = _math_golds(answer), final_answer(completion)
    return float(any(matches(gold, given) for gold in golds)) if given else 0.0


def _exact_golds(answer: Any, row: Row | None) -> list[str | Decimal]:
    if len(_numbers_in_cell(answer)) > 1:
        raise ValueError(
            f"the gold answer {answer} may be one text or a list of answers, and CSV cannot tell which; "
            f'write ["{answer}"] for the text, or put each answer in quotes'
        )
    # A file with types would have stored a list as a list. Of other text that spells one, nothing tells.
    is_text = isinstance(answer, str) and not isinstance(answer, CsvCell)
    golds = [] if is_text and isinstance(row, TableRow) else _accepted(_numbers_in_cell(answer) or answer)
    golds += [answer] if is_text else []
    return [Decimal(_gold_text(gold)) if _is_real(gold) or _spells_number(gold) else _gold_text(gold) for gold in golds]


def _math_golds(answer: Any) -> list[Answer]:
    """A gold answer may be bare, or a worked solution with a final answer."""
    numbers = _numbers_in_cell(answer)
    is_interval = len(numbers) == 2 and "," in answer and numbers[0] < numbers[1]
    texts = map(_gold_text, _accepted(numbers if numbers and not is_interval else answer))
    return [read_gold(final_answer(text) or text) for text in texts]


exact_match.check = lambda row: _exact_golds(row["answer"], row)  # type: ignore[attr-defined]
math.check = lambda row: _math_golds(row["answer"])  # type: ignore[attr-defined]


def _accepted(answer: Any) -> list[Any]:
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        listed = from_cell(answer)
        if isinstance(listed, list) and any(isinstance(item, str) for item in listed):
            return listed
        if _PRINTED_LIST.fullmatch(answer.strip()):
            return [re.sub(r"""\\([\\'"])""", r"\1", single or double) for single, double in _QUOTED.findall(answer)]
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    return list(answer) if isinstance(answer, list | tuple) and answer else [answer]


def _numbers_in_cell(answer: Any) -> list[Any]:
    """The numbers of a CSV cell such as [3, 2], or NumPy's [3 2]. Other formats would have stored a list as a list."""
    listed = re.fullmatch(r"\[(.*)\]", answer.strip(), re.DOTALL) if isinstance(answer, CsvCell) else None
    items = re.split(r",\s*|\s+", listed[1].strip()) if listed else []
    return list(map(Decimal, items)) if all(map(_DECIMAL.fullmatch, items)) else []


def _is_real(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _spells_number(text: Any) -> bool:
    """Whether it is just what a program writes for a number, as 72.0 and 1e-05 are, and 007 and 1.10 are not."""
    if not isinstance(text, str) or not _DECIMAL.fullmatch(written := text.strip()):
        return False
    if re.fullmatch(r"-?\d+", written):
        return isinstance(text, CsvCell)
    return written.lower() == repr(float(written)) or bool(re.search(r"[eE][-+]", written))


def _gold_text(answer: Any) -> str:
    if _is_real(answer) and (number := Decimal(str(answer))).is_finite():
        return f"{number:f}"
    if isinstance(answer, str | bool) and (text := str(answer).strip()):
        return text
    raise ValueError(f"the gold answer must be a finite number or text that is not blank, got {answer!r}")
