"""The columns that rows of every recipe share: messages, tools and the reasoning effort."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from posttrain.columns import from_cell
from posttrain.training.config import EFFORT_WINDOWS

Messages = list[Mapping[str, Any]]

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")
_ROLES = ("system", "user", "assistant", "tool")
_EFFORT_NAMES = {"nonthink": "none", "thinkhigh": "high", "thinkmax": "max"}


def text_or_messages(value: Any, column: str) -> str | Messages:
    parsed = from_cell(value, "[")
    if isinstance(parsed, list | tuple) and parsed and all(map(_is_message, parsed)):
        return list(map(_tidied, parsed))
    if not isinstance(value, str):
        raise ValueError(f'{column} must be text, or a list of messages that each have a "role" and a "content"')
    if not value.strip():
        raise ValueError(f"the {column} is blank")
    if _WRITTEN_MESSAGES.match(value):  # as pandas and datasets write a list into a CSV cell
        raise ValueError(f"the {column} looks like messages, but is not a JSON list of them; write it with json.dumps")
    value.encode()  # a lone surrogate, which JSON allows, fails here with its position
    return value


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


def _tidied(message: Mapping[str, Any]) -> dict[str, Any]:
    """Tables pad messages with nulls. A template would write out "Assistant" as it is, and it would not be trained."""
    role = message["role"].strip().lower()
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": role} if role in _ROLES else given


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str) or not value["role"]:
        return False
    return isinstance(value.get("content"), str | list) or bool(value.get("tool_calls"))
