"""The older spelling of `posttrain.chat.chat_format(tokenizer, "template")`, for programs that import it."""

from collections.abc import Mapping
from typing import Any

from posttrain.chat import Messages, TemplateFormat


class PromptEncoder(TemplateFormat):
    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        super().__init__(tokenizer, arguments=template_arguments)

    def __call__(self, prompt: str | Messages) -> list[int]:
        return self.prompt(prompt)
