"""What the records mean: their payloads, and the live requests that they add up to."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from posttrain.rollout.engine import Tokens
from posttrain.rollout.request import FinishReason, Request, Rollout
from posttrain.rollout.wal.framing import RECORD_OVERHEAD, Kind, Record

_TOKEN_ID = np.dtype("<i4")
_LOGPROB = np.dtype("<f4")
_VERSION = np.dtype("<i8")
_FIXED_COLUMNS: tuple[np.dtype, ...] = (_TOKEN_ID, _LOGPROB, _VERSION)
_BEGIN = struct.Struct("<II")  # handle, prompt length
_TOKENS = struct.Struct("<III")  # tokens, stopped requests, layout size
_PROMPT_FIELDS = struct.Struct("<III")  # handle, rows, layout size
_HANDLE = np.dtype("<u4")
# Sorting batches of a bounded size keeps recovery linear and within the processor's caches.
_SORT_BATCH = 1 << 18


@dataclass(frozen=True)
class _Layout:
    """The columns of a token record: the fixed ones, then one for each field."""

    text: bytes
    field_names: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    widths: tuple[int, ...]  # bytes for each token

    def read(self, column: int, data: bytearray | memoryview, tokens: int) -> np.ndarray:
        """A copy."""
        return np.frombuffer(bytearray(data), self.dtypes[column]).reshape(tokens, *self.shapes[column])


@lru_cache(maxsize=64)
def _parse_layout(text: bytes) -> _Layout:
    fields = json.loads(text or b"[]")
    dtypes = (*_FIXED_COLUMNS, *(np.dtype(dtype) for _, dtype, _ in fields))
    shapes = (*[()] * len(_FIXED_COLUMNS), *(tuple(shape) for _, _, shape in fields))
    widths = tuple(dtype.itemsize * math.prod(shape) for dtype, shape in zip(dtypes, shapes, strict=True))
    return _Layout(text, tuple(name for name, _, _ in fields), dtypes, shapes, widths)


@dataclass
class _Entry:
    request: Request
    nbytes: int  # what its records take in a compacted log
    length: int = 0
    stopped: bool = False
    layout: _Layout = field(default_factory=lambda: _parse_layout(b""))
    columns: list[bytearray] = field(default_factory=lambda: [bytearray() for _ in _FIXED_COLUMNS])
    prompt_fields: bytes = b""  # the payload of their record


class Contents:
    """Changes only through `apply`, so that a writer and a later reader cannot disagree.

    Records name a request by its handle, a small integer. Token columns pile up in the order of arrival, and are
    sorted out to their requests in batches, or when one is read.
    """

    def __init__(self) -> None:
        self.handles: dict[str, int] = {}
        self._entries: dict[int, _Entry] = {}
        self._next_handle = 0
        self._nbytes = 0
        self.half_sorted = False  # stays set if a sort is interrupted, which loses tokens from memory
        self._start_pile(_parse_layout(b""))

    def request(self, request_id: str) -> Request:
        return self._entry(request_id).request

    def finish_reason(self, request_id: str) -> FinishReason | None:
        self._sort_pile()
        entry = self._entry(request_id)
        return "stop" if entry.stopped else "length" if entry.length >= entry.request.max_new_tokens else None

    def columns(self, request_id: str) -> list[np.ndarray]:
        """Copies of the token ids, log-probabilities, policy versions and fields."""
        self._sort_pile()
        entry = self._entry(request_id)
        return [entry.layout.read(column, data, entry.length) for column, data in enumerate(entry.columns)]

    def rollout(self, request_id: str) -> Rollout:
        token_ids, logprobs, versions, *fields = self.columns(request_id)
        entry = self._entry(request_id)
        named = dict(zip(entry.layout.field_names, fields, strict=True))
        reason = self.finish_reason(request_id)
        lists = token_ids.tolist(), logprobs.tolist(), versions.tolist()
        prompt, start = _prompt_fields(entry), len(entry.request.prompt_ids) - 1
        named |= {name: values[start:] for name, values in prompt.items() if len(values) > start}
        return Rollout(entry.request, *lists, reason, named, {name: values[:start] for name, values in prompt.items()})

    def compacted_size(self) -> int:
        self._sort_pile()
        return self._nbytes

    def compacted(self) -> Iterator[Record]:
        """The fewest records that add up to the same."""
        self._sort_pile()
        for handle, entry in self._entries.items():
            yield from _entry_records(handle, entry)

    def copy_records(self, source: "Contents", request_ids: Iterable[str]) -> Iterator[Record]:
        """Those that add another log's requests to this one, as they are there."""
        source._sort_pile()
        for handle, request_id in enumerate(request_ids, self._next_handle):
            yield from _entry_records(handle, source._entry(request_id))

    def begin_records(self, requests: Sequence[Request]) -> list[Record]:
        return [_begin_record(handle, request) for handle, request in enumerate(requests, self._next_handle)]

    def prompt_records(self, prompt_fields: Mapping[str, Mapping[str, np.ndarray]]) -> Iterator[Record]:
        for request_id, fields in prompt_fields.items():
            (text, arrays), least = _describe_fields(fields), len(self.request(request_id).prompt_ids) - 1
            rows = max([least, *(len(values) for values in arrays if values.ndim)])
            if any(values.shape[:1] != (rows,) for values in arrays):
                shapes = [values.shape for values in arrays]
                raise ValueError(f"request {request_id!r}: each prompt field needs {rows} rows, got {shapes}")
            head = _PROMPT_FIELDS.pack(self.handles[request_id], rows, len(text))
            yield Kind.PROMPT_FIELDS, b"".join((head, text, *(values.tobytes() for values in arrays)))

    def tokens_record(self, tokens: Tokens, stopped: Iterable[str]) -> Record:
        count = len(tokens.request_ids)
        try:
            handles = np.fromiter(map(self.handles.__getitem__, tokens.request_ids), _HANDLE, count)
            stopped_handles = [self.handles[request_id] for request_id in stopped]
        except KeyError as error:
            raise ValueError(f"request {error} is not in the log") from None
        text, fields = _describe_fields(tokens.fields)
        token_ids, logprobs = np.asarray(tokens.token_ids, _TOKEN_ID), np.asarray(tokens.logprobs, _LOGPROB)
        columns: list[np.ndarray] = [token_ids, logprobs, np.full(count, tokens.policy_version, _VERSION), *fields]
        if token_ids.ndim != 1 or logprobs.ndim != 1 or any(column.shape[:1] != (count,) for column in columns):
            raise ValueError(f"each column needs {count} rows, got the shapes {[column.shape for column in columns]}")
        if text != self._layout.text:
            self._switch_layout(_parse_layout(text))
        if self._other_layouts and (clashes := self._other_layouts.intersection(handles.tolist())):
            entry = self._entries[min(clashes)]
            raise ValueError(
                f"request {entry.request.id!r} began with the fields {entry.layout.text.decode() or '[]'} "
                f"and cannot resume with {text.decode() or '[]'}"
            )
        return _tokens_record(handles, stopped_handles, text, [column.tobytes() for column in columns])

    def release_record(self, request_ids: Iterable[str]) -> Record:
        return Kind.RELEASE, np.array([self.handles[request_id] for request_id in request_ids], _HANDLE).tobytes()

    def apply(self, kind: int, payload: memoryview) -> None:
        if kind == Kind.TOKENS:
            self._add_tokens(payload)
        elif kind == Kind.BEGIN:
            handle, length = _BEGIN.unpack_from(payload)
            prompt_ids = np.frombuffer(payload, _TOKEN_ID, length, _BEGIN.size)
            settings = json.loads(bytes(payload[_BEGIN.size + prompt_ids.nbytes :]))
            request = Request(prompt_ids=prompt_ids.tolist(), **settings)
            entry = self._entries[handle] = _Entry(request, len(payload) + 2 * RECORD_OVERHEAD + _TOKENS.size)
            self.handles[request.id] = handle
            self._nbytes += entry.nbytes
            self._next_handle = handle + 1
        elif kind == Kind.PROMPT_FIELDS:
            entry = self._entries[_PROMPT_FIELDS.unpack_from(payload)[0]]
            growth = len(payload) - (len(entry.prompt_fields) or -RECORD_OVERHEAD)
            entry.prompt_fields = bytes(payload)
            entry.nbytes += growth
            self._nbytes += growth
        elif kind == Kind.RELEASE:
            for handle in np.frombuffer(payload, _HANDLE).tolist():
                entry = self._entries.pop(handle)
                del self.handles[entry.request.id]
                self._nbytes -= entry.nbytes
        else:
            raise ValueError(f"the log holds a record of the unknown kind {kind}")

    def _entry(self, request_id: str) -> _Entry:
        if request_id not in self.handles:
            raise ValueError(f"request {request_id!r} is not in the log")
        return self._entries[self.handles[request_id]]

    def _add_tokens(self, payload: memoryview) -> None:
        count, stopped, layout_size = _TOKENS.unpack_from(payload)
        offset = _TOKENS.size + layout_size
        if (text := bytes(payload[_TOKENS.size : offset])) != self._layout.text:
            self._switch_layout(_parse_layout(text))
        for column, width in zip(self._pile, (_HANDLE.itemsize, *self._layout.widths), strict=True):
            column += payload[offset : offset + count * width]
            offset += count * width
        for handle in struct.unpack_from(f"<{stopped}I", payload, offset):
            self._entries[handle].stopped = True
        if len(self._pile[0]) >= _SORT_BATCH * _HANDLE.itemsize:
            self._sort_pile()

    def _start_pile(self, layout: _Layout) -> None:
        self._layout = layout
        self._pile = [bytearray() for _ in range(1 + len(layout.widths))]
        self._other_layouts = {
            handle for handle, entry in self._entries.items() if entry.length and entry.layout.text != layout.text
        }

    def _switch_layout(self, layout: _Layout) -> None:
        self._sort_pile()
        self._start_pile(layout)

    def _sort_pile(self) -> None:
        if not self._pile[0]:
            return
        self.half_sorted = True
        layout, pile, self._pile = self._layout, self._pile, [bytearray() for _ in self._pile]
        handles = np.frombuffer(pile[0], _HANDLE)
        keys = handles - handles.min()
        order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")  # a radix sort up to 16 bits
        handles = handles[order]
        columns = [
            np.frombuffer(column, np.uint8).reshape(len(order), width).take(order, axis=0).ravel().data
            for column, width in zip(pile[1:], layout.widths, strict=True)
        ]
        starts = [0, *(np.flatnonzero(handles[1:] != handles[:-1]) + 1).tolist()]
        token_size = _HANDLE.itemsize + sum(layout.widths)
        for handle, start, end in zip(handles[starts].tolist(), starts, [*starts[1:], len(order)], strict=True):
            if (entry := self._entries.get(handle)) is None:  # released since
                continue
            nbytes = (end - start) * token_size
            if not entry.length:
                entry.layout, entry.columns = layout, [bytearray() for _ in columns]
                nbytes += len(layout.text)
            for kept, column, width in zip(entry.columns, columns, layout.widths, strict=True):
                kept += column[start * width : end * width]
            entry.length += end - start
            entry.nbytes += nbytes
            self._nbytes += nbytes
        self.half_sorted = False


