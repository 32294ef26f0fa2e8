"""A recipe's config as command-line flags, and back."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, fields, make_dataclass
from typing import Annotated, Any, NamedTuple

import tyro
from tyro.conf import arg

from posttrain.training.config import TrainingConfig


def _literal(text: str) -> Any:
    """JSON, with true, false and null also in Python's spelling; anything else is a string."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (json.JSONDecodeError, RecursionError):
        return text


class Repeated(NamedTuple):
    """A setting that takes one flag for each of its entries: NAME=VALUE pairs if there is a way to `convert`."""

    flag: str
    metavar: str
    convert: Callable[[str], Any] | None = None
    required: bool = False


REPEATED = {
    "teachers": Repeated("teacher", "NAME=MODEL", str, required=True),
    "teacher_weights": Repeated("teacher-weight", "NAME=X", float),
    "teacher_system_prompts": Repeated("teacher-system-prompt", "NAME=TEXT", str),
    "rewards": Repeated("reward", "REWARD", required=True),
    "reward_weights": Repeated("reward-weight", "NAME=X", float),
    "effort_windows": Repeated("effort-window", "EFFORT=TOKENS", int),
    "effort_length_penalties": Repeated("effort-length-penalty", "EFFORT=X", float),
    "chat_template_args": Repeated("chat-template-arg", "NAME=VALUE", _literal),
    "servers": Repeated("server", "URL"),
    "freeze": Repeated("freeze", "PATTERN"),
    "lora_targets": Repeated("lora-target", "NAME"),
    "qat_linears": Repeated("qat-linear", "PATTERN"),
}
ALIASES = {"model": "student"}
_PATHS = {"student": "MODEL", "reference": "MODEL", "out": "DIR"}
_PATHS |= dict.fromkeys(("prompts", "eval_prompts", "data", "eval_data", "chat_prose"), "FILE")


def flags_class(config_class: type[TrainingConfig], summary: str) -> Any:
    """A subclass whose fields have the types that a command line can give, with `config` and `dry_run` besides."""
    # The config that is made from the flags does the checking.
    namespace = {"__doc__": summary, "__post_init__": lambda _: None}
    name, bases = f"{config_class.__name__}Flags", (config_class,)
    return make_dataclass(name, _flag_fields(config_class), bases=bases, namespace=namespace, frozen=True, kw_only=True)


def to_config(flags: Any) -> Any:
    (config_class,) = type(flags).__bases__
    settings = {each.name: getattr(flags, each.name) for each in fields(config_class)}
    for name in settings.keys() & REPEATED.keys():
        flag, metavar, convert, required = REPEATED[name]
        if required and not settings[name]:
            raise ValueError(f"give at least one --{flag} {metavar}")
        settings[name] = list(settings[name]) if convert is None else _mapping(f"--{flag}", settings[name], convert)
    return config_class(**settings)


def _flag_fields(config_class: type[TrainingConfig]) -> Iterator[tuple[str, Any, Any]]:
    for each in fields(config_class):
        if repeated := REPEATED.get(each.name):
            spelling = arg(name=repeated.flag, metavar=repeated.metavar, help_behavior_hint="(repeatable)")
            yield each.name, Annotated[list[str], spelling], field(default_factory=list)
        elif metavar := _PATHS.get(each.name):
            aliases = [f"--{alias}" for alias, name in ALIASES.items() if name == each.name]
            yield each.name, Annotated[str | None, arg(metavar=metavar, aliases=aliases)], field(default=each.default)
    yield "config", Annotated[str | None, arg(metavar="FILE", help="TOML settings, which flags override.")], None
    check = arg(help="Check the inputs and print the memory plan, then stop.")
    yield "dry_run", Annotated[tyro.conf.FlagCreatePairsOff[bool], check], False


def _mapping(flag: str, pairs: Sequence[str], convert: Callable[[str], Any]) -> dict[str, Any]:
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
