"""How a record describes the arrays that it holds."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

TOKEN_ID = np.dtype("<i4")
LOGPROB = np.dtype("<f4")
VERSION = np.dtype("<i8")
FIXED_COLUMNS: tuple[np.dtype, ...] = (TOKEN_ID, LOGPROB, VERSION)


@dataclass(frozen=True)
class Layout:
    """The columns of a token record: the fixed ones, then one for each field."""

    text: bytes
    field_names: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    widths: tuple[int, ...]  # bytes for each token


@lru_cache(maxsize=64)
def parse_layout(text: bytes) -> Layout:
    fields = json.loads(text or b"[]")
    dtypes = (*FIXED_COLUMNS, *(np.dtype(dtype) for _, dtype, _ in fields))
    shapes = (*[()] * len(FIXED_COLUMNS), *(tuple(shape) for _, _, shape in fields))
    widths = tuple(dtype.itemsize * math.prod(shape) for dtype, shape in zip(dtypes, shapes, strict=True))
    return Layout(text, tuple(name for name, _, _ in fields), dtypes, shapes, widths)


def describe_fields(fields: Mapping[str, np.ndarray]) -> tuple[bytes, list[np.ndarray]]:
    """The text of their layout, and the arrays in its order."""
    arrays = {name: np.asarray(values) for name, values in sorted(fields.items())}
    for name, values in arrays.items():
        if values.dtype.kind not in "biuf":
            raise ValueError(f"field {name!r} must hold booleans, integers or floats, got {values.dtype}")
    described = [[name, values.dtype.str, values.shape[1:]] for name, values in arrays.items()]
    return json.dumps(described).encode() if arrays else b"", list(arrays.values())


def read_fields(text: bytes, data: memoryview, rows: int) -> dict[str, np.ndarray]:
    """Copies of the fields whose columns follow one another in `data`."""
    layout, fields, offset = parse_layout(text), {}, 0
    for column, name in enumerate(layout.field_names, len(FIXED_COLUMNS)):
        own = data[offset : (offset := offset + rows * layout.widths[column])]
        fields[name] = np.frombuffer(bytearray(own), layout.dtypes[column]).reshape(rows, *layout.shapes[column])
    return fields
