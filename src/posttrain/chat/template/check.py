"""Checks that every part of a conversation is in the text that a template wrote for it.

It looks twice. In the real text, a part must be there word by word, which catches what a template drops because of
what the part says. But a short part may be there by chance. So the conversation is also rendered with a unique mark
in place of every text, which catches what is dropped because of its role or place. That is done once for each shape
of conversation.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from posttrain.chat.controls import any_of
from posttrain.chat.messages import RARE_KEYS, Message, Messages, Tools, is_trained, reasoning_of
from posttrain.chat.template.replies import ReplyEnds, ReplyFinder, Step
from posttrain.chat.template.text import TemplateText, with_reasoning

_SHAPES_KEPT = 1024
_WORD = re.compile(r"[^\W_]+")
# A template that cuts a string of its own out of a text, such as /no_think, has acted on it.
_CUT_OUT = re.compile(r"""\b(?:replace|r?split|removeprefix|removesuffix)\(\s*(?:"([^"\\]+)"|'([^'\\]+)')""")


class _Part(NamedTuple):
    kind: str
    place: int  # of its message or tool
    is_tool: bool = False


class PartCheck:
    def __init__(self, text: TemplateText, ends: ReplyEnds) -> None:
        self._text, self._ends = text, ends
        self._cut_out = any_of(double or single for double, single in _CUT_OUT.findall(text.source))
        self._lost_in_shape = lru_cache(_SHAPES_KEPT)(self._render_shape)

    def require_all(self, messages: Messages, tools: Tools, effort: str | None, steps: Mapping[int, Step]) -> None:
        """`steps` has each trained reply by its place, or only a prompt, at the place after the last message."""
        lasts = [place for place, following in itertools.pairwise(steps) if not steps[following].continues]
        shape = json.dumps([self._marked(messages), list(map(_marked_tool, tools, itertools.count()))], default=str)
        lost = self._lost_in_shape(shape, effort, (*lasts, max(steps)))
        for part, text, written in self._parts(messages, tools, effort, steps):
            if part in lost or not self._holds(written, text):
                raise ValueError(self._refusal(part, messages, text, effort))

    def _render_shape(self, shape: str, effort: str | None, places: Sequence[int]) -> set[_Part]:
        """`places` are those of the last reply in each sequence, whose prompt holds the replies before it."""
        messages, tools = json.loads(shape)
        finder = ReplyFinder(self._text, self._ends, tools, effort)
        try:
            if places[0] == len(messages):
                steps = {len(messages): Step(finder.prompt(messages), "", False)}
            else:
                steps = {place: Step(*finder.split(messages, place), False) for place in places}
        except ValueError:  # the template inspects what the marks replace, so the real text must do
            return set()
        parts = self._parts(messages, tools, effort, steps)
        return {part for part, mark, written in parts if not self._holds(written, mark)}

    def _parts(
        self, messages: Messages, tools: Tools, effort: str | None, steps: Mapping[int, Step]
    ) -> Iterator[tuple[_Part, str, str]]:
        """Each text, with what was written where it belongs: in its own reply, or in the first prompt after it."""
        for index, tool in enumerate(tools):
            for kind, value in _tool_parts(tool):
                yield from ((_Part(kind, index, True), text, steps[min(steps)].lead) for text in _texts(value))
        start, trains, declined = 0, len(messages) not in steps, self._text.declines_reasoning(effort)
        for place, step in steps.items():
            for index, message in enumerate(messages[start : place + 1], start):
                written = step.reply if index == place else step.lead
                # Whether a model rereads its earlier reasoning is for its template to say.
                is_history = message["role"] == "assistant" and not (trains and is_trained(message))
                for kind, value in self._message_parts(message):
                    is_optional = kind == "inline reasoning" or (kind == "reasoning" and self._text.writes_reasoning)
                    if not ((is_history and is_optional) or (declined and kind.endswith("reasoning"))):
                        yield from ((_Part(kind, index), text, written) for text in _texts(value))
            start = place + 1

    def _message_parts(self, message: Message) -> Iterator[tuple[str, Any]]:
        content: Any = message.get("content")
        for piece in [part["text"] for part in content] if _is_text_parts(content) else [content]:
            if message["role"] == "assistant" and (closing := self._text.reasoning_tags[1]) in piece:
                reasoning, _, piece = piece.partition(closing)
                yield "inline reasoning", reasoning
            yield "content", piece
        for call in message.get("tool_calls", ()):
            yield "tool calls", [call["function"]["name"], call["function"]["arguments"]]
        tools = message.get("tools")
        yield "tools", [value for tool in tools for _, value in _tool_parts(tool)] if isinstance(tools, list) else tools
        yield from ((key, message[key]) for key in RARE_KEYS if message.get(key))
        yield "reasoning", reasoning_of(message)

    def _holds(self, written: str, text: str) -> bool:
        """Templates trim, quote and escape, all of which keeps the words and their order."""
        if text.strip() in written:
            return True
        words = _WORD.findall(self._tags.sub(" ", self._cut_out.sub(" ", text)))
        escaped = (json.dumps(word)[1:-1] for word in words)
        return _has_in_order(written, iter(words)) or _has_in_order(written, escaped)

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        return any_of(self._text.reasoning_tags)

    def _marked(self, messages: Messages) -> list[Message]:
        """The conversation without anything that varies from row to row and that a template would not act on."""
        marks = (f"mark{number}x" for number in itertools.count())
        labels: dict[str, str] = {}

        def label(value: Any) -> str:
            """Ids and names tie results to calls, so equal ones stay equal. Some templates want nine characters."""
            return labels.setdefault(str(value), f"l{len(labels):07}x")

        def marked_text(text: str) -> str:
            pieces = self._tags.split(text)
            return "".join(
                next(marks) if piece.strip() and place % 2 == 0 else piece for place, piece in enumerate(pieces)
            )

        def marked_call(call: Message) -> Message:
            arguments: Any = {next(marks): next(marks)}
            arguments = json.dumps(arguments) if isinstance(call["function"]["arguments"], str) else arguments
            name = call["function"]["name"]
            function = {"name": label(name), "arguments": arguments}
            if re.search(rf"\b{re.escape(name)}\b", str(call.get("id", ""))):  # some templates write only that
                labels.setdefault(str(call["id"]), f"functions.{label(name)}:{len(labels)}")
            return {**call, "function": function} | ({"id": label(call["id"])} if "id" in call else {})

        marked: list[Message] = []
        for message in messages:
            kept = ("role", "weight", "loss", "tools", *RARE_KEYS)
            copy = {key: value for key, value in message.items() if key in kept or str(key) in self._text.source}
            copy |= {key: label(copy[key]) for key in ("name", "tool_call_id") if key in copy}
            if isinstance(content := message.get("content"), str):
                copy["content"] = marked_text(content)
            elif _is_text_parts(content):
                copy["content"] = [part | {"text": marked_text(part["text"])} for part in message["content"]]
            elif content is not None:
                copy["content"] = content
            if "tool_calls" in message:
                copy["tool_calls"] = list(map(marked_call, message["tool_calls"]))
            marked.append(with_reasoning(copy, next(marks)) if reasoning_of(message).strip() else copy)
        return marked

    def _refusal(self, part: _Part, messages: Messages, text: str, effort: str | None) -> str:
        quoted = repr("".join(self._text.pieces(text)).strip()[:40])
        if part.is_tool:
            return f"the model's chat template has no place for tools[{part.place}] (its {part.kind} {quoted})"
        kind = part.kind.removeprefix("inline ")
        refusal = f"the model's chat template would drop the {kind} of messages[{part.place}] "
        refusal += f"({messages[part.place]['role']}: {quoted})"
        if kind != "reasoning":
            return refusal
        keep = ", or the effort 'high' to turn reasoning on" if effort is None and self._text.writes_reasoning else ""
        return f"{refusal}; give the effort 'none' to leave it out{keep}"


