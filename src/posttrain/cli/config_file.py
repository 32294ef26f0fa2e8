"""A recipe's TOML file, spelt out as flags so that both are checked alike."""

import argparse
import difflib
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from posttrain.cli.flags import ALIASES, REPEATED
from posttrain.training.config import TrainingConfig


def with_config_file(config_class: type[TrainingConfig], arguments: list[str]) -> list[str]:
    """`arguments` are those after the recipe's name."""
    parser = argparse.ArgumentParser(prog=f"posttrain {config_class.RECIPE}", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    if (path := parser.parse_known_args(arguments)[0].config) is None:
        return arguments
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, OSError, RecursionError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    flags = (word[2:].partition("=")[0].replace("_", "-").removeprefix("no-") for word in arguments if word[:2] == "--")
    given = {ALIASES.get(flag, flag) for flag in flags}
    types = {each.name: each.type for each in fields(config_class)}
    return [
        *(word for key, value in table.items() for word in _as_flags(path, key, value, types, given)),
        *arguments,
    ]


def _as_flags(path: str, key: str, value: Any, types: Mapping[str, Any], given: set[str]) -> Iterator[str]:
    name = key.lower().replace("-", "_")
    name = ALIASES.get(name, name)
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
        yield from (f"--{flag}={entry}={spell(each)}" for entry, each in value.items())
    elif isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    else:
        yield from (f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]))
