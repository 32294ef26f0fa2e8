"""The tests' link to the code's process: what the code may ask of them, and what its objects may answer."""

# ruff: noqa: PTH100, PTH101, PTH109, PTH110, PTH113, PTH116, PTH117, PTH118, PTH120  (paths cross as text)

from __future__ import annotations

import builtins
import dis
import operator
import os
import re
import socket
import subprocess
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import PurePath
from types import ModuleType
from typing import Any, NoReturn

from .bridge import BINARY, End, Handle, has_crossed
from .folders import CODE_FOLDER, CODE_TEMP, TESTS_TEMP, Mirror, become_code_user, is_inside, laid_out_at

_FILE_NAME = re.compile(r"[\w./-]*\w\.[A-Za-z]\w{0,7}")
_RUNS_IN_TESTS = (".py", ".pyc", ".so", ".pth", ".ini", ".cfg", ".toml")
# With any other, `abs(answer - 3) < 1e-9` or `not answer ^ expected` would be the code's to decide.
_WITH_A_PLAIN_OPERAND = re.compile(r"__[ri]?(add|mul|truediv|floordiv|pow)__")
_TO_NUMBER = ("__float__", "__int__", "__index__", "__complex__", "__round__", "__abs__", "__bool__")
_PREDICATES = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals", "is_integer"}
_PREDICATES |= {name for name in dir(str) if name.startswith("is")}
_READ_BY_RUNNERS = ("_pytest", "pytest", "load_tests")
_MOST_PATHS_IN_A_LIST = 64


class _NamedFiles(Mirror):
    """The files and folders whose paths the tests passed to the code."""

    def __init__(self, root: str, job: dict[str, Any]) -> None:
        super().__init__()
        self._root, self._started = root, laid_out_at()
        self._hidden, self._changed = ({os.path.join(root, name) for name in job[key]} for key in ("hidden", "changed"))
        self.from_code: set[str] = set()  # a path that the code made up must not count as named by the tests

    def name(self, argument: Any) -> Any:
        """The argument as the code is to get it."""
        if type(argument) in (list, tuple) and len(argument) <= _MOST_PATHS_IN_A_LIST:
            given = [item if type(item) in (list, tuple) else self.name(item) for item in argument]
            return argument if all(map(operator.is_, argument, given)) else type(argument)(given)
        if not issubclass(type(argument), (str, PurePath)) or len(text := str(argument)) > 4096:
            return argument
        path = os.path.normpath(os.path.join(os.getcwd(), text))
        if text in self.from_code or "\0" in text or path == self._root:
            return argument
        if is_inside(path, TESTS_TEMP):
            self.named.add(path)
            return argument
        if is_inside(path, "/tmp") and not is_inside(path, self._root):
            _let_code_read(path)
        is_a_path = isinstance(argument, PurePath) or _FILE_NAME.fullmatch(text) or os.path.lexists(path)
        if is_a_path and is_inside(path, self._root):
            self.named.add(path)
            if os.path.isabs(text):
                return type(argument)(self.for_code(path))
        return argument

    def for_code(self, path: str) -> str:
        if is_inside(path, TESTS_TEMP):
            return CODE_TEMP + path[len(TESTS_TEMP) :]
        return CODE_FOLDER + path[len(self._root) :] if is_inside(path, self._root) else path

    def may_send(self, path: str) -> bool:
        is_a_test = path in self._hidden and path.endswith(".py") and path not in self.named
        return not is_a_test and path == os.path.realpath(path)

    def may_receive(self, path: str) -> bool:
        if path != os.path.realpath(path) or not any(is_inside(path, named) for named in self.named):
            return False
        if is_inside(path, TESTS_TEMP):
            return True
        is_the_rows = os.path.isfile(path) and os.stat(path).st_ctime_ns <= self._started and path not in self._changed
        return not (is_the_rows or path in self._hidden or path.endswith(_RUNS_IN_TESTS))


