"""Tells a unit from whatever else may follow a number: a variable, a factor such as "million", or a hedge."""

import re
from typing import NamedTuple

from posttrain.rewards.math.text import GAP, trim

PERCENT = "%"

# Each group is one unit's spellings. Names also take a plural; symbols, before the bar, do not and keep their case.
_SPELLINGS = """
    mm | millimeter millimetre; cm | centimeter centimetre; dm | decimeter decimetre; m | meter metre
    km | kilometer kilometre km; nm | nanometer
    um | micrometer micron; in | inch; ft | foot feet; yd yds | yard; mi | mile; ha | hectare
    mg | milligram; g | gram; kg kgs | kilogram kilo kg; lb lbs | pound; oz | ounce; | ton tonne
    mL | milliliter millilitre ml; L l | liter litre; gal | gallon; qt | quart; tsp | teaspoon; tbsp | tablespoon
    ms | millisecond; s | second sec; min | minute min; h | hour hr; | day; wk | week; mo | month; yr | year yr
    ° | degree deg; rad | radian; % | percent pct; $ | dollar usd; € | euro eur; £ | gbp; ¥ | yen yuan; ₹ | rupee rs inr
    ¢ | cent; N | newton; kN |; J | joule; kJ |; W | watt; kW | kilowatt; kWh |; V | volt; A | ampere amp; Hz | hertz
    kHz |; MHz |; Pa | pascal; kPa |; atm |; eV |; mol | mole; cal | calorie; kcal |; Ω | ohm; | kelvin; | celsius
    | fahrenheit; KB kB | kilobyte; MB | megabyte; GB | gigabyte; TB | terabyte; rpm |; pts | point
    | unit; | cup; | am; | pm; | oclock
"""
_SYMBOLS: dict[str, str] = {}
_NAMES: dict[str, str] = {}
for _group in re.split(r"[;\n]", _SPELLINGS.strip()):
    _symbols, _names = (part.split() for part in _group.split("|"))
    _SYMBOLS |= dict.fromkeys(_symbols, (_symbols + _names)[0])
    _NAMES |= {name + plural: (_symbols + _names)[0] for name in _names for plural in ("", "s", "es")}

# Applied in order, so that one unit has one spelling.
_PHRASES = [
    (r"(?i)\b([ap])(?:\. ?)?m\b\.?", r"\1m"),
    (r"(?i)\bo'? ?clock", "oclock"),
    (r"(?:°|\bdegrees?) *(?:C|[Cc]elsius)\b", "celsius"),
    (r"(?:°|\bdegrees?) *(?:F|[Ff]ahrenheit)\b", "fahrenheit"),
    (r"\bper cent\b", "%"),
    (r"\\Omega", "Ω"),
    (r"(?:\\mu|μ) ?m\b", "um"),
    (r"\b([ckm]?m|ft|in)([23])\b", r"\1^{\2}"),
    (r"\bmph\b", "mi / h"),
    (r"\b(?:kph|kmph)\b", "km / h"),
    (r"\bcc\b", "cm^{3}"),
    (r"\b(?:per|an?(?= \w{3}))\b", "/"),
    (r"\b(?:square|sq)\b\.? *([A-Za-z]+)|([A-Za-z]{2,}) squared", r"\1\2^{2}"),
    (r"\b(?:cubic|cu)\b\.? *([A-Za-z]+)|([A-Za-z]{2,}) cubed", r"\1\2^{3}"),
    (r"([A-Za-z]+) *\^\{-1\}", r"/ \1"),
    (r"\\cdot|\.|\b(?:old|each|total|in total|in all|altogether|left|long)$", " "),
]
_TOKEN = re.compile(r" *(?:([A-Za-z]+(?:['-][A-Za-z]+)*|[°%$€£¥₹¢Ω])(?: *(\^\{\d\}))?|/) *")
_SINGULAR = re.compile(r"(?=.*[aeiou])[a-z]{4,}|bag|box|boy|bus|can|car|cat|cup|dog|egg|man|pen|pie|toy|way")
_PLURAL = re.compile(
    r"(?=.*[aeiouy])[a-z'-]{2,}[^isu]s|people|(?:wo)?men|children|teeth|mice|geese|fish|sheep|deer|cattle"
)
# Words that change the number before them, or take it back.
_QUALIFIER = re.compile(
    r"(?:dozen|hundred|thousand|[a-z]+illion|lakh|crore|ten|half|halve|third|quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+teen|[a-z]+tie|hundred|thousand|[a-z]+illion)th"
    r"|one|two|three|four|five|six|seven|eight|nine|squared|cubed|factorial|root|power|negative|pi"
    r"|(?:co)?(?:sine|tangent)|sin|cos|tan|plus|minus|less|fewer|least|most|than|over|under"
    r"|below|above|beyond|zero|twice|double|triple|reciprocal|inverse|opposite|except|without"
    r"|nor|cannot|(?:is|are|was|do|does)n|divided|multiplied|minimum|maximum|exceed|seem|(?:un)?likely"
    r"|or|not|no|never|is|was|if|unless|but|maybe|perhaps|guess|wrong|incorrect|false)s?",
    re.IGNORECASE,
)
_MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MAGNITUDE = re.compile(rf"(?<=\d)[ {GAP}]*({'|'.join(_MAGNITUDES)})\b", re.IGNORECASE)
_CURRENCY = re.compile(rf"(-?)[ {GAP}]*(?:US)?([$€£¥₹]|(?:USD|EUR|GBP|INR|Rs)\b\.?)[ {GAP}]*(.+)")
_ORDINAL = re.compile(rf"(\d+)[ {GAP}]*(?:st|nd|rd|th)(?:[ {GAP}]+([A-Za-z]+))?")
_UNIT_START = re.compile(rf"(?<![\\A-Za-z])[A-Za-z]|[°%$€£¥₹¢Ω]|μ|\\Omega|\\mu|/(?=[ {GAP}]*[a-z]{{3}})")
_CONSTANT = re.compile(
    rf"(?=.*(?:\d|\\pi))(?:[\d.:/+*^(){{}}\[\] {GAP}-]|\\(?:frac|sqrt|pi|cdot)|(?<=\d)[eE](?=[-+]?\d))+"
)


