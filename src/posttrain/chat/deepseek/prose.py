"""The two passages of a prompt that are wording rather than structure, and where a tokenizer's come from."""

import ast
import json
import re
import string
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from posttrain.chat.controls import DSML, END_THINK, THINK, missing_controls

SCHEMAS = "{tool_schemas}"
_FORMAT = 1
_ENCODER = "encoding/encoding_dsv4.py"
_PLACEHOLDERS = {"dsml_token": DSML, "thinking_start_token": THINK, "thinking_end_token": END_THINK}
_HEADER = "{#- posttrain deepseek-v4, format 1 -#}\n"
_SETTING = re.compile(r'\{%- set (before_schemas|after_schemas|think_max) = (".*") -%\}\n')
_UNREADABLE = (OSError, SyntaxError, KeyError, TypeError, ValueError)

ReadFile = Callable[[str], bytes | None]  # a checkpoint's file by its name, or None if there is none

_TOOLS = f"""# Tools

These tools are at hand, one JSON schema to a line:

{SCHEMAS}

To call some, end your reply with a blank line and one block of this form:

<{DSML}tool_calls>
<{DSML}invoke name="TOOL">
<{DSML}parameter name="NAME" string="true">text, unquoted and unescaped</{DSML}parameter>
<{DSML}parameter name="NAME" string="false">any other value, as JSON</{DSML}parameter>
</{DSML}invoke>
</{DSML}tool_calls>

Write one invoke for each call, and keep to the schemas. A reply that opens with {THINK} closes its reasoning with \
{END_THINK} before it answers or calls.
"""
_THINK_MAX = (
    "Reason for as long as the problem deserves. Write out each step, try the other approaches that could work, "
    "look for cases that would break your answer, and check it before you give it."
)


@dataclass(frozen=True)
class Prose:
    """It is part of the format, so the spelling of a control token in it is that token."""

    tools: str = _TOOLS  # used as it is, with the schemas in place of {tool_schemas}
    think_max: str = _THINK_MAX  # one blank line follows it

    def __post_init__(self) -> None:
        for name, text in asdict(self).items():
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"{name} must be text that is not empty, got {text!r}")
        if (count := self.tools.count(SCHEMAS)) != 1:
            raise ValueError(f"tools must hold {SCHEMAS} once, where the schemas go, but holds it {count} times")

    @property
    def think_max_paragraph(self) -> str:
        return self.think_max.rstrip("\n") + "\n\n"

    @classmethod
    def load(cls, path: str | Path) -> "Prose":
        """From a JSON object with "tools", "think_max" or both. What it leaves out keeps its default."""
        try:
            content = json.loads(Path(path).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("expected a JSON object")
            if (version := content.pop("format", _FORMAT)) != _FORMAT:
                raise ValueError(f"it has format {version!r}, and this version reads format {_FORMAT}")
            if unknown := content.keys() - {"tools", "think_max"}:
                raise ValueError(f"unknown key {min(unknown)!r}; the keys are 'tools' and 'think_max'")
            return cls(**content)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load prose from {path}: {error}") from error

    def save(self, path: str | Path) -> None:
        Path(path).write_text(json.dumps({"format": _FORMAT, **asdict(self)}, ensure_ascii=False, indent=1), "utf-8")


class CheckpointProse:
    """What a DeepSeek-V4 checkpoint was trained on: constants in the encoder that it ships, which is never run.

    A passage is read when a conversation first needs it, so that other conversations do without the file.
    """

    def __init__(self, read_file: ReadFile) -> None:
        self._read_file = read_file

    @cached_property
    def tools(self) -> str:
        try:
            pieces = string.Formatter().parse(self._constants["TOOLS_TEMPLATE"])
            values = _PLACEHOLDERS | {"tool_schemas": SCHEMAS, None: ""}
            return Prose(tools="".join(text + values[name] for text, name, *_ in pieces)).tools
        except _UNREADABLE as error:
            raise _unavailable("tool instructions", error) from error

    @cached_property
    def think_max_paragraph(self) -> str:
        try:
            by_effort = self._constants.get("REASONING_EFFORT_PROMPTS")  # in later releases
            instruction = by_effort["max"] if by_effort else self._constants["REASONING_EFFORT_MAX"]
            return Prose(think_max=instruction).think_max_paragraph
        except _UNREADABLE as error:
            raise _unavailable("Think Max instruction", error) from error

    @cached_property
    def _constants(self) -> dict[str, Any]:
        if (source := self._read_file(_ENCODER)) is None:
            raise ValueError("there is no such file")
        constants = {}
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    with suppress(ValueError, TypeError):  # code, not data
                        constants[name] = ast.literal_eval(value)
        return constants


AnyProse = Prose | CheckpointProse


def _unavailable(passage: str, error: Exception) -> ValueError:
    cause = f"it does not give {error} as a constant" if isinstance(error, KeyError) else error
    return ValueError(
        f"cannot read the {passage} that this DeepSeek-V4 checkpoint was trained on from its {_ENCODER}: {cause}. "
        "Copy that file from the model's repository, or give the text with --chat-prose"
    )


def template_with(prose: AnyProse) -> str:
    """The format as a chat template, which plain transformers can run and which carries the prose."""
    before, after = prose.tools.split(SCHEMAS)
    settings = {"before_schemas": before, "after_schemas": after, "think_max": prose.think_max_paragraph}
    lines = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in settings.items()]
    return _HEADER + "".join(lines) + files(__package__).joinpath("chat_template.jinja").read_text("utf-8")


def prose_of(tokenizer: Any, read_file: ReadFile | None = None) -> AnyProse:
    """The prose that was saved with the tokenizer; or its checkpoint's, if it came with the format's tokens."""
    if not (template := str(tokenizer.chat_template)).startswith(_HEADER):
        if missing_controls(tokenizer) or not tokenizer.name_or_path:
            return Prose()
        return CheckpointProse(read_file or partial(_read_beside, tokenizer))
    try:
        saved = {name: json.loads(text) for name, text in _SETTING.findall(template)}
        return Prose(saved["before_schemas"] + SCHEMAS + saved["after_schemas"], saved["think_max"].rstrip("\n"))
    except (KeyError, ValueError) as error:
        raise ValueError(f"the prose at the top of the tokenizer's chat template is damaged: {error!r}") from None


def _read_beside(tokenizer: Any, name: str) -> bytes | None:
    from transformers.utils import cached_file

    path = cached_file(tokenizer.name_or_path, name, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path).read_bytes()
