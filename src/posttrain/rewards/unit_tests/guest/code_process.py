"""The process of the code under test. It has no privileges, and the tests believe nothing of it but values."""

# ruff: noqa: PTH103, PTH120  (paths cross as text)

from __future__ import annotations

import builtins
import copy
import importlib
import importlib.util
import io
import os
import socket
import sys
import warnings
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from .bridge import End
from .folders import CODE_FOLDER, Mirror
from .values import plain_type

_PRINTED_CHARACTERS = 1 << 22  # in one call


class _Printed(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._room = _PRINTED_CHARACTERS

    def write(self, text: str) -> int:
        if self._room > 0:
            self._parts.append(text[: self._room])
            self._room -= len(text)
        return len(text)

    @property
    def buffer(self) -> Any:
        return _Bytes(self)

    def fileno(self) -> int:
        return 1

    def reconfigure(self, **settings: Any) -> None:
        pass

    def take(self) -> str:
        parts, self._parts, self._room = self._parts, [], _PRINTED_CHARACTERS
        return "".join(parts)


class _Bytes(io.RawIOBase):
    def __init__(self, printed: _Printed) -> None:
        self._printed = printed

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._printed.write(bytes(data).decode(errors="replace"))
        return len(data)


class _Typed(io.TextIOBase):
    """Reads what is `sys.stdin` in the tests just now."""

    def __init__(self, end: End) -> None:
        self._end = end

    @property
    def buffer(self) -> Any:
        return io.BytesIO()

    def read(self, size: int | None = -1) -> str:
        return self._end.ask("stdin", "read", size)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._end.ask("stdin", "readline", size)


class CodeEnd(End):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._mirror, self._loop = Mirror(), None
        self._stdout, self._stderr = _Printed(), _Printed()
        self._warnings: list[tuple[str, str]] = []
        self.operations.update(
            {"getattr": getattr, "setattr": setattr, "delattr": delattr, "copy": copy.copy, "deepcopy": copy.deepcopy}
        )
        self.operations.update({"load": _load, "names": dir, "fields": _fields, "plain": _plain, "await": self._await})
        self.operations["nothing"] = lambda: None

    def connect_streams(self) -> None:
        """So that tests can capture output and warnings, and supply input, as if the code ran in their process."""
        sys.stdin, sys.stdout, sys.stderr = _Typed(self), self._stdout, self._stderr
        builtins.input = lambda *prompt: self.ask("input", *map(str, prompt))
        warnings.simplefilter("always")
        warnings.showwarning = self._warn

    def lost(self, reason: str) -> NoReturn:
        os._exit(0)

    def side_effects(self) -> Any:
        issued, self._warnings = self._warnings, []
        return [self._stdout.take(), self._stderr.take(), issued, self._mirror.changes()]

    def take_side_effects(self, effects: Any, texts: set[str]) -> None:
        named, changes, folder, variables = effects
        for path in set(named) - self._mirror.named:
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
        self._mirror.named.update(named)
        self._mirror.apply(changes)
        if folder is not None:
            os.chdir(folder)
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def _warn(self, message: Any, category: type, *place: Any, **more: Any) -> None:
        built_in = next(base for base in category.__mro__ if base.__module__ == "builtins")
        self._warnings.append((built_in.__name__, str(message)))

    def _await(self, awaitable: Any) -> Any:
        self._loop = self._loop or importlib.import_module("asyncio").new_event_loop()
        return self._loop.run_until_complete(awaitable)


def _load(name: str, path: str, folders: list[str]) -> ModuleType:
    """The module in that file, under the name and with the search path that the tests gave it."""
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == path:
            return module
    with suppress(ImportError, ValueError):
        found = importlib.util.find_spec(name)
        if found and found.origin == path:
            path = ""
    if not path:
        return importlib.import_module(name)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module


def _fields(value: Any) -> dict[str, Any]:
    slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    names = {*getattr(value, "__dict__", ()), *slots} - {"__dict__", "__weakref__"}
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _plain(value: Any) -> Any:
    """An instance of a subclass of `list`, say, as a list."""
    kind = plain_type(value)
    return NotImplemented if kind is None else str.__str__(value) if kind is str else kind(value)


def main() -> None:
    end = CodeEnd(socket.socket(fileno=int(sys.argv[1])))
    del sys.argv[1:]
    sys.path.insert(0, CODE_FOLDER)
    end.connect_streams()
    end.serve()
