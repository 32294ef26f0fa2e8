"""DeepSeek-V4's format as a chat template, which plain transformers can run and which carries the prose."""

import json
import re
from importlib.resources import files
from typing import Any

from posttrain.chat.prose import SCHEMAS, Prose

_HEADER = "{#- posttrain deepseek-v4, format 1 -#}\n"
_SETTING = re.compile(r'\{%- set (before_schemas|after_schemas|think_max) = (".*") -%\}\n')


def template_with(prose: Prose) -> str:
    before, after = prose.tools.split(SCHEMAS)
    settings = {"before_schemas": before, "after_schemas": after, "think_max": prose.think_max_paragraph}
    lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in settings.items()]
    return _HEADER + "".join(lines) + files(__package__).joinpath("deepseek_v4.jinja").read_text("utf-8")


def prose_of(tokenizer: Any) -> Prose:
    """The prose that was saved with the tokenizer, or the default."""
    if not (template := str(tokenizer.chat_template)).startswith(_HEADER):
        return Prose()
    try:
        saved = {name: json.loads(text) for name, text in _SETTING.findall(template)}
        return Prose(saved["before_schemas"] + SCHEMAS + saved["after_schemas"], saved["think_max"].rstrip("\n"))
    except (KeyError, ValueError) as error:
        raise ValueError(f"the prose at the top of the tokenizer's chat template is damaged: {error!r}") from None