def _has_in_order(written: str, words: Iterator[str]) -> bool:
    written, place = written.casefold(), 0
    for word in map(str.casefold, words):
        if (place := written.find(word, place)) < 0:
            return False
        place += len(word)
    return True


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _texts(value: Any) -> Iterator[str]:
    """The keys, strings and numbers in a value, but for blank ones. Templates spell true and null as they like."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and str(value).strip():
        yield str(value)


def _tool_parts(tool: Any) -> Iterator[tuple[str, Any]]:
    """What a model cannot call a tool without. How much more of a schema it sees is for its template to say."""
    function = _mapping(_mapping(tool).get("function", tool))
    yield "name", function.get("name")
    yield "description", function.get("description")
    schema = _mapping(function.get("parameters") or function.get("input_schema"))
    is_bare = not isinstance(schema.get("type"), str)  # some data sets list parameters without a schema around them
    for name, parameter in _mapping(schema.get("properties", schema if is_bare else None)).items():
        if isinstance(parameter, Mapping):
            yield "parameter", name
            yield "parameter's description", parameter.get("description")


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _marked_tool(tool: Mapping[str, Any], index: int) -> Mapping[str, Any]:
    properties = {f"parameter{index}x": {"type": "string", "description": f"about{index}x"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": f"tool{index}x", "description": f"description{index}x", "parameters": schema}
    return {"type": "function", "function": function} if "function" in tool else function
