"""Requests and results of commands and Python functions, as the agent wants and gives them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.results import CallResult, ExecResult
from posttrain.sandbox.spec import Command, Spec, check_seconds, check_text, checked_env

DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


def settings(spec: Spec, image_env: Mapping[str, str], image_workdir: str) -> tuple[dict[str, str], str]:
    """The environment and workdir of a sandbox's commands."""
    workdir = check_text("workdir", spec.workdir or image_workdir)
    return checked_env({**DEFAULT_ENV, **image_env, **spec.env}), workdir


def seconds(spec: Spec, timeout: float | None) -> float:
    return float(spec.limits.timeout if timeout is None else check_seconds("timeout", timeout))


def program(command: Command) -> tuple[int, list[str]]:
    if isinstance(command.args, str):
        return wire.SCRIPT, [str(command.args)]
    return wire.PROGRAM, list(map(str, command.args))


def encode_call(source: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> bytes:
    if not isinstance(source, str) or not isinstance(name, str) or not name.isidentifier():
        raise ValueError("a call needs Python source, and the name of a function in it")
    try:
        return json.dumps([source, name, list(args), dict(kwargs or {})]).encode()
    except TypeError as error:
        raise ValueError(f"a function's arguments must be JSON values: {error}") from None


def decode_call(result: ExecResult, value: bytes) -> CallResult:
    """Exit code 0 means that there is a value, even if the function called `exit(0)`."""
    if result.exit_code == 0:
        try:
            return CallResult(**vars(result), value=json.loads(value))
        except (ValueError, RecursionError):
            problem = b"returned a value that is too large or too deep" if value else b"ended without returning"
            result = replace(result, exit_code=1, stderr=result.stderr + b"the function " + problem + b"\n")
    return CallResult(**vars(result))
