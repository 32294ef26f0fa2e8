"""Runs a model's own chat template so that only the template can produce a control token."""

import re
import uuid
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from posttrain.chat.codec import Codec
from posttrain.chat.controls import END_THINK, THINK, Control, any_of, split_controls, thinks
from posttrain.chat.messages import (
    REASONING_KEYS,
    Message,
    Messages,
    Tools,
    arguments_of,
    function_of,
    in_message,
    objects,
    text_of,
    text_part,
    to_json,
)

QUESTION = {"role": "user", "content": "?"}


class TemplateText:
    """In its texts, each spelling that came from a message is replaced by a secret number until `pieces`."""

    def __init__(self, tokenizer: Any, codec: Codec, arguments: Mapping[str, Any]) -> None:
        self._tokenizer, self._codec, self._arguments = tokenizer, codec, dict(arguments)
        self.source = str(tokenizer.chat_template or "")
        self.secret = f"{uuid.uuid4().int:039}"  # digits pass through any filter
        self._spellings = ["", *codec.ids]
        self._numbers = {each: f"{self.secret}{index:07}" for index, each in enumerate(self._spellings)}
        self._number, self._special = re.compile(self.secret + r"(\d{7})"), any_of(codec.special)
        self._starts = tuple({each[:length] for each in codec.ids for length in range(1, len(each))})
        if "documents" in arguments:  # retrieved text, where other arguments are settings
            self._arguments["documents"] = self._disguise(arguments["documents"], keep_none=True)

    def options(self, tools: Tools | None, effort: str | None) -> dict[str, Any]:
        options = dict(self._arguments)
        if tools:
            if self.source and "tools" not in self.source:
                raise ValueError("the model's chat template has no place for tools; the deepseek-v4 format has")
            options["tools"] = self._disguise(tools, keep_none=True)
        return options if effort is None else options | self._switches[thinks(effort)]

    def disguise(self, messages: Messages) -> list[Message]:
        disguised = []
        for index, message in enumerate(messages):
            with in_message(index):
                disguised.append(self._disguise_message(message))
        return disguised

    def in_accepted_form(self, message: Message) -> Message:
        """With its content as text or as a list of parts, where the template reads only one of the two."""
        content = message.get("content")
        if isinstance(content, str) and self._needs_parts:
            return {**message, "content": [text_part(content)]}
        if isinstance(content, list | tuple) and not self._takes_parts:
            return {**message, "content": text_of(message)}
        return message

    def render(self, disguised: Messages, options: Mapping[str, Any], for_reply: bool) -> str:
        if not self.source:
            raise ValueError("the prompt is a list of messages, but no model has a chat template")
        try:
            return self._tokenizer.apply_chat_template(
                list(disguised), tokenize=False, add_generation_prompt=for_reply, **options
            )
        except (TemplateError, TypeError, IndexError) as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def refuse_to_drop(self, dropped: str) -> None:
        if self.source:  # or else rendering gives the better reason
            raise ValueError(f"the model's chat template would drop the {dropped}; the deepseek-v4 format would not")

    def probe(self, *messages: Message, effort: str | None = None) -> str:
        """How the template writes a question and these messages, or its prompt. Empty if it refuses."""
        conversation = [self.in_accepted_form(each) for each in (QUESTION, *messages)]
        return self._attempt(conversation, self.options(None, effort))

    def probe_call(self, arguments: Any, content: str = "") -> str:
        call = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
        return self.probe({"role": "assistant", "content": content, "tool_calls": [call]})

    def pieces(self, text: str) -> list[str]:
        return [
            piece if isinstance(piece, Control) else self._number.sub(lambda each: self._spellings[int(each[1])], piece)
            for piece in split_controls(text, self._codec.spelling)
        ]

    def without_reasoning(self, message: Message) -> Message:
        """Also without the reasoning that a reply's content begins with."""
        if message.get("role") != "assistant":
            return message
        bare, closing = (
            {key: each for key, each in message.items() if key not in REASONING_KEYS},
            self.reasoning_tags[1],
        )
        if isinstance(content := bare.get("content"), str) and content.lstrip().startswith(self.reasoning_tags[0]):
            bare["content"] = content.split(closing, 1)[-1].lstrip("\n")
        return bare

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.reasoning_tags[0])

    @cached_property
    def writes_reasoning(self) -> bool:
        return self.secret + "r" in self._reasoned or self.opens_reasoning(self.probe(effort="high"))

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What the template puts before a reply's reasoning, and between that and the content."""
        before, _, after = self._reasoned.partition(self.secret + "r")
        between, found, _ = after.partition(self.secret + "c")
        if not found or not between.strip() or END_THINK in between:
            return THINK, END_THINK
        opening = before.removeprefix(self.probe(effort="high"))
        if opening == before or not opening.strip():  # the prompt opens the reasoning, with its last control token
            opening = "".join(self._codec.spelling.split(before)[-2:])
        return opening.strip(), between.strip()

    @cached_property
    def _reasoned(self) -> str:
        message = {"role": "assistant", "content": self.secret + "c"} | dict.fromkeys(REASONING_KEYS, self.secret + "r")
        return self.probe(message, effort="high")

    @cached_property
    def _switches(self) -> dict[bool, dict[str, Any]]:
        """With and without thinking: the usual switches that this template reads, at values that it accepts."""
        tags = " ".join(re.findall(r"\{[{%](.*?)[%}]\}", self.source, re.DOTALL))
        variables = set(re.findall(r"(?<![.\w'\"])\w+", tags))  # not attributes, such as message.thinking
        least = ["none", "low"] if re.search("[\"']none[\"']", self.source) else ["low"]
        switches = {}
        for thinking, levels in ((True, ["high", "xhigh"]), (False, least)):
            usual = {"enable_thinking": thinking, "thinking": thinking}
            usual_too = {"thinking_mode": "thinking"} if thinking else {"thinking_mode": "chat", "thinking_budget": 0}
            chosen = {name: value for name, value in (usual | usual_too).items() if name in variables}
            levelled = (chosen | {"reasoning_effort": each} for each in levels if "reasoning_effort" in variables)
            accepted = (each for each in levelled if self._attempt([QUESTION], self._arguments | each))
            switches[thinking] = next(accepted, chosen)
        return switches

    @cached_property
    def _drops_calls(self) -> dict[bool, bool]:
        """By whether there is content beside the call. A template that refuses the probe is judged by its source."""
        forms = {"a": self.secret}, to_json({"a": self.secret})
        texts = {said: "".join(self.probe_call(each, "?" * said) for each in forms) for said in (False, True)}
        unnamed = "tool_calls" not in self.source
        return {said: self.secret not in text if text else unnamed for said, text in texts.items()}

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """Most templates want an object, and would quote or wrap JSON text a second time."""
        arguments = {"a": self.secret}
        as_text, as_object = self.probe_call(to_json(arguments)), self.probe_call(arguments)
        return to_json(arguments) in as_text and (as_object in ("", as_text) or repr(arguments) in as_object)

    @cached_property
    def _takes_parts(self) -> bool:
        """Others refuse a list of text parts, leave it out, or write it as Python or JSON would."""
        messages = [{"role": role, "content": [text_part(self.secret)]} for role in ("system", "user", "assistant")]
        text = self._attempt(messages, self._arguments)
        return text.count(self.secret) == len(messages) and not re.search(f"[\"']{self.secret}", text)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images leave out content that is plain text."""
        question = {"role": "user", "content": self.secret}
        return self.secret not in self._attempt([question], self._arguments) and self._takes_parts

    def _attempt(self, messages: Messages, options: Mapping[str, Any]) -> str:
        try:
            return self.render(messages, options, for_reply=messages[-1]["role"] == "user")
        except ValueError:
            return ""

    def _disguise_message(self, message: Message) -> Message:
        message = self.in_accepted_form(message)
        disguised, content = self._disguise(message), message.get("content")
        if message.get("role") == "assistant" and isinstance(content, str):
            # Data for such models has the reply's own <think> and <tool_call> here, and templates look for them.
            disguised["content"] = self._special.sub(lambda match: self._numbers[match[0]], content)
        elif isinstance(content, list | tuple):
            for part in disguised["content"][:-1]:  # or two parts could spell a token between them
                if isinstance(part, dict) and str(part.get("text")).rstrip().endswith(self._starts):
                    part["text"] += self._numbers[""]
        if disguised.get("tool_calls"):
            disguised.setdefault("content", "")  # OpenAI's is None here, which many templates cannot take
            if self._drops_calls[bool(content)]:
                self.refuse_to_drop("tool calls")
            for function in map(function_of, objects("tool_calls", disguised["tool_calls"])):
                if isinstance(function, dict) and isinstance(function.get("arguments"), str):
                    arguments = function["arguments"] if self._takes_json_arguments else arguments_of(function)
                    function["arguments"] = self._disguise(arguments, keep_none=True)
        return disguised

    def _disguise(self, value: Any, keep_none: bool = False) -> Any:
        """Tables fill the keys that a message lacks with None."""
        if isinstance(value, str):
            return self._codec.spelling.sub(lambda match: self._numbers[match[0]], value)
        if isinstance(value, Mapping):
            kept = ((key, each) for key, each in value.items() if keep_none or each is not None)
            return {self._disguise(key): self._disguise(each, keep_none) for key, each in kept}
        return [self._disguise(each, keep_none) for each in value] if isinstance(value, list | tuple) else value
