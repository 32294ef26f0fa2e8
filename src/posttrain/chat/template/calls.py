"""Tool calls under a model's own template: how a reply's are read, and what is written for their results.

A template's call format is the first that reads back a call which the template itself has written.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from posttrain.chat.controls import any_of
from posttrain.chat.interface import MalformedReply, Reply
from posttrain.chat.messages import (
    Message,
    Messages,
    Tools,
    arguments_of,
    from_json,
    function_of,
    standard_calls,
    to_json,
)
from posttrain.chat.template.call_formats import CALL_FORMATS, CallFormat
from posttrain.chat.template.replies import ReplyEnds, ReplyFinder, ReplyReader
from posttrain.chat.template.text import QUESTION, TemplateText, calling, saying

_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other
_ARGUMENTS = {"a": "x, y", "b": 2}
_PROPERTIES = {"a": {"type": "string", "description": "?"}, "b": {"type": "integer", "description": "?"}}
_FUNCTION = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class ToolCalls:
    def __init__(self, tokenizer: Any, text: TemplateText, ends: ReplyEnds, reader: ReplyReader) -> None:
        self._tokenizer, self._text, self._ends, self._reader = tokenizer, text, ends, reader

    @cached_property
    def format(self) -> CallFormat | None:
        """None if the template writes no calls, or none that can be read."""
        (prompt, reply), expected = self._example, [{"name": "f", "arguments": to_json(_ARGUMENTS)}]
        own = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
        for candidate in [*CALL_FORMATS, *([CallFormat(own, "(?!)")] if own else [])] if reply else ():
            with suppress(ValueError):
                ids, opens = self._text.codec.encode(reply), self._text.opens_reasoning(prompt)
                message = self._read(candidate, ids, None, _TOOLS, opens).message
                if [call["function"] for call in message["tool_calls"]] == expected and not message["content"]:
                    return candidate
        return None

    @cached_property
    def tokens(self) -> set[str]:
        """The pieces of a call, among them its control tokens."""
        return set(self._example[1])

    def require_format(self) -> CallFormat:
        if self.format is not None:
            return self.format
        if not self._example[1]:
            raise ValueError("the model's chat template writes no tool calls; give one that does with --chat-template")
        raise ValueError(
            f"the model's chat template writes a tool call as {''.join(self._example[1])!r}, which cannot be read; "
            "give its tokenizer a response_template with the field tool_calls, or give another with --chat-template"
        )

    def read(self, ids: list[int], effort: str | None, tools: Tools | None, opens: bool | None) -> Reply:
        """As `ReplyReader.read`, with the calls taken out of the content."""
        return self._read(self.require_format(), ids, effort, tools, opens)

    def results(self, messages: Messages, tools: Tools | None, effort: str | None) -> tuple[str, list[str]]:
        """The token that ends the last reply, and the pieces from there to the start of the next."""
        self.require_format()
        text, conversation = self._text, _outline(messages, self._text.mark)
        finder = ReplyFinder(text, self._ends, text.tools(tools or _TOOLS), effort)
        _, called, rest = finder.prompt(text.messages(conversation)).rpartition(text.mark)
        if not called or not (end := any_of(self._ends.tokens).search(rest)):
            raise ValueError("the model's chat template does not end a tool call with a token that a model stops on")
        return end[0], text.pieces(rest[end.end() :])

    @cached_property
    def _example(self) -> tuple[str, list[str]]:
        """A prompt, and the pieces of a reply that makes a call, without its end token. None if it is not written."""
        text = self._text
        with suppress(ValueError):
            finder = ReplyFinder(text, self._ends, text.tools(_TOOLS), None)
            prompt, reply = finder.split(text.messages([QUESTION, calling(_ARGUMENTS)]), 1)
            if str(_ARGUMENTS["a"]) in reply:
                return prompt, [piece for piece in text.pieces(reply) if piece not in self._ends.tokens]
        return "", []

    def _read(
        self, form: CallFormat, ids: list[int], effort: str | None, tools: Tools | None, opens: bool | None
    ) -> Reply:
        try:
            parts, must_call = self._reader.split(ids, effort, opens), False
        except MalformedReply:
            if form.closing is None:
                raise
            parts, must_call = self._reader.split(ids, effort, opens, form.closing), True
        try:
            content, calls = self._parse(form, parts.content, tools)
            if re.search(form.marker, content) or (must_call and not calls):
                raise ValueError("it is not in the model's format")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = self._text.undisguise(str(error)).partition("\n")[0]
            raise MalformedReply(f"a tool call cannot be read: {cause}", parts.reasoning_tokens) from None
        message, reasoning_tokens = self._reader.reply(parts._replace(content=content))
        return Reply(message | {"tool_calls": calls}, reasoning_tokens)

    def _parse(self, form: CallFormat, text: str, tools: Tools | None) -> tuple[str, list[dict[str, Any]]]:
        """The text is disguised, so that only a control token can open or close a call, and not its spelling."""
        fields = {"tool_calls": form.calls, "content": {**form.content, "repeats": True}}
        parsed = self._tokenizer.parse_response(text, {"start_anchor": "\0", "fields": fields}, prefix="")
        written = self._text.undisguise(parsed.get("tool_calls", []))
        found = [call for part in written for call in standard_calls("a call", part)]
        if not found:
            return text, []
        schemas = {function_of(tool)["name"]: function_of(tool).get("parameters") or {} for tool in tools or ()}
        is_unquoted, calls = form.calls.get("content") == "xml-inline", []
        for place, call in enumerate(found):
            name, arguments = call["function"]["name"], arguments_of(call["function"])
            known = schemas.get(name, {}).get("properties", {})
            typed = {key: _typed(value, known.get(key, {}), is_unquoted) for key, value in arguments.items()}
            id = call["id"] if isinstance(call.get("id"), str) and _ID.fullmatch(call["id"]) else _id(place)
            calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": to_json(typed)}})
        return "\n\n".join(filter(None, parsed.get("content", []))), calls


def _typed(value: Any, schema: Mapping[str, Any], is_unquoted: bool) -> Any:
    """Text becomes the value that it spells, in JSON or Python, where the schema or the format leaves that open."""
    kinds = _types(schema)
    if not isinstance(value, str) or not (is_unquoted or kinds - {"null"}):
        return value
    if "string" in kinds:
        return None if is_unquoted and "null" in kinds and value in ("null", "None") else value
    for load in from_json, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if not isinstance(loaded := load(value.strip()), str):
                return from_json(to_json(loaded))
    return value


def _types(schema: Mapping[str, Any]) -> set[str]:
    own, choices = schema.get("type", []), [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    kinds = {own} if isinstance(own, str) else set(own)
    return kinds.union(*map(_types, choices), ["null"] if schema.get("nullable") else [])


def _id(place: int) -> str:
    return f"call{place:05}"


def _outline(messages: Messages, mark: str) -> list[Message]:
    """The conversation with each calling reply cut down to its calls, whose argument is the mark.

    What a model wrote could make a template refuse, and has no bearing on how the results are written.
    """
    roles = [message.get("role") for message in messages]
    start = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
    if roles[start : start + 1] != ["tool"]:
        raise ValueError("expected the results of a reply's tool calls")
    calls: Sequence[Message] = messages[start - 1].get("tool_calls") or [] if start else []
    results = [dict(message) for message in messages[start:]]
    answers = [message for message in results if message.get("role") == "tool"]
    calls = standard_calls("tool_calls", calls or [{"name": answer.get("name") or "f"} for answer in answers])
    for place, (call, answer) in enumerate(zip(calls, answers, strict=False)):
        call.setdefault("id", answer.get("tool_call_id") or _id(place))
        answer.setdefault("tool_call_id", call["id"])
    for answer in answers:
        names = (call["function"]["name"] for call in calls if call.get("id") == answer.get("tool_call_id"))
        answer.setdefault("name", next(names, "f"))

    def bare(message: Message) -> Message:
        if not (own := standard_calls("tool_calls", message.get("tool_calls") or [])):
            return message
        marked = [call | {"function": call["function"] | {"arguments": {"a": mark}}} for call in own]
        return saying("") | {"tool_calls": marked}

    return [*map(bare, [*(messages[: max(start - 1, 0)] or [QUESTION]), {"tool_calls": calls}]), *results]
