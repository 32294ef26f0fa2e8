"""The ways in which models write tool calls, as fields of a response template for transformers' `parse_response`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from posttrain.chat.controls import DSML


class CallFormat(NamedTuple):
    calls: Mapping[str, Any]  # the field "tool_calls"
    marker: str  # a pattern that is left over only where a call is broken
    content: Mapping[str, Any] = {}  # by default, all that is not a call
    closing: str | None = None  # what ends the reasoning before a call, if not the same as before an answer
    ends: tuple[str, ...] = ()  # tokens that the model also ends a call with, although its template does not


def _field(opening: str, closing: str | None = None, content: str = "json", **content_args: Any) -> dict[str, Any]:
    """`opening` may capture the `name` and the `id`. Without a name, the content is whole calls."""
    field = {"open_pattern": opening, "repeats": True, "content": content, "content_args": content_args}
    if "<name>" in opening:
        field["transform"] = {"name": "{name}", "arguments": "{content}"} | (
            {"id": "{id}"} if "<id>" in opening else {}
        )
    if closing:  # transformers would take a call that is never closed
        field |= {"open_pattern": f"{opening}(?=.*?(?:{closing}))", "close_pattern": closing}
    return field


def _tags(opening: str, closing: str, argument: str) -> dict[str, Any]:
    """Arguments as unquoted text. Anything between them matches without a key, which is an error."""
    return _field(opening, closing, "xml-inline", tag_pattern=rf"{argument}|\S")


_HARMONY = r"to=(?:functions\.)?(?P<name>[^\s<]+)[^<]*(?:<\|(?:channel|constrain)\|>[^<]*)*<\|message\|>"
_LLAMA = r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type": ?"function",\s*)?"name": ?"[^"]*",\s*"parameters")'
_DSML = f"{DSML} ?"

CALL_FORMATS = (
    # Hermes, Qwen2.5 and Qwen3
    CallFormat(_field("<tool_call>", "</tool_call>"), "<tool_call>"),
    # Qwen3-Coder, Qwen3.5 and Nemotron 3
    CallFormat(
        _tags(
            r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
        ),
        "<tool_call>",
    ),
    # GLM
    CallFormat(
        _tags(
            r"<tool_call>\s*(?P<name>[^<\s]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))",
        ),
        "<tool_call>",
    ),
    # Llama 3
    CallFormat(_field(_LLAMA), r"<\|python_tag\|>", ends=("<|eom_id|>",)),
    # Mistral, up to Nemo and Small 3.1, and since
    CallFormat(_field(r"\[TOOL_CALLS\]"), r"\[TOOL_CALLS\]"),
    CallFormat(
        _field(r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]", r"(?=\[TOOL_CALLS\])|\Z"),
        r"\[TOOL_CALLS\]",
    ),
    # gpt-oss. Its template puts the recipient before the channel, and the model mostly after.
    CallFormat(
        _field(_HARMONY),
        _HARMONY,
        content={"open": "<|channel|>commentary<|message|>", "close": "<|end|>"},
        closing="<|end|>",
    ),
    # Gemma 4
    CallFormat(
        _field(
            r"<\|tool_call>call:(?P<name>[^{\s]+)",
            r"<tool_call\|>",
            string_delims=[['<|"|>', '<|"|>']],
            unquoted_keys=True,
        ),
        r"<\|tool_call>",
    ),
    # LFM2
    CallFormat(_field(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"), r"<\|tool_call_start\|>"),
    # DeepSeek-V4 and V4.1
    CallFormat(
        _tags(
            rf'(?:<{_DSML}(?:tool_)?calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]+)">',
            rf"</{_DSML}invoke>\s*(?:</{_DSML}(?:tool_)?calls>|(?=<{_DSML}invoke))",
            rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="\w+">(?P<value>.*?)</{_DSML}parameter>',
        ),
        DSML,
    ),
)
