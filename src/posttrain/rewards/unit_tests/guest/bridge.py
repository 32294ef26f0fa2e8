"""Calls between the tests' process and the code's. Plain values are copied, and other objects stay behind handles."""

from __future__ import annotations

import enum
import inspect
import json
import operator
import socket
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from .values import PLAIN_TYPES, Codec, plain_type

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
BINARY = {f"__{prefix}{name}__" for name in _ARITHMETIC for prefix in ("", "r", "i")}
BINARY |= {"__lt__", "__le__", "__gt__", "__ge__"}
_OTHERS = """call str repr format bool int float complex index round abs neg pos invert hash eq len iter next reversed
contains getitem setitem delitem enter exit aiter anext aenter aexit instancecheck subclasscheck"""
_SPECIAL_METHODS = sorted(BINARY | {f"__{name}__" for name in _OTHERS.split()})
_DESCRIPTIVE = ("__name__", "__qualname__", "__doc__", "__version__")


class Handle:
    """Stands for an object of the other process. A subclass for each of its classes has the same special methods."""

    _end: End
    _specials: list[str]

    def __getattr__(self, name: str) -> Any:
        return self._end.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._end.ask("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._end.ask("delattr", self, name)

    def __copy__(self) -> Any:
        return self._end.ask("copy", self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._end.ask("deepcopy", self)


class End:
    """One end of the connection. While it waits for a reply, it serves the other end's requests."""

    def __init__(self, connection: socket.socket) -> None:
        self._workdir = Path.cwd()
        self._stream, self._turn = connection.makefile("rwb"), threading.RLock()
        self._own: dict[int, Any] = {}  # what the other end has handles on
        self._theirs: dict[int, Any] = {}  # handles, and copies of exception classes
        self._their_numbers: dict[int, int] = {}
        self._handle_classes: dict[int, type] = {}
        self._keep_behind_handle: Any = None
        self.operations: dict[str, Callable[..., Any]] = {"special": self._special, "signature": _signature}
        if hasattr(sys, "set_int_max_str_digits"):
            sys.set_int_max_str_digits(0)

    # What differs between the two ends.

    def lost(self, reason: str) -> NoReturn:
        raise NotImplementedError

    def side_effects(self) -> Any:
        """What goes along with each message, for the other end's `take_side_effects`."""
        raise NotImplementedError

    def take_side_effects(self, effects: Any, texts: set[str]) -> None:
        raise NotImplementedError

    def translate(self, line: bytes, outgoing: bool) -> bytes:
        return line

    def attribute(self, handle: Handle, name: str) -> Any:
        if name.startswith("__") and name not in _DESCRIPTIVE:
            raise AttributeError(name)
        return self.ask("getattr", handle, name)

    def special(self, handle: Handle, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.ask("special", handle, name, arguments, keywords)

    # Requests and replies.

    def ask(self, operation: str, *arguments: Any) -> Any:
        with self._turn:
            codec = self._codec()
            self._send("request", [], codec.encode((operation, *arguments)))
            while (message := self._receive())[0] == "request":
                self._answer(message)
            value = self._decode(codec, message)
        if message[0] == "value":
            return value
        if not isinstance(value, BaseException):
            self.lost("it raised what is no exception")
        if isinstance(value, StopIteration) and "__next__" not in (part for part in arguments if type(part) is str):
            raise RuntimeError("a call raised StopIteration")  # which would quietly end a loop over `map`
        raise value

    def serve(self) -> NoReturn:
        while True:
            self._answer(self._receive())

    def _answer(self, message: list[Any]) -> None:
        codec = self._codec()
        operation, *arguments = self._decode(codec, message)
        codec.remember()
        try:
            outcome, value = "value", self.operations[operation](*arguments)
        except BaseException as error:
            outcome, value = "error", error
        self._send(outcome, codec.changes(), codec.encode(value))

    def _codec(self) -> Codec:
        return Codec(self._describe, self._rebuild)

    def _send(self, kind: str, changes: list[Any], encoded: Any) -> None:
        line = json.dumps([kind, changes, encoded, self.side_effects()]).encode()
        try:
            self._stream.write(self.translate(line, True) + b"\n")
            self._stream.flush()
        except OSError:
            self.lost("it ended")

    def _receive(self) -> list[Any]:
        try:
            kind, changes, encoded, effects = json.loads(self.translate(self._stream.readline(), False))
        except Exception:
            self.lost("it ended, or sent what is no message")
        return [kind, changes, encoded, effects]

    def _decode(self, codec: Codec, message: list[Any]) -> Any:
        try:
            codec.apply(message[1])
            value = codec.decode(message[2])
        except Exception as error:
            self.lost(f"it sent what is no value ({error!r})")
        self.take_side_effects(message[3], codec.texts)
        return value

    def _special(self, target: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if name not in _SPECIAL_METHODS:
            raise AttributeError(name)
        if name != "__call__":
            return getattr(type(target), name)(target, *arguments, **keywords)
        value = target(*arguments, **keywords)
        if isinstance(target, type) and target not in PLAIN_TYPES.values() and not isinstance(value, tuple):
            self._keep_behind_handle = value  # a `class Stack(list)` is called for its methods
        return value

    # Objects that are no plain values.

    def _describe(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if id(value) in self._their_numbers:
            return ["yours", self._their_numbers[id(value)]]
        if plain_type(value) and not (
            value is self._keep_behind_handle or id(value) in self._own or issubclass(kind, enum.Enum)
        ):
            return None
        if value is NotImplemented:
            return ["not implemented"]
        if kind in (types.FrameType, types.TracebackType, types.CodeType):  # they lead to all of a process's variables
            return ["nothing"]
        if issubclass(kind, BaseException):
            attributes = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            return ["exception", kind, value.args, str(value), attributes]
        if issubclass(kind, type) and value in PLAIN_TYPES.values():
            return ["type", value.__name__]
        self._own[id(value)] = value
        if issubclass(kind, type) and issubclass(value, BaseException):
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return ["exception class", id(value), value.__module__, value.__name__, *bases]
        specials = [name for name in _SPECIAL_METHODS if _defines(kind, name)]
        lineage = [f"{base.__module__}:{base.__name__}" for base in kind.__mro__]
        form = "generator" if inspect.isgenerator(value) else "awaitable" if _defines(kind, "__await__") else "handle"
        return [form, id(value), id(kind), kind.__name__, " ".join(specials), " ".join(lineage)]

    def _rebuild(self, form: str, *parts: Any) -> Any:
        if form in ("not implemented", "nothing"):
            return None if form == "nothing" else NotImplemented
        if form == "yours":
            return self._own[parts[0]]
        if form == "type":
            return PLAIN_TYPES[parts[0]]
        if form == "exception":
            return _exception(*parts)
        number = operator.index(parts[0])
        if number not in self._theirs:
            made = _exception_class(*parts[1:]) if form == "exception class" else self._handle(*parts[1:])
            self._theirs[number], self._their_numbers[id(made)] = made, number
        if form == "generator":
            return _generator(self._theirs[number])
        return self._awaited(self._theirs[number]) if form == "awaitable" else self._theirs[number]

    def _handle(self, class_number: int, name: str, specials: str, lineage: str) -> Handle:
        if class_number not in self._handle_classes:
            names = [name for name in _SPECIAL_METHODS if name in specials.split()]
            members = {name: _forwarding(name) for name in (*names, "__eq__", "__hash__", "__repr__", "__str__")}
            members["__doc__"] = property(lambda handle: self.ask("getattr", handle, "__doc__"))
            members["__class__"] = property(lambda handle: self._shared_class(lineage) or type(handle))
            members["__signature__"] = property(lambda handle: _to_signature(self.ask("signature", handle)))
            self._handle_classes[class_number] = type(name, (Handle,), {**members, "_end": self, "_specials": names})
        return self._handle_classes[class_number]()

    def _shared_class(self, lineage: str) -> type | None:
        """Both processes may import a file of the row's, and `isinstance` should hold for the classes in it."""
        for module, _, name in (entry.partition(":") for entry in lineage.split()):
            names = getattr(sys.modules.get(module), "__dict__", {})
            is_defined_there = isinstance(names.get(name), type) and names[name].__module__ == module
            if is_defined_there and self._workdir in Path(names.get("__file__") or "/").parents:
                return names[name]
        return None

    async def _awaited(self, handle: Handle) -> Any:
        return self.ask("await", handle)


def _defines(kind: type, name: str) -> bool:
    return any(vars(base).get(name) is not None for base in kind.__mro__[:-1])


def _forwarding(name: str) -> Any:
    def method(*arguments: Any, **keywords: Any) -> Any:
        return arguments[0]._end.special(arguments[0], name, arguments[1:], keywords)

    return method


def _generator(handle: Any) -> Iterator[Any]:
    sent = None
    while True:
        try:
            item = handle.__next__() if sent is None else handle.send(sent)
        except StopIteration as stop:
            return stop.value
        sent = yield item


def _signature(function: Any) -> list[tuple[str, int]]:
    return [(name, int(parameter.kind)) for name, parameter in inspect.signature(function).parameters.items()]


def _to_signature(parameters: list[tuple[str, Any]]) -> inspect.Signature:
    return inspect.Signature([inspect.Parameter(name, kind) for name, kind in parameters])


def _exception_class(module: str, name: str, *bases: type) -> type:
    """This process's own class of that name, unless raising it would tell a runner to skip a test. Or else a copy."""
    known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(known, type) and issubclass(known, BaseException) and not _steers_a_runner(known):
        return known
    if not all(issubclass(base, BaseException) and not _steers_a_runner(base) for base in bases):
        raise TypeError("an exception's bases are exceptions")
    members = {"__module__": module, "__str__": lambda error: vars(error).get("_text", str(error.args))}
    return type(name, bases or (Exception,), members)


def _steers_a_runner(kind: type) -> bool:
    runners = [module for name, module in list(sys.modules.items()) if name in ("unittest.case", "_pytest.outcomes")]
    steering = [item for module in runners for item in vars(module).values() if isinstance(item, type)]
    return any(issubclass(kind, item) for item in steering if issubclass(item, BaseException))


def _exception(kind: Any, arguments: tuple[Any, ...], text: str, attributes: dict[str, Any]) -> BaseException:
    if not issubclass(kind, BaseException) or _steers_a_runner(kind):
        raise TypeError("it is no exception that may cross")
    error = kind.__new__(kind, *arguments)
    if kind.__module__ == "builtins":  # the others' arguments are not what their constructors take
        error.__init__(*arguments)
    error.args = arguments
    vars(error).update({name: item for name, item in attributes.items() if not name.startswith("_")}, _text=text)
    return error


def has_crossed(error: BaseException) -> bool:
    """Whether the other process raised it."""
    return "_text" in vars(error)
