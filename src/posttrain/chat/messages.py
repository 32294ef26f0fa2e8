"""OpenAI-style messages: reads their parts, and turns the other ways to write a conversation into them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from posttrain.chat.controls import END_THINK, THINK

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
ROLES = ("system", "user", "assistant", "tool")
_SPEAKERS = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant")
_CALL_ROLES = ("function_call", "tool_call")
_RESULT_ROLES = ("observation", "function", "function_response", "tool_response", "tool_result")
# Some formats have one of these as a role of their own.
_FALLBACK_ROLES = {"developer": "system"} | dict.fromkeys((*_RESULT_ROLES, "ipython", "environment"), "tool")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_INLINE_REASONING = re.compile(rf"\s*{THINK}(.*?){END_THINK}(.*)", re.DOTALL)
_PART_TYPE = re.compile(r"^(input_|output_)?(text|image|audio|video)(_url)?$")
_TRAINED_FLAGS = ("loss", "train", "training")
_LABELS = {"role", "content", "name", "id", "tool_call_id", "weight", "task", *_TRAINED_FLAGS}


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
    for key in _TRAINED_FLAGS:
        if message.get(key) not in (None, False, True):
            raise ValueError(f"{key} must be true or false, got {message[key]!r}")
    return message.get("role") == "assistant" and 0 not in (weight, *map(message.get, _TRAINED_FLAGS))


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


def standardized(messages: Messages, has_role: Callable[[str], bool]) -> list[Message]:
    """In OpenAI's form. `has_role` says whether the format has a role. What has no equivalent is left as it is."""
    standard: list[Message] = []
    unanswered: list[Message] = []  # calls that came without ids, so their results have none either
    for index, given in enumerate(objects("messages", messages)):
        with in_message(index):
            message = _with_standard_content(_with_role_and_content(given))
            role = _role(message)
            if calls := message.pop("tool_calls", None):
                message["tool_calls"] = standard_calls("tool_calls", calls)
            if role in _CALL_ROLES or _has_legacy_call(message):
                message = _with_calls(message, role, index)
                unanswered += message["tool_calls"]
                if role in _CALL_ROLES and standard and _continues(standard[-1], message):
                    earlier = standard.pop()
                    calls = [*earlier.get("tool_calls", []), *message["tool_calls"]]
                    message = {**message, **earlier, "tool_calls": calls}
            elif unanswered and _FALLBACK_ROLES.get(role, role) == "tool":
                message = _answering(unanswered, message)
            else:
                unanswered.clear()
            if role in _FALLBACK_ROLES:
                message["role"] = role if has_role(role) else _FALLBACK_ROLES[role]
            elif role in ROLES:
                message["role"] = role
            is_trained(message)  # refuses a bad weight while its place is known
            standard.append(message)
    return standard


def _with_role_and_content(message: Message) -> dict[str, Any]:
    """ShareGPT has keys of its own."""
    standard = without_nulls(message)
    for sharegpt, key in ("from", "role"), ("value", "content"):
        if sharegpt in standard and key not in standard:
            standard[key] = standard.pop(sharegpt)
    return standard


def _role(message: Message) -> str:
    role = str(message.get("role")).strip().lower().replace("-", "_")
    return _SPEAKERS.get(role, role)


def _with_standard_content(message: dict[str, Any]) -> dict[str, Any]:
    if media := [key for key in _MEDIA_KEYS if message.get(key)]:
        raise ValueError(f"it has {media[0]!r}; only text is supported")
    if message.get("refusal") and not message.get("content"):
        message["content"] = message.pop("refusal")
    parts = message.get("content")
    if _role(message) in ("system", "developer", "user", "assistant") and isinstance(parts, list | tuple):
        message["content"] = []
        for part in objects("content", [text_part(part) if isinstance(part, str) else part for part in parts]):
            if (kind := part.get("type")) in ("thinking", "reasoning"):
                reasoning = text_of(part, kind) or text_of(part, "text")
                message["reasoning_content"] = "\n\n".join(filter(None, [reasoning_of(message), reasoning]))
            else:
                message["content"].append({**part, "type": "text"} if kind in ("input_text", "output_text") else part)
    if not reasoning_of(message) and (blocks := message.get("reasoning_details") or message.get("thinking_blocks")):
        texts = (text_of(block, key) for block in objects("reasoning", blocks) for key in ("text", "thinking"))
        message["reasoning_content"] = "\n\n".join(filter(None, texts))
    if len({text_of(message, key) for key in REASONING_KEYS if key in message} - {""}) > 1:
        raise ValueError(f"it has different reasoning under two of the keys {', '.join(REASONING_KEYS)}")
    return message


def _has_legacy_call(message: Message) -> bool:
    """As OpenAI wrote a call before it had `tool_calls`."""
    call = message.get("function_call")
    return _role(message) == "assistant" and isinstance(call, Mapping | str) and "arguments" in call


def _with_calls(message: dict[str, Any], role: str, index: int) -> dict[str, Any]:
    written = message.pop("content" if role in _CALL_ROLES else "function_call", "")
    if isinstance(written, str) and (inline := _INLINE_REASONING.fullmatch(written)):
        message["reasoning_content"], written = inline[1].strip("\n"), inline[2]
    if not (added := standard_calls(f"a {role}", written)):
        raise ValueError(f"a {role} must be a call or a list of calls, got {written!r}")
    calls = list(message.get("tool_calls", []))
    for call in added:  # some templates insist on an id of nine letters and digits
        calls.append(call | {"id": call.get("id") or f"c{index:05}{len(calls):03}"})
    return {"content": "", **message, "role": "assistant", "tool_calls": calls}


def standard_calls(name: str, written: Any) -> list[dict[str, Any]]:
    """From one call or a list of them, as objects or in JSON."""
    try:
        written = from_json(written) if isinstance(written, str) else written
    except ValueError as error:
        raise ValueError(f"{name} must be a call or a list of calls in JSON: {error}") from None
    return list(map(_standard_call, objects(name, [written] if isinstance(written, Mapping) else written)))


def _standard_call(given: Message) -> dict[str, Any]:
    call = without_nulls(given)
    function = without_nulls(function_of(call))
    if "function" not in call:
        function.pop("type", None)
        call = {"type": "function"} | ({"id": function.pop("id")} if "id" in function else {})
    if key := next((key for key in _ARGUMENT_KEYS if key in function), None):
        function = {"arguments" if name == key else name: value for name, value in function.items()}
    elif unknown := function.keys() - {"name", "index"}:
        raise ValueError(f"a call has a name and arguments, but this one has {min(unknown)!r}")
    return call | {"function": function}


def without_nulls(given: Message) -> dict[str, Any]:
    """Tables fill the keys that an object lacks with None. Deeper down, as in arguments, a null is meant."""
    return {key: value for key, value in given.items() if value is not None}


def _continues(earlier: Message, calling: Message) -> bool:
    """Whether a turn of calls belongs to the reply before it."""
    same_speaker = earlier.get("role") == "assistant" and is_trained(earlier) == is_trained(calling)
    return same_speaker and not reasoning_of(calling)


def _answering(unanswered: list[Message], result: dict[str, Any]) -> dict[str, Any]:
    """A result answers the first open call that it names, or else the first."""
    named = [call for call in unanswered if call["function"]["name"] == result.get("name")]
    call = (named or unanswered)[0]
    unanswered.remove(call)
    return {"tool_call_id": call.get("id"), "name": call["function"]["name"], **result}