def _prompt_fields(entry: _Entry) -> dict[str, np.ndarray]:
    if not (payload := memoryview(entry.prompt_fields)):
        return {}
    _, rows, layout_size = _PROMPT_FIELDS.unpack_from(payload)
    if not entry.length or rows + 1 - len(entry.request.prompt_ids) not in (0, entry.length):
        return {}  # a crash cut off the tokens that came with them
    offset = _PROMPT_FIELDS.size + layout_size
    layout, fields = _parse_layout(bytes(payload[_PROMPT_FIELDS.size : offset])), {}
    for column, name in enumerate(layout.field_names, len(_FIXED_COLUMNS)):
        data = payload[offset : (offset := offset + rows * layout.widths[column])]
        fields[name] = layout.read(column, data, rows)
    return fields


def _entry_records(handle: int, entry: _Entry) -> Iterator[Record]:
    yield _begin_record(handle, entry.request)
    if entry.prompt_fields:
        yield Kind.PROMPT_FIELDS, struct.pack("<I", handle) + entry.prompt_fields[_HANDLE.itemsize :]
    if entry.length or entry.stopped:
        handles = np.full(entry.length, handle, _HANDLE)
        yield _tokens_record(handles, [handle] * entry.stopped, entry.layout.text, entry.columns)


def _begin_record(handle: int, request: Request) -> Record:
    settings = {name: value for name, value in vars(request).items() if name != "prompt_ids"}
    # JSON's escapes would merge two lone surrogates into one character, and so two ids into one.
    text = json.dumps(settings, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")
    prompt = np.array(request.prompt_ids, _TOKEN_ID)
    return Kind.BEGIN, _BEGIN.pack(handle, len(prompt)) + prompt.tobytes() + text


def _tokens_record(
    handles: np.ndarray, stopped: Sequence[int], layout: bytes, columns: Sequence[bytes | bytearray]
) -> Record:
    counts = _TOKENS.pack(len(handles), len(stopped), len(layout))
    ends = struct.pack(f"<{len(stopped)}I", *stopped)
    return Kind.TOKENS, b"".join((counts, layout, handles.tobytes(), *columns, ends))


def _describe_fields(fields: Mapping[str, np.ndarray]) -> tuple[bytes, list[np.ndarray]]:
    """The text of their layout, and the arrays in its order."""
    arrays = {name: np.asarray(values) for name, values in sorted(fields.items())}
    for name, values in arrays.items():
        if values.dtype.kind not in "biuf":
            raise ValueError(f"field {name!r} must hold booleans, integers or floats, got {values.dtype}")
    described = [[name, values.dtype.str, values.shape[1:]] for name, values in arrays.items()]
    return json.dumps(described).encode() if arrays else b"", list(arrays.values())
