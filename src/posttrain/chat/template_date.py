"""Fixes the date that a chat template writes as today's."""

import datetime
import json
import string

# transformers hands a template only data, so its `strftime_now` is shadowed by a macro that looks each code up.
_MACRO = """{%- macro strftime_now(format) -%}
  {%- set codes = CODES -%}
  {%- for chunk in format.split("%%") -%}
    {{- "" if loop.first else "%" -}}
    {%- for piece in chunk.split("%") -%}
      {%- set length = 2 if piece[:2] in codes else 1 -%}
      {{- piece if loop.first else codes[piece[:length]] ~ piece[length:] -}}
    {%- endfor -%}
  {%- endfor -%}
{%- endmacro %}
"""


def writes_date(source: str) -> bool:
    return "strftime_now" in source


def on_date(source: str, date: datetime.date) -> str:
    """The template as it would be at the midnight with which that date begins."""
    if not writes_date(source):
        return source
    codes = [flag + letter for flag in ("", *"-_0^") for letter in string.ascii_letters]
    return _MACRO.replace("CODES", json.dumps({code: date.strftime(f"%{code}") for code in codes})) + source
