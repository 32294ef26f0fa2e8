"""Reads the parts of OpenAI-style messages, and refuses what would be lost or misread."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

Message = Mapping[str, Any]
Messages = Sequence[Message]
Tools = Sequence[Mapping[str, Any]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Other keys that hold something for a model to read or write. The rest, such as ids and ratings, are only labels.
RARE_KEYS = (
    "function_call",
    "function_calls",
    "functions",
    "refusal",
    "response_format",
    "tool_plan",
    "tool_responses",
)
_PART_TYPE = re.compile(r"^(input_|output_)?(text|image|audio|video)(_url)?$")
_LABELS = {"role", "content", "name", "id", "tool_call_id", "weight", "loss", "task"}


def objects(name: str, values: Any) -> Sequence[Mapping[str, Any]]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, Mapping) for value in values):
        raise ValueError(f"{name} must be a list of objects, got {values!r:.80}")
    return values


def check_conversation(messages: Messages) -> None:
    if not objects("messages", messages):
        raise ValueError("there are no messages")
    for index, message in enumerate(messages):
        has_other_part = any(message.get(key) for key in ("tool_calls", "tools", *REASONING_KEYS, *RARE_KEYS))
        may_hide_text = not has_other_part and any(message[key] for key in message.keys() - _LABELS)
        if message.get("content") is None and (may_hide_text or message.get("role") == "user"):
            raise ValueError(f"messages[{index}]: a message needs content, got {message!r:.80}")


@contextmanager
def in_message(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"messages[{index}]: {error}") from None


def text_of(message: Message, key: str = "content") -> str:
    value = message.get(key)
    if isinstance(value, list | tuple):
        if other := [part.get("type") for part in objects(key, value) if part.get("type") != "text"]:
            raise ValueError(f"{key} has a part of type {other[0]!r}; only text is supported")
        if not all(isinstance(part.get("text"), str) for part in value):
            raise ValueError(f'each text part of {key} needs a "text", got {value!r:.80}')
        return "\n\n".join(part["text"] for part in value)
    if not isinstance(value, str | None):
        raise ValueError(f"{key} must be text or a list of text parts, got {type(value).__name__}")
    return str(value or "")  # an exact str, which is never taken for a control token


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def is_data(result: Any) -> bool:
    """Whether a tool's result is a JSON value rather than text or a list of content parts."""
    parts = result if isinstance(result, list | tuple) else ()
    has_part = any(isinstance(part, Mapping) and _PART_TYPE.search(str(part.get("type"))) for part in parts)
    return not has_part and not isinstance(result, str | None)


def reasoning_of(message: Message) -> str:
    return next(filter(None, (text_of(message, key) for key in REASONING_KEYS if key in message)), "")


def is_trained(message: Message) -> bool:
    if (weight := message.get("weight")) not in (None, 0, 1):
        raise ValueError(f"weight must be 0 or 1, got {weight!r}")
    if (loss := message.get("loss")) not in (None, False, True):
        raise ValueError(f"loss must be true or false, got {loss!r}")
    return message.get("role") == "assistant" and 0 not in (weight, loss)


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a tool or a call, with or without the {"type": "function", "function": ...} around it."""
    function = item.get("function", item)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"a tool or a call needs a function with a name, got {item!r:.80}")
    return function


def arguments_of(function: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        return {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"the arguments of {function['name']!r} are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {function['name']!r} must be an object, got {arguments!r:.80}")
    return arguments


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a value has no JSON form: {error}") from None


def from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return result


def assistant_message(content: str, reasoning: str, calls: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
    """`calls` are names with their arguments as JSON."""
    tool_calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}
