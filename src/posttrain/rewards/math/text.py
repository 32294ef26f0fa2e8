"""Finds the final answer in a text, and brings its many spellings to one kind of LaTeX."""

import re
import unicodedata
from fractions import Fraction

# What `normalize` leaves where text began or a space was typeset. It tells the unit of `5\text{m}` from the product 5m.
GAP = "~"

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})")  # an empty one quotes the prompt
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed\s+([^\s${]+)")  # as in a few of MATH's solutions
# A minus that touches a box of one term. After a word or a number it is a dash or a subtraction.
_SIGN_BEFORE_BOX = re.compile(r"(?<![\w)}-])[-\N{MINUS SIGN}]\\boxed\{(?=(?:[^-+,{}]|\{[^{}]*\})+\})")
_BETWEEN_BOXES = re.compile(r"(?:[ $,;~]|\\[()\[\], ;]|\\q?quad|(?:\\text\{ *)?(?:and|or)\b(?: *\})?|\b[a-z] ?=)+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<answer>(?:((?:(?!<answer>).)*?)</answer>)?", re.DOTALL | re.IGNORECASE)
_LINE_MARK = re.compile(r"(?P<hashes>(?<!#)####(?!#))|\banswer(?: is)?[*_ ]{0,4}[:\N{FULLWIDTH COLON}]", re.IGNORECASE)
# What may stand before "answer:" in its sentence.
_LEAD_IN = re.compile(
    r"(?:^|[\n.!?>])(?:[^\w\n]|_|\b(?:so|thus|hence|therefore|and|the|my|our|final|correct(?:ed)?)\b)*\Z", re.IGNORECASE
)
_DISOWNING = re.compile(r"(?:wrong|incorrect|not the|not my) \Z", re.IGNORECASE)
_MARKED = re.compile(r"[\s*_]*(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*)", re.DOTALL)
_SET_PHRASE = re.compile(r"^the (?:final |correct )?answer is:?|I hope it is correct\.?$", re.IGNORECASE)
_MOST_MARKS = 20  # a model that loops writes thousands, and each is read to the end of its line
_NEARBY = 80  # characters
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")

_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|sf|tt|normal)?|mbox|math(?:rm|it|sf)|operatorname|emph)\s*\{([^{}]*)\}")
_BOLD = re.compile(r"\\(?:mathbf|boldsymbol|bm|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_SIGNS = {
    "\N{MINUS SIGN}\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}": r"\cdot ",
    "\N{DIVISION SIGN}\N{FRACTION SLASH}": "/",
    "\N{MASCULINE ORDINAL INDICATOR}": "°",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{UNION}": r"\cup ",
    "π": r"\pi ",
    "√": r"\sqrt ",
    "∛": r"\sqrt[3]",
    "∞": r"\infty ",
    "±": r"\pm ",
    "∈": r"\in ",
    "∅": r"\emptyset ",
    "⟨": "(",
    "⟩": ")",
}
_TRANSLATION = {ord(sign): latex for signs, latex in _SIGNS.items() for sign in signs}
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]*\})*\}|\\[A-Za-z]+|\w"

# Pairs of a pattern and its replacement, applied in order.
_LAYOUT = [
    (r"(?<!\\)\\[()\[\]]|\\(?:left|right)(?:\.|(?![a-z]))|\\(?:displaystyle|[bB]igg?[lr]?|rm|bf)(?![a-z])", ""),
    (r"(?<=\d)(?:\{,\}|,\\!)\s*(?=\d{3})|\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad", GAP),
    (r"\\[dtc](?=frac|binom)", r"\\"),
    (r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\(?:text)?degree|\\circ$", "°"),
    (r"\\%", "%"),
    (r"\\(?:euro|texteuro)(?![a-z])", "€"),
    (r"\\(?:pounds|textsterling)(?![a-z])", "£"),
    (r"\\(?:leq?|leqslant)(?![a-z])|<=", "≤"),
    (r"\\(?:geq?|geqslant)(?![a-z])|>=", "≥"),
    (r"\\neq?(?![a-z])", "≠"),
    (r"\\approx", "≈"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\[lr]?vert(?![a-z])|\\mid(?![a-z])", "|"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\times|(?<=\d) x (?=10\^)", r"\\cdot "),
    (r"\\[lc]?dots[bc]?", "..."),
    (r"\*\*", "^"),
    (r"\s+", " "),
]
_NOTATION = [
    (rf"(?<=\d)\^\{{?{GAP}?(st|nd|rd|th) ?\}}?", r"\1"),
    (rf"(?<![\\A-Za-z]){GAP}?(sqrt|pi)(?![A-Za-z])", r"\\\1"),
    (rf"(?<![\\A-Za-z]){GAP}?({_FUNCTIONS})(?=[xyt]\b|[ {GAP}]*(?:[\d(_^\\{{|]|[A-Za-z]\b))", r"\\\1 "),
    (r"(?i)(?<![\\A-Za-z])inf(?:inity|ty)?(?![A-Za-z])", r"\\infty"),
    (rf"\\frac ?({_ARGUMENT}) ?({_ARGUMENT})", lambda match: r"\frac" + "".join(map(_braced, match.groups()))),
    (rf"(\\sqrt(?:\[\d+\])?|\^) *(-?{_NUMBER}|\\pi|[A-Za-z])", r"\1{\2}"),
    (rf"_ ?(\d+)|(?<=\d)[ {GAP}]+\(?(?:in )?base (\d+)\)?", r"_{\1\2}"),
    (rf"(?<![\d.])\d{{1,3}}(?:[ {GAP}]\d{{3}})+(?!\d)", lambda match: re.sub(r"\D", "", match[0])),
    (r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))", lambda match: _repeating(*match.groups(""))),
    (r"(?<![\d.])\.(?=\d)", "0."),
]
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


