"""`posttrain distill`: its flags and its TOML file, as a DistillConfig."""

import argparse
import difflib
import json
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro
from tyro.conf import arg

from posttrain import recipes


def _literal(text: str) -> Any:
    """JSON, with true, false and null also in Python's spelling; anything else is a string."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except json.JSONDecodeError:
        return text


class _Repeated(NamedTuple):
    """A setting that takes one flag for each of its entries: NAME=VALUE pairs if there is a way to `convert`."""

    flag: str
    metavar: str
    convert: Callable[[str], Any] | None = None


_REPEATED = {
    "teachers": _Repeated("teacher", "NAME=MODEL", str),
    "teacher_weights": _Repeated("teacher-weight", "NAME=X", float),
    "teacher_system_prompts": _Repeated("teacher-system-prompt", "NAME=TEXT", str),
    "chat_template_args": _Repeated("chat-template-arg", "NAME=VALUE", _literal),
    "servers": _Repeated("server", "URL"),
    "lora_targets": _Repeated("lora-target", "NAME"),
    "qat_linears": _Repeated("qat-linear", "PATTERN"),
}
_PATHS = {"student": "MODEL", "out": "DIR", "prompts": "FILE", "eval_prompts": "FILE"}


def _flag_fields() -> Iterator[tuple[str, Any, Any]]:
    """The config's fields, with the types that a command line can give them."""
    for each in fields(recipes.DistillConfig):
        if repeated := _REPEATED.get(each.name):
            spelling = arg(name=repeated.flag, metavar=repeated.metavar, help_behavior_hint="(repeatable)")
            yield each.name, Annotated[list[str], spelling], field(default_factory=list)
        elif metavar := _PATHS.get(each.name):
            yield each.name, Annotated[str | None, arg(metavar=metavar)], field(default=each.default)
    yield "config", Annotated[str | None, arg(metavar="FILE", help="TOML settings, which flags override.")], None
    check = arg(help="Check the inputs and estimate memory, then stop.")
    yield "dry_run", Annotated[tyro.conf.FlagCreatePairsOff[bool], check], False


DistillFlags: Any = make_dataclass(
    "DistillFlags",
    _flag_fields(),
    bases=(recipes.DistillConfig,),
    # The config that is made from the flags does the checking.
    namespace={"__doc__": "Merge teachers into a student by on-policy distillation.", "__post_init__": lambda _: None},
    frozen=True,
    kw_only=True,
)


def run_distill(flags: Any) -> None:
    settings = {each.name: getattr(flags, each.name) for each in fields(recipes.DistillConfig)}
    for name, (flag, _, convert) in _REPEATED.items():
        settings[name] = list(settings[name]) if convert is None else _mapping(f"--{flag}", settings[name], convert)
    if not settings["teachers"]:
        raise ValueError("give at least one --teacher NAME=MODEL")
    config = recipes.DistillConfig(**settings)
    if flags.dry_run:
        sizes = recipes.estimate_memory(config)
        print("The inputs are fine. Memory per rank, by arithmetic:")
        print("\n".join(f"{size:10.2f} GiB  {name}" for name, size in sizes.items()))
        return
    from torch import OutOfMemoryError

    try:
        print(f"the student is in {recipes.distill(config)}")
    except OutOfMemoryError as error:
        raise OSError(
            "out of device memory; the run can go on with lower --micro-batch-tokens or --teacher-memory-gb, "
            f"with --gradient-checkpointing, or on more ranks. {error}"
        ) from error


def with_config_file(arguments: list[str]) -> list[str]:
    """The command line with its TOML file spelt out as flags, so that both are checked alike."""
    parser = argparse.ArgumentParser(prog="posttrain distill", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    if arguments[:1] != ["distill"] or (path := parser.parse_known_args(arguments)[0].config) is None:
        return arguments
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    given = {
        word.partition("=")[0].replace("_", "-").replace("--no-", "--", 1)
        for word in arguments
        if word.startswith("--")
    }
    return [
        "distill",
        *(word for key, value in table.items() for word in _as_flags(path, key, value, given)),
        *arguments[1:],
    ]


def _as_flags(path: str, key: str, value: Any, given: set[str]) -> Iterator[str]:
    defaults = {each.name: each.default for each in fields(recipes.DistillConfig)}
    name = key.lower().replace("-", "_")
    if name not in defaults:
        close = difflib.get_close_matches(name, defaults, n=1)
        raise ValueError(f"{path}: unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    repeated = _REPEATED.get(name)
    flag = repeated.flag if repeated else name.replace("_", "-")
    kind = (dict if repeated.convert else list) if repeated else bool if isinstance(defaults[name], bool) else None
    if not isinstance(value, kind) if kind else isinstance(value, dict | list | bool):
        wanted = {dict: "a table", list: "a list", bool: "true or false", None: "a number or a string"}[kind]
        raise ValueError(f"{path}: {key} must be {wanted}, got {value!r}")
    if f"--{flag}" in given:
        return
    if isinstance(value, dict):
        spell = json.dumps if name == "chat_template_args" else str
        yield from (f"--{flag}={entry}={spell(each)}" for entry, each in value.items())
    elif isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    else:
        yield from (f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]))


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
