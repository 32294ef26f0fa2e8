"""`posttrain distill`, `sft` and `grpo`: a recipe's config as flags or a TOML file, and back."""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro
from tyro.conf import arg

from posttrain import recipes
from posttrain.training.config import Settings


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


REPEATED = {
    "teachers": Repeated("teacher", "NAME=MODEL", str),
    "models": Repeated("model", "MODEL"),
    "teacher_weights": Repeated("teacher-weight", "NAME=X", float),
    "teacher_system_prompts": Repeated("teacher-system-prompt", "NAME=TEXT", str),
    "rewards": Repeated("reward", "REWARD"),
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


def flags_class(config_class: type[Settings], summary: str) -> Any:
    """A subclass whose fields have the types that a command line can give, with `config` and `dry_run` besides."""
    # The config that is made from the flags does the checking.
    namespace = {"__doc__": summary, "__post_init__": lambda _: None, "config_class": config_class}
    name, bases = f"{config_class.__name__}Flags", (config_class,)
    return make_dataclass(name, _flag_fields(config_class), bases=bases, namespace=namespace, frozen=True, kw_only=True)


def to_config(flags: Any) -> Any:
    config_class = flags.config_class
    required = {item.name for item in fields(config_class) if item.default is item.default_factory is MISSING}
    settings = {setting.name: getattr(flags, setting.name) for setting in fields(config_class)}
    for name in settings.keys() & REPEATED.keys():
        flag, metavar, convert = REPEATED[name]
        if name in required and not settings[name]:
            raise ValueError(f"give at least one --{flag} {metavar}")
        settings[name] = list(settings[name]) if convert is None else _mapping(f"--{flag}", settings[name], convert)
    return config_class(**settings)


def _flag_fields(config_class: type[Settings]) -> Iterator[tuple[str, Any, Any]]:
    for setting in fields(config_class):
        if repeated := REPEATED.get(setting.name):
            spelling = arg(name=repeated.flag, metavar=repeated.metavar, help_behavior_hint="(repeatable)")
            yield setting.name, Annotated[list[str], spelling], field(default_factory=list)
        elif metavar := _PATHS.get(setting.name):
            aliases = [f"--{alias}" for alias, name in ALIASES.items() if name == setting.name]
            yield (
                setting.name,
                Annotated[str | None, arg(metavar=metavar, aliases=aliases)],
                field(default=setting.default),
            )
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


def with_config_file(config_class: type[Settings], arguments: list[str]) -> list[str]:
    """The arguments after the recipe's name, with the file spelt out as flags so that both are checked alike."""
    parser = argparse.ArgumentParser(prog=f"posttrain {config_class.RECIPE}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    if (path := parser.parse_known_args(arguments)[0].config) is None:
        return arguments
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    flags = (word[2:].partition("=")[0].replace("_", "-").removeprefix("no-") for word in arguments if word[:2] == "--")
    types = {setting.name: setting.type for setting in fields(config_class)}
    given = {_unaliased(flag, types) for flag in flags}
    return [word for key, value in table.items() for word in _as_flags(path, key, value, types, given)] + arguments


def _unaliased(name: str, settings: Mapping[str, Any]) -> str:
    return ALIASES[name] if ALIASES.get(name) in settings else name


def _as_flags(path: str, key: str, value: Any, types: Mapping[str, Any], given: set[str]) -> Iterator[str]:
    name = _unaliased(key.lower().replace("-", "_"), types)
    if name not in types:
        close = difflib.get_close_matches(name, types, n=1)
        raise ValueError(f"{path}: unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    repeated = REPEATED.get(name)
    flag = repeated.flag if repeated else name.replace("_", "-")
    kind = (dict if repeated.convert else list) if repeated else bool if types[name] in (bool, bool | None) else None
    if not isinstance(value, kind) if kind else isinstance(value, dict | list | bool):
        wanted = {dict: "a table", list: "a list", bool: "true or false", None: "a number or a string"}[kind]
        raise ValueError(f"{path}: {key} must be {wanted}, got {value!r}")
    if flag in given:
        return
    if isinstance(value, dict):
        spell = json.dumps if name == "chat_template_args" else str
        yield from (f"--{flag}={entry}={spell(inner)}" for entry, inner in value.items())
    elif isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    else:
        yield from (f"--{flag}={entry}" for entry in (value if isinstance(value, list) else [value]))


_NO_MEMORY = re.compile("allocate memory|not enough memory|bad_alloc|could not create a (primitive|memory)", re.I)
RECIPES = {
    "distill": flags_class(recipes.DistillConfig, "Merge teachers into a student by on-policy distillation."),
    "sft": flags_class(recipes.SFTConfig, "Fine-tune a model on the assistant's turns of conversations."),
    "grpo": flags_class(recipes.GRPOConfig, "Train a model on rewards, with DeepSeek-V3.2's GRPO."),
}


def run_recipe(flags: Any) -> None:
    config = to_config(flags)
    if flags.dry_run:
        print(f"The inputs are fine. {recipes.dry_run(config).table()}")
        return
    from torch import OutOfMemoryError

    try:
        print(f"the student is in {getattr(recipes, config.RECIPE)(config)}")
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch and oneDNN raise a plain RuntimeError.
        if not isinstance(error, OutOfMemoryError | MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        raise OSError(
            f"out of {'device' if isinstance(error, OutOfMemoryError) else 'host'} memory; the run can resume with "
            f"a lower --device-memory-gb or --micro-batch-tokens, or on more ranks. {error}"
        ) from error