def final_answer(text: str) -> str | None:
    """What the last mark holds: a box, `<answer>`, `Answer:` or `####`. None if there is none, or it is not closed."""
    text = _SIGN_BEFORE_BOX.sub(r"\\boxed{-", _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text))
    marks = [(match.start(), match[1]) for match in _TAG.finditer(text)]
    marks += [(match.start(), _final_boxes(text)) for match in list(_BOX.finditer(text))[-1:]]
    position, answer = max(marks, key=lambda mark: mark[0], default=(0, None))
    for mark in reversed(list(_LINE_MARK.finditer(text, position))[-_MOST_MARKS:]):
        marked = _MARKED.match(text, mark.end())
        assert marked is not None
        line = marked[1].partition("</answer>")[0]
        is_heading = mark["hashes"] and _WORD.search(line) and text[marked.end() :].strip()
        before = text[max(mark.start() - _NEARBY, 0) : mark.start()]
        is_aside = answer and (_restates(line, answer) or not (mark["hashes"] or _LEAD_IN.search(before)))
        if line.strip() and not (is_heading or is_aside or _DISOWNING.search(before)):
            return _SET_PHRASE.sub("", line.strip("*_ \r")).strip()
    return answer and _SET_PHRASE.sub("", answer.strip()).strip()


def final_box(text: str) -> str | None:
    """What the last box holds. None if there is no box, or if the last one is never closed."""
    starts = [match.end() for match in _BOX.finditer(text)]
    end = _closing_brace(text, starts[-1]) if starts else None
    return None if end is None else text[starts[-1] : end].strip()


def _final_boxes(text: str) -> str | None:
    """Boxes that only a comma, "and" or "or" keeps apart are one list: several solutions, or a hedge."""
    *earlier, following = _BOX.finditer(text)
    if (last := final_box(text)) is None:
        return None
    answers = [last]
    for box in reversed(earlier):
        end = _closing_brace(text, box.end())
        between = text[end + 1 : following.start()] if end else ""
        if not (_BETWEEN_BOXES.fullmatch(between) and re.search("[,;]|and|or", between)):
            break
        answers.append(text[box.end() : end].strip())
        following = box
    return "; ".join(dict.fromkeys(reversed(answers)))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def normalize(answer: str) -> str:
    """Without layout and wrappers. Relations, the degree and currencies are one character each."""
    text = re.sub(r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", answer))
    text = unicodedata.normalize("NFKC", text.translate(_TRANSLATION)).translate(_TRANSLATION)
    text = re.sub(r"^[\s*`]+|[\s*`]+(?=\.?$)|(?<=\d)\*\*(?= [A-Za-z]{2})", "", text)  # Markdown
    delimiters = re.findall(r"(?<!\\)\$", text)
    if len(delimiters) % 2 == 0:  # a lone one is a currency
        text = re.sub(r"(?<!\\)\$", "", text)
    text = text.replace("\\$", "$")
    for _ in range(3):  # they nest
        text = _BOLD.sub(r"\1", _TEXT.sub(rf"{GAP}\1 ", text))
    for pattern, replacement in _LAYOUT:
        text = re.sub(pattern, replacement, text)
    text = trim(re.sub(r"(?<!\.)[.,]$|\N{IDEOGRAPHIC FULL STOP}$", "", trim(text)))
    for pattern, change in _NOTATION:
        text = re.sub(pattern, change, text)  # type: ignore[call-overload]
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, (100,200) is a pair
        text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    return _brace_arguments(text)


def trim(text: str) -> str:
    return text.strip(f" {GAP}")


def _restates(line: str, answer: str) -> bool:
    """Whether a line after a box is a sentence about it, rather than another answer."""
    said, boxed = (set(re.findall(r"\d+", re.sub(r"\{,\}|,", "", part))) for part in (line, answer))
    return len(_WORD.findall(line)) >= 2 and (said <= boxed or bool(boxed and boxed <= said))


def _braced(argument: str) -> str:
    return argument if argument.startswith("{") else f"{{{argument}}}"


def _brace_arguments(text: str) -> str:
    """Plain text has sqrt(2) and e^(2x) where LaTeX needs braces."""
    characters, opened = list(text), []
    for position, character in enumerate(text):
        if character == "(":
            opened.append(position)
        elif character == ")" and opened and text[: (start := opened.pop())].rstrip().endswith(("\\sqrt", "^")):
            characters[start], characters[position] = "{", "}"
    return "".join(characters)


def _repeating(whole: str, fixed: str, digits: str, digit: str) -> str:
    period = digits or digit
    value = (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
