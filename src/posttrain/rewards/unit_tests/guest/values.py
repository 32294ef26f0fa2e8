"""Plain values as JSON. Reading them builds only the types that are listed here, whatever the other process sends."""

from __future__ import annotations

import array
import operator
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

_AS_THEY_ARE = {type(None), bool, int, float}
# A subclass comes before its base. Only these can be changed in place, or hold themselves.
_MUTABLE: tuple[type, ...] = (list, OrderedDict, Counter, defaultdict, dict, set, deque, bytearray, array.array)
_KEYS, _VALUES, _ITEMS = (type(view) for view in ({}.keys(), {}.values(), {}.items()))  # type: ignore[var-annotated]

# How to take a value apart, and how to build it from those parts.
_IMMUTABLE: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    tuple: (list, lambda *items: items),
    frozenset: (list, lambda *items: frozenset(items)),
    int: (lambda value: [int.__int__(value)], int),
    float: (lambda value: [float.__float__(value)], float),
    str: (lambda value: [str.__str__(value)], str),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    complex: (operator.attrgetter("real", "imag"), complex),
    range: (operator.attrgetter("start", "stop", "step"), range),
    slice: (operator.attrgetter("start", "stop", "step"), slice),
    Decimal: (lambda value: [str(value)], Decimal),
    Fraction: (operator.attrgetter("numerator", "denominator"), Fraction),
    datetime: (lambda value: [value.isoformat()], datetime.fromisoformat),
    date: (lambda value: [value.isoformat()], date.fromisoformat),
    time: (lambda value: [value.isoformat()], time.fromisoformat),
    timedelta: (operator.attrgetter("days", "seconds", "microseconds"), timedelta),
    timezone: (lambda value: [value.utcoffset(None)], timezone),
    UUID: (lambda value: [value.hex], UUID),
    Path: (lambda value: [str(value)], Path),
    PurePosixPath: (lambda value: [str(value)], PurePosixPath),
    re.Pattern: (operator.attrgetter("pattern", "flags"), re.compile),
    _KEYS: (list, lambda *keys: dict.fromkeys(keys).keys()),
    _VALUES: (list, lambda *values: dict(enumerate(values)).values()),
    _ITEMS: (list, lambda *items: dict(items).items()),
}
PLAIN_TYPES = {kind.__name__: kind for kind in (bool, *_MUTABLE, *_IMMUTABLE)}


def plain_type(value: Any) -> type | None:
    """The listed type that this value is an instance of."""
    if (own := type(value)) in _MUTABLE or own in _IMMUTABLE:
        return own
    return next((kind for kind in PLAIN_TYPES.values() if issubclass(own, kind)), None)


class Codec:
    """For one request and its reply. Both ends number its containers alike, so changes in place can be sent back."""

    def __init__(self, describe: Callable[[Any], list[Any] | None], rebuild: Callable[..., Any]) -> None:
        """`describe` gives the parts of an object that is no plain value, and `rebuild` takes those parts."""
        self._describe, self._rebuild = describe, rebuild
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._received: list[list[Any]] = []
        self.texts: set[str] = set()  # all that were decoded

    def encode(self, value: Any) -> Any:
        if type(value) in _AS_THEY_ARE or type(value) is str:
            return value
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if _is_array(value):
            if not value.shape:
                return ["numpy scalar", value.dtype.str, self.encode(value.item())]
            self._number(value)
            return ["numpy", value.dtype.str, list(value.shape), *self._encode_all(_contents(value))]
        if (parts := self._describe(value)) is not None:
            return ["object", *self._encode_all(parts)]
        kind = plain_type(value)
        assert kind is not None
        if kind in _MUTABLE:
            setting = self.encode(_setting(value))
            self._number(value)
            return [kind.__name__, setting, *self._encode_all(_contents(value))]
        if kind is tuple and hasattr(value, "_fields"):
            return ["namedtuple", *self._encode_all([type(value).__name__, value._fields, *value])]
        return [kind.__name__, *self._encode_all(_IMMUTABLE[kind][0](value))]

    def decode(self, encoded: Any) -> Any:
        if type(encoded) is str:
            self.texts.add(encoded)
        if type(encoded) in _AS_THEY_ARE or type(encoded) is str:
            return encoded
        tag, *parts = encoded
        if tag == "again":
            return self._containers[parts[0]]
        if tag == "numpy":
            return self._filled(import_module("numpy").zeros(parts[1], parts[0]), parts[2:])
        if tag == "numpy scalar":
            return import_module("numpy").array(self.decode(parts[1]), parts[0])[()]
        if tag == "object":
            return self._rebuild(*self._decode_all(parts))
        if tag == "namedtuple":
            name, fields, *items = self._decode_all(parts)
            return _named_tuple(name, fields)(*items)
        if (kind := PLAIN_TYPES[tag]) in _MUTABLE:
            return self._filled(_empty(kind, self.decode(parts[0])), parts[1:])
        return _IMMUTABLE[kind][1](*self._decode_all(parts))

    def remember(self) -> None:
        """After a request was decoded."""
        self._received = [_contents(container) for container in self._containers]

    def changes(self) -> list[Any]:
        """The new contents of the request's containers that were changed in place."""
        changes = []
        for number, before in enumerate(self._received):
            now = _contents(container := self._containers[number])
            same = operator.eq if _is_array(container) or isinstance(container, array.array) else operator.is_
            if len(now) != len(before) or not all(map(same, now, before)):
                changes.append([number, self._encode_all(now)])
        return changes

    def apply(self, changes: list[Any]) -> None:
        for number, contents in changes:
            _fill(self._containers[number], self._decode_all(contents))

    def _number(self, container: Any) -> None:
        self._numbers[id(container)] = len(self._containers)
        self._containers.append(container)

    def _filled(self, container: Any, contents: list[Any]) -> Any:
        self._number(container)
        _fill(container, self._decode_all(contents))
        return container

    def _encode_all(self, values: Any) -> list[Any]:
        return list(values) if set(map(type, values)) <= _AS_THEY_ARE else list(map(self.encode, values))

    def _decode_all(self, parts: list[Any]) -> list[Any]:
        return parts if set(map(type, parts)) <= _AS_THEY_ARE else list(map(self.decode, parts))


def _is_array(value: Any) -> bool:
    """Of numbers or text; numpy's scalars too."""
    numpy = getattr(sys.modules.get("numpy"), "__dict__", {})  # not its attributes: it may be the code's stand-in
    kinds = tuple(numpy[name] for name in ("ndarray", "generic") if name in numpy) if numpy else ()
    return issubclass(type(value), kinds) and value.dtype.kind in "biufcUS"


def _setting(container: Any) -> Any:
    """What an empty container of its type is made with."""
    for name in ("default_factory", "maxlen", "typecode"):
        if hasattr(plain_type(container), name):
            return getattr(container, name)
    return None


def _empty(kind: type, setting: Any) -> Any:
    if kind is deque:
        return deque(maxlen=setting)
    return kind(setting) if kind in (defaultdict, array.array) else kind()


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return container.ravel().tolist() if _is_array(container) else list(container)


def _fill(container: Any, contents: list[Any]) -> None:
    if _is_array(container):
        container.flat[:] = contents
    elif isinstance(container, array.array):
        container[:] = array.array(container.typecode, contents)
    elif isinstance(container, dict):
        container.clear()
        for place in range(0, len(contents), 2):
            container[contents[place]] = contents[place + 1]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


@lru_cache(maxsize=None)  # noqa: UP033
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