class CodeLink(End):
    """Starts the code's process. `fail` ends the tests."""

    def __init__(self, job: dict[str, Any], fail: Callable[[str], NoReturn]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._root, self._fail = os.getcwd(), fail
        self._folder, self._variables = self._root, _variables(os.environ)
        self.files = _NamedFiles(self._root, job)
        self._classes: set[int] = set()  # the handles that the tests know by a class's name
        self._constructed: set[int] = set()  # and what they got by calling those
        self._derived: set[int] = set()  # from another handle and a plain value, which may be the expected one
        self.operations.update({"getattr": _public_attribute, "setattr": _set_public_attribute})
        self.operations.update({"input": lambda *prompt: input(*prompt), "stdin": _read_stdin})
        with theirs:
            self._process = subprocess.Popen(
                [*job["code_command"], str(theirs.fileno())],
                cwd=CODE_FOLDER,
                env={**os.environ, "HOME": CODE_TEMP},
                pass_fds=[theirs.fileno()],
                preexec_fn=become_code_user,
            )

    def lost(self, reason: str) -> NoReturn:
        self._fail(f"the code's process failed: {reason}")

    def translate(self, line: bytes, outgoing: bool) -> bytes:
        if outgoing:
            return line.replace(TESTS_TEMP.encode(), CODE_TEMP.encode())
        return line.replace(CODE_TEMP.encode(), TESTS_TEMP.encode()).replace(CODE_FOLDER.encode(), self._root.encode())

    def side_effects(self) -> Any:
        """The named files, and the current folder and environment where the tests have changed those."""
        for_code, folder, variables = self.files.for_code, os.getcwd(), _variables(os.environ)
        if is_inside(folder, TESTS_TEMP):
            self.files.named.add(folder)
        moved = None if folder == self._folder else for_code(folder)
        changed = {name: variables.get(name) for name, _ in variables.items() ^ self._variables.items()}
        self._folder, self._variables = folder, variables
        files = {for_code(path): content for path, content in self.files.changes().items()}
        return [list(map(for_code, self.files.named)), files, moved, changed]

    def take_side_effects(self, effects: Any, texts: set[str]) -> None:
        try:
            printed, complained, issued, changes = effects
            self.files.from_code |= texts - self.files.named
            self.files.apply(changes)
            categories = [(str(message), vars(builtins)[name]) for name, message in issued]
            for stream, text in ((sys.stdout, printed), (sys.stderr, complained)):
                if text:
                    stream.write(text.encode(errors="replace").decode())
        except Exception as error:
            self.lost(f"it sent what is no output or file ({error!r})")
        for message, category in categories:
            warnings.warn(message, category, stacklevel=1)

    def attribute(self, handle: Handle, name: str) -> Any:
        # The first kind would give it a say in which tests run; the second would let it pass for any text or set.
        if name.startswith(_READ_BY_RUNNERS) or (name in _PREDICATES and id(handle) not in self._constructed):
            raise AttributeError(name)
        value = super().attribute(handle, name)
        if name[0].isupper() and isinstance(value, Handle):
            self._classes.add(id(value))
        return value

    def special(self, handle: Handle, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if name == "__eq__":
            return self._equal(handle, *arguments)
        if name == "__contains__" and id(handle) not in self._constructed:
            return arguments[0] in iter(handle)
        has_plain_operand = name in BINARY and not isinstance(arguments[0], Handle)
        if has_plain_operand and not _WITH_A_PLAIN_OPERAND.fullmatch(name):
            return NotImplemented
        if name == "__call__":
            arguments = tuple(map(self.files.name, arguments))
            keywords = {keyword: self.files.name(value) for keyword, value in keywords.items()}
        if name in _TO_NUMBER and id(handle) in self._derived:
            raise TypeError("a result of arithmetic on the code's object is no number")
        keeps_standing = id(handle) in self._constructed and (name in BINARY or name in ("__enter__", "__iter__"))
        value = super().special(handle, name, arguments, keywords)
        if isinstance(value, Handle):
            if keeps_standing or (name == "__call__" and id(handle) in self._classes):
                self._constructed.add(id(value))
            elif has_plain_operand:
                self._derived.add(id(value))
        if name == "__exit__":
            return bool(value) and _raised_on_purpose(arguments[1])
        if name == "__aexit__":
            return _without_suppressing(value)
        return NotImplemented if has_plain_operand and type(value) is not type(handle) else value

    def _rebuild(self, form: str, *parts: Any) -> Any:
        value = super()._rebuild(form, *parts)
        self._constructed.discard(id(value))  # a method may answer with `self`, which is then an answer like any other
        return value

    def _special(self, *request: Any) -> Any:
        """A check that fails in a callback of the tests has failed, even if the code catches the error."""
        try:
            return super()._special(*request)
        except AssertionError as error:
            if not has_crossed(error):
                self._fail("a check in a callback")
            raise

    def _equal(self, handle: Handle, other: Any) -> Any:
        """The code's own `__eq__` can say no, but its yes is not enough."""
        if handle is other:
            return True
        if not isinstance(other, Handle):
            return self._as_plain(handle, other)
        if type(handle) is not type(other) or "__eq__" not in handle._specials:
            return False
        states = [(self.ask("fields", side), self.ask("plain", side)) for side in (handle, other)]
        is_alike = states[0] == states[1] and states[0] != ({}, NotImplemented)
        return is_alike and super().special(handle, "__eq__", (other,), {}) is True

    def _as_plain(self, handle: Handle, other: Any) -> Any:
        plain = self.ask("plain", handle)
        return NotImplemented if plain is NotImplemented or isinstance(plain, Handle) else plain == other

    def take_over_subprocesses(self) -> None:
        """A program that the tests start may well be the code, so it runs as the code's user and in its folder."""
        link, popen = self, subprocess.Popen

        class Popen(popen):  # type: ignore[misc, valid-type]
            def __init__(self, args: Any, *more: Any, **settings: Any) -> None:
                if isinstance(args, str):
                    link.files.name(args.split())
                    args = args.replace(TESTS_TEMP, CODE_TEMP)
                else:
                    given = [args] if isinstance(args, os.PathLike) else args
                    args = [link.files.for_code(os.fsdecode(link.files.name(word))) for word in given]
                folder = link.files.name(os.path.abspath(settings.get("cwd") or "."))
                link.ask("nothing")
                settings.update(cwd=link.files.for_code(folder), preexec_fn=become_code_user)
                settings["env"] = {**_variables(settings.get("env") or os.environ), "HOME": CODE_TEMP}
                super().__init__(args, *more, **settings)

            def wait(self, timeout: float | None = None) -> int:
                status = super().wait(timeout)
                link.ask("nothing")
                return status

        subprocess.Popen = Popen  # type: ignore[misc]
        os.system = lambda command: (subprocess.call(command, shell=True) & 255) << 8


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    """PYTEST_CURRENT_TEST spells out a test's parameters, its expected value among them."""
    return {name: value for name, value in environment.items() if not name.startswith("PYTEST_")}


def _let_code_read(path: str) -> None:
    while path != "/tmp" and path == os.path.realpath(path) and os.path.exists(path) and os.stat(path).st_uid == 0:
        os.chmod(path, os.stat(path).st_mode | 0o005)
        path = os.path.dirname(path)


async def _without_suppressing(leaving: Any) -> None:
    await leaving


def _raised_on_purpose(error: BaseException | None) -> bool:
    """By a `raise` in the tests. If the code's context manager could swallow other errors, it could skip checks."""
    if not isinstance(error, Exception) or isinstance(error, AssertionError) or has_crossed(error):
        return False
    place: Any = error.__traceback__
    if place.tb_next is not None:
        return False
    return place.tb_frame.f_code.co_code[place.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _public_attribute(target: Any, name: str) -> Any:
    if name.startswith("_") and name not in ("__name__", "__qualname__", "__doc__"):
        raise AttributeError(name)
    if isinstance(value := getattr(target, name), ModuleType):
        raise AttributeError(name)
    return value


def _set_public_attribute(target: Any, name: str, value: Any) -> None:
    if name.startswith("_") or isinstance(target, (type, ModuleType)):
        raise AttributeError(name)
    setattr(target, name, value)


def _read_stdin(method: str, size: int) -> str:
    return sys.stdin.read(size) if method == "read" else sys.stdin.readline(size)
