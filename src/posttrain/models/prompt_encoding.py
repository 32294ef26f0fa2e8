"""Turns a prompt, as text or as messages, into token ids."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

Messages = Sequence[Mapping[str, Any]]


class PromptEncoder:
    def __init__(self, tokenizer: Any, template_arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, template_arguments
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._mark = uuid.uuid4().hex
        word = min((token for token in tokenizer.get_vocab() if token.isascii() and token.isalnum()), default="")
        wrapped, bare = (tokenizer.encode(word, add_special_tokens=each) for each in (True, False))
        self._start = wrapped[: wrapped.index(bare[0])] if bare else []

    def __call__(self, prompt: str | Messages) -> list[int]:
        return self._text(prompt) if isinstance(prompt, str) else self._messages(prompt)

    def completion(self, text: str) -> list[int]:
        return self._encode(text, split_special_tokens=True)

    def _text(self, text: str) -> list[int]:
        """As it is, control tokens included, after the start token if the tokenizer puts one."""
        ids = self._encode(text)
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _messages(self, messages: Messages) -> list[int]:
        """Through the chat template. Only it can produce a control token; the spelling in a message is text."""
        if not self._tokenizer.chat_template:
            raise ValueError("the prompt is a list of messages, but no model has a chat template")
        try:
            text = self._tokenizer.apply_chat_template(
                self._disguise(list(messages)), tokenize=False, add_generation_prompt=True, **self._arguments
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error
        if self._mark not in text:
            return self._encode(text)
        ids: list[int] = []
        for piece in re.split(f"({self._control.pattern})", text):
            ids += self._encode(piece.replace(self._mark, ""), split_special_tokens=self._mark in piece)
        return ids

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: self._mark.join(match[0]), value)
        if isinstance(value, Mapping):
            return {key: self._disguise(each) for key, each in value.items() if each is not None}
        return [self._disguise(each) for each in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str, **options: bool) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise ValueError(f"the tokenizer cannot encode the text: {error}") from error
