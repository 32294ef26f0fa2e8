"""Rewards by name, for command lines and configuration files."""

import hashlib
import importlib
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

BUILT_IN = {
    "exact_match": "posttrain.rewards.verifiers:exact_match",
    "math": "posttrain.rewards.verifiers:math",
    "unit_tests": "posttrain.rewards.unit_testing:unit_tests",
}


def load_reward(spec: str) -> Callable[..., Any]:
    """A built-in's name, "file.py:function" or "module:function"."""
    source, _, name = BUILT_IN.get(spec, spec).rpartition(":")
    if not source or not name:
        raise ValueError(f"unknown reward {spec!r}; give {', '.join(BUILT_IN)}, FILE.py:FUNCTION or MODULE:FUNCTION")
    try:
        module = _run_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
        function: Any = reduce(getattr, name.split("."), module)
    except Exception as error:
        raise ValueError(f"cannot load the reward {spec!r}: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"the reward {spec!r} is a {type(function).__name__}, not a function")
    return function


def _run_file(path: Path) -> ModuleType:
    """Once for each content, so that several rewards of one file share its globals."""
    path = path.resolve()
    source = path.read_bytes()
    name = f"_reward_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
        module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up while it runs
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
