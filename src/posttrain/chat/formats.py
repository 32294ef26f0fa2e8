"""Chooses a tokenizer's chat format."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from posttrain.chat.deepseek import DeepSeekFormat, missing_controls
from posttrain.chat.interface import ChatFormat
from posttrain.chat.prose import Prose
from posttrain.chat.template import TemplateFormat

FormatName = Literal["auto", "template", "deepseek-v4"]


def chat_format(
    tokenizer: Any,
    name: str = "auto",
    *,
    prose: Prose | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> ChatFormat:
    """By default deepseek-v4 if the tokenizer has all its control tokens, and else the tokenizer's own template.

    The format holds the tokenizer as it is now: make it after adding tokens or setting a template.
    """
    if name not in get_args(FormatName):
        raise ValueError(f"the chat format must be 'auto', 'template' or 'deepseek-v4', got {name!r}")
    if name == "template" or (name == "auto" and missing_controls(tokenizer)):
        return TemplateFormat(tokenizer, prose, template_arguments)
    if template_arguments:
        raise ValueError(
            f"the deepseek-v4 format takes an effort, not the template arguments {', '.join(template_arguments)}; "
            "choose the format 'template' to use them"
        )
    return DeepSeekFormat(tokenizer, prose)
