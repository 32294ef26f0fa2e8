"""Spellings of answers that math-verify misreads: it takes words for products, 4:30 for a ratio and 5t for five."""

import re
from fractions import Fraction

_TEXT = r"\\(?:text(?:bf|rm|it)?|mbox|mathrm)\s*"
_SPACE = r"(?:\s|~|\\[,;: ])"
_WHOLE_TEXT = re.compile(_TEXT + r"\{([^{}]*)\}")
_ORDINAL = re.compile(rf"(?<=\d)\^\{{?{_TEXT}\{{(?:st|nd|rd|th)\}}\}}?")
_GROUPED_DIGITS = re.compile(rf"(?<![\d._^])\d{{1,3}}(?:{_SPACE}\d{{3}})+(?!\d)")
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*)\\overline\{(\d+)\}")
_UNIT_IN_TEXT = re.compile(rf"{_TEXT}\{{([A-Za-z\s./~-]+)\}}(?:\^\{{?\d\}}?)?$")
_NUMBER_AND_UNIT = re.compile(r"((?:\\?\$)?-?[\d.,/]+)\s+([A-Za-z]{2}[A-Za-z\s./]*)(?:\^\d)?")
_NO_UNIT = re.compile(r"\b(?:dozen|hundred|thousand|[a-z]+illion|or|not|pi|i|e)s?\b", re.IGNORECASE)
_LITERAL = re.compile(r"(\d{1,2}:\d\d)(?i:[ap]m)?|(\d[\dA-F]*)_\d+")  # a time of day, or a number in a base


def tidy(latex: str) -> str:
    """Without a full stop, a unit or spaces between groups of digits, and with repeating decimals as fractions."""
    latex = _ORDINAL.sub("", latex.strip())
    if not latex.endswith("\\right."):
        latex = latex.removesuffix(".")
    if (whole := _WHOLE_TEXT.fullmatch(latex)) and re.match(r"\s*\d", whole[1]):
        latex = whole[1].strip()
    latex = _GROUPED_DIGITS.sub(lambda digits: re.sub(r"\D", "", digits[0]), latex)
    latex = _REPEATING.sub(_fraction, latex)
    if (unit := _UNIT_IN_TEXT.search(latex)) and not _NO_UNIT.search(unit[1]):
        value = re.sub(rf"{_SPACE}+$", "", latex[: unit.start()])
        latex = value if re.search(r"\d|\\pi", value) and re.search(r"[\w})\]%]$", value) else latex
    if (bare := _NUMBER_AND_UNIT.fullmatch(latex)) and not _NO_UNIT.search(bare[2]):
        latex = bare[1]
    return latex


def matches_literally(gold: str, answer: str) -> bool | None:
    """None where the two have to be compared as mathematics."""
    wanted, given = _letters(gold), _letters(answer).lower()
    if literal := _LITERAL.fullmatch(wanted):
        return given in (wanted.lower(), (literal[1] or literal[2]).lower())
    is_word = re.fullmatch("[A-Za-z ]{4,}", gold) or (
        _WHOLE_TEXT.fullmatch(gold) and len(wanted) > 1 and wanted.isalpha()
    )
    return given == wanted.lower() if is_word else None


def is_several_numbers(latex: str) -> bool:
    """math-verify would add them up, as the parts of a mixed number."""
    return bool(re.fullmatch(rf"-?[\d.]+(?:{_SPACE}+[\d.]+)+", latex))


def _letters(latex: str) -> str:
    return re.sub(r"^0(?=\d:)", "", re.sub(rf"{_TEXT}|{_SPACE}|\\!|[{{}}]|\.(?!\d)", "", latex))


def _fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    value = (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
