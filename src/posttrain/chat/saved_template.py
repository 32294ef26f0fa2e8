"""DeepSeek-V4's format as a chat template, which plain transformers can run and which carries the prose."""

import json
import re
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from posttrain.chat.controls import missing_controls
from posttrain.chat.prose import SCHEMAS, AnyProse, CheckpointProse, Prose, ReadFile

_HEADER = "{#- posttrain deepseek-v4, format 1 -#}\n"
_SETTING = re.compile(r'\{%- set (before_schemas|after_schemas|think_max) = (".*") -%\}\n')


def template_with(prose: AnyProse) -> str:
    before, after = prose.tools.split(SCHEMAS)
    settings = {"before_schemas": before, "after_schemas": after, "think_max": prose.think_max_paragraph}
    lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in settings.items()]
    return _HEADER + "".join(lines) + files(__package__).joinpath("deepseek_v4.jinja").read_text("utf-8")


def prose_of(tokenizer: Any, read_file: ReadFile | None = None) -> AnyProse:
    """The prose that was saved with the tokenizer; or its checkpoint's, if it came with the format's tokens."""
    if not (template := str(tokenizer.chat_template)).startswith(_HEADER):
        if missing_controls(tokenizer) or not tokenizer.name_or_path:
            return Prose()
        return CheckpointProse(read_file or partial(_read_beside, tokenizer))
    try:
        saved = {name: json.loads(text) for name, text in _SETTING.findall(template)}
        return Prose(saved["before_schemas"] + SCHEMAS + saved["after_schemas"], saved["think_max"].rstrip("\n"))
    except (KeyError, ValueError) as error:
        raise ValueError(f"the prose at the top of the tokenizer's chat template is damaged: {error!r}") from None


def _read_beside(tokenizer: Any, name: str) -> bytes | None:
    from transformers.utils import cached_file

    path = cached_file(tokenizer.name_or_path, name, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path).read_bytes()
