"""The `posttrain` command. Nothing here loads torch before a command needs it."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar

import tyro

from posttrain import recipes

T = TypeVar("T")


def _pairs(flag: str, metavar: str, help: str) -> Any:
    return tyro.conf.arg(name=flag, metavar=metavar, help=help, help_behavior_hint="(repeatable)")


@dataclass(frozen=True, kw_only=True)
class _DistillFlags(recipes.DistillConfig):
    """Merge teachers into a student by on-policy distillation."""

    student: Annotated[str, tyro.conf.arg(metavar="MODEL", help="The model to train: a hub name or a folder.")]
    prompts: Annotated[str, tyro.conf.arg(metavar="FILE", help="A JSONL, JSON, CSV or Parquet file.")]
    out: Annotated[str, tyro.conf.arg(metavar="DIR", help="A new or empty folder for metrics and the model.")]
    teachers: Annotated[  # type: ignore[assignment]
        list[str], _pairs("teacher", "NAME=MODEL", "A teacher's hub name, folder or fsspec URL.")
    ] = field(default_factory=list)
    teacher_weights: Annotated[  # type: ignore[assignment]
        list[str], _pairs("teacher-weight", "NAME=X", "For rows that name no teacher. By default each of K has 1/K.")
    ] = field(default_factory=list)
    chat_template_args: Annotated[  # type: ignore[assignment]
        list[str], _pairs("chat-template-arg", "NAME=VALUE", "For the chat template, such as enable_thinking=false.")
    ] = field(default_factory=list)

    def __post_init__(self) -> None:
        """The config made from these flags does the checking."""


def _distill(flags: _DistillFlags) -> None:
    settings = {each.name: getattr(flags, each.name) for each in fields(flags)}
    settings["teachers"] = _mapping("--teacher", flags.teachers, str)
    settings["teacher_weights"] = _mapping("--teacher-weight", flags.teacher_weights, float)
    settings["chat_template_args"] = _mapping("--chat-template-arg", flags.chat_template_args, _literal)
    if not flags.teachers:
        raise ValueError("give at least one --teacher NAME=MODEL")
    print(f"saved the student to {recipes.distill(recipes.DistillConfig(**settings))}")


def _mapping(flag: str, pairs: Sequence[str], convert: Callable[[str], T]) -> dict[str, T]:
    mapping = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value:
            raise ValueError(f"{flag} takes NAME=VALUE, got {pair!r}")
        if name in mapping:
            raise ValueError(f"{flag} names {name!r} twice")
        try:
            mapping[name] = convert(value)
        except ValueError as error:
            raise ValueError(f"{flag} {pair}: {error}") from error
    return mapping


def _literal(text: str) -> Any:
    """JSON, with true, false and null also in Python's spelling; anything else is a string."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except json.JSONDecodeError:
        return text


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        flags = tyro.extras.subcommand_cli_from_dict(
            {"distill": _DistillFlags},
            prog="posttrain",
            description="Post-training for language models.",
            args=arguments,
            config=(tyro.conf.UseAppendAction,),
        )
        _distill(flags)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"posttrain: {error}")
