"""The columns that rows of every recipe share: messages, the system prompt, tools and the reasoning effort."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from posttrain.chat.equivalents import standardized
from posttrain.chat.messages import RARE_KEYS, reasoning_of, text_of
from posttrain.columns import from_cell
from posttrain.training.config import EFFORT_WINDOWS

Messages = list[Mapping[str, Any]]
P = TypeVar("P", bound=str | Messages)

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_EFFORT_NAMES = {"nonthink": "none", "thinkhigh": "high", "thinkmax": "max"}


def text_or_messages(value: Any, column: str) -> str | Messages:
    parsed = from_cell(value, "[")
    if _are_messages(parsed, in_text=isinstance(value, str)):
        # Which other roles there are is for the chat format to say.
        messages = standardized(parsed, has_role=lambda role: True)
        if all(map(_says_something, messages)):
            return messages
    if not isinstance(value, str):
        raise ValueError(f'{column} must be text, or a list of messages that each have a "role" and a "content"')
    if not value.strip():
        raise ValueError(f"the {column} is blank")
    if _WRITTEN_MESSAGES.match(value):  # as pandas and datasets write a list into a CSV cell
        raise ValueError(f"the {column} looks like messages, but is not a JSON list of them; write it with json.dumps")
    value.encode()  # a lone surrogate, which JSON allows, fails here with its position
    return value


def with_system_column(row: Mapping[str, Any], prompt: P) -> P:
    """Data sets often keep the system prompt in a column of its own, and some have it in the prompt as well."""
    system = text_of(row, "system")
    own = prompt if isinstance(prompt, str) else text_of(prompt[0]) if prompt[0]["role"] == "system" else ""
    return prompt if system.strip() in own else cast(P, with_system(prompt, system))


def with_system(prompt: str | Messages, system: str) -> str | Messages:
    """It goes before the prompt's own system message, or before a prompt that is text, with a blank line between."""
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    first, *rest = prompt
    if first["role"] == "system":
        return [{**first, "content": f"{system}\n\n{text_of(first)}"}, *rest]
    return [{"role": "system", "content": system}, *prompt]


def as_messages(role: str, value: str | Messages) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def with_completion(prompt: Messages, completion: str | Messages) -> Messages:
    """The conversation in which only the completion is trained."""
    untrained = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return [*untrained, *as_messages("assistant", completion)]


def effort_of(row: Mapping[str, Any], default: str | None) -> str | None:
    name = re.sub(r"[\s_-]", "", str(row.get("effort", "")).lower())
    effort = _EFFORT_NAMES.get(name, name) or default
    if effort is not None and effort not in EFFORT_WINDOWS:
        raise ValueError(f"effort must be one of {', '.join(EFFORT_WINDOWS)}; got {row['effort']!r}")
    return effort


def tools_of(row: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    tools = from_cell(row.get("tools", []), "[")
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError("tools must be a list of tools' JSON schemas")
    return list(tools) or None


@contextmanager
def at_place(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def _are_messages(values: Any, in_text: bool) -> bool:
    """Each has a role, or is ShareGPT's. Other JSON has "from" and "value" too, so in text they need a user's turn."""
    if not isinstance(values, list | tuple) or not values or not all(isinstance(value, Mapping) for value in values):
        return False
    speakers = [value.get("role") or value.get("from") for value in values]
    if not all(isinstance(speaker, str) and speaker for speaker in speakers):
        return False
    has_user = any(speaker.strip().lower() in ("human", "user") for speaker in speakers)
    return has_user or not in_text or all("role" in value for value in values)


def _says_something(message: Mapping[str, Any]) -> bool:
    if isinstance(message.get("content"), str | list | Mapping):
        return True
    return any(message.get(key) for key in ("tool_calls", *RARE_KEYS)) or bool(reasoning_of(message))