class Quantity(NamedTuple):
    value: str
    unit: str | None = None


def split_unit(text: str) -> Quantity:
    """For normalized LaTeX. Each unit comes out in one spelling."""
    text = _MAGNITUDE.sub(lambda word: rf"\cdot 10^{{{_MAGNITUDES[word[1].lower()]}}}", text)
    if (ordinal := _ORDINAL.fullmatch(text)) and not is_qualified(ordinal[2] or ""):
        return Quantity(ordinal[1])
    if price := _CURRENCY.fullmatch(text):
        currency, (value, unit) = _unit(price[2]), split_unit(price[1] + price[3])
        named_twice = unit is not None and unit.split()[0] == currency
        return Quantity(value, unit if named_twice else f"{currency} {unit or ''}".strip())
    for start in _UNIT_START.finditer(text):
        before, suffix = text[: start.start()], trim(text[start.start() :])
        value, is_typeset = trim(before), GAP in before[len(before.rstrip(f" {GAP}")) :] or suffix[0] in "°%"
        if not re.search(r"[\w})\]]$", value) or not (is_typeset or _CONSTANT.fullmatch(value)):
            continue
        # One letter is a variable, unless it is set apart from a number.
        is_apart = _CONSTANT.fullmatch(value) and (is_typeset or re.fullmatch(r"-?[\d.]+ ", before))
        if re.fullmatch(r"[A-Za-z] *(?:\^\{\d\})?", suffix) and not is_apart:
            continue
        if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value) and suffix == "°":  # that is the angle's
            continue
        if unit := _unit(suffix, counts=bool(_CONSTANT.fullmatch(value)), is_one=value == "1"):
            return Quantity(value, unit)
    return Quantity(text)


def is_same_unit(one: str, other: str) -> bool:
    """A price need not say what it is for."""
    short, long = sorted((one, other), key=len)
    return short == long or (short in "$€£¥₹" and long.startswith(f"{short} /"))


def with_letter_as_unit(quantity: Quantity) -> Quantity:
    """Reads 5m as five metres, for where the other answer has a unit."""
    glued = re.fullmatch(r"(.*[\d}]) ?([A-Za-z](?:\^\{\d\})?)", quantity.value)
    unit = glued and quantity.unit is None and _unit(glued[2])
    return Quantity(glued[1], unit) if glued and unit else quantity


def is_qualified(text: str) -> bool:
    """Whether it has a word that changes a number or takes it back."""
    return any(map(_QUALIFIER.fullmatch, re.findall(r"(?<![\\A-Za-z])[A-Za-z]+", text)))


def _unit(text: str, counts: bool = False, is_one: bool = False) -> str | None:
    """With `counts`, things that are counted are units too, as in "18 red eggs"."""
    text = re.sub(rf"[ {GAP}]+", " ", text)
    for pattern, replacement in _PHRASES:
        text = re.sub(pattern, replacement, text)
    is_factor = re.search(r"(?i)\btimes +\w", text)  # "3 times larger", unlike "3 times" and "3 times a day"
    if not text.strip() or is_factor or _TOKEN.sub("", text) or is_qualified(text):
        return None
    parts, things = [], []
    for word, power in _TOKEN.findall(text):
        known = _SYMBOLS.get(word) or _NAMES.get(word.lower()) if word else "/"
        parts.append((known or _singular(word.lower())) + power)
        things += [] if known else [word.lower()]
    if not things:
        return " ".join(parts)
    words = [word.lower() for word, _ in _TOKEN.findall(text)]
    is_noun = any(map(_PLURAL.fullmatch, words)) or (is_one and _SINGULAR.fullmatch(words[-1]))
    is_rate = "/" in parts and len(things) == 1 and len(words[-1]) > 2  # $5 per pen
    return " ".join(parts) if counts and (is_noun or is_rate) and min(map(len, things)) > 1 else None


def _singular(noun: str) -> str:
    return re.sub(r"(?:ie|y|e)?s?$", "", noun, count=1)
