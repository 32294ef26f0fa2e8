"""transformers' caches as plain data, so that rows of any cache class can be split, joined and stored.

A state lists the attributes of each cache layer. Every tensor with a dimension has the batch as its first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

State = list[dict[str, Any]]

_PER_TOKEN = ("keys", "values")  # [batch, heads, tokens, size]
_PER_ROW = ("conv_states", "recurrent_states")
_COUNTER = "cumulative_length"
_SPARE_TOKENS = 64


class _GrowingLayer(DynamicLayer):
    """Appends in place, where its parent would copy all keys and values for each token."""

    rooms: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held = self.get_seq_length()
        length = held + key_states.shape[-2]
        if not (held and self.rooms and length <= self.rooms[0].shape[-2]):
            spare = (0, 0, 0, max(_SPARE_TOKENS, length // 4))
            self.rooms = tuple(torch.nn.functional.pad(x, spare) for x in super().update(key_states, value_states))
        else:
            self.rooms[0][..., held:length, :], self.rooms[1][..., held:length, :] = key_states, value_states
        self.keys, self.values = (room[..., :length, :] for room in self.rooms)
        return self.keys, self.values


def new_cache(config: Any, state: State | None = None) -> Any:
    """An empty cache, or one that owns `state`."""
    cache = DynamicCache(config=config)
    cache.layers = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    for layer, attributes in zip(cache.layers, state or (), strict=state is not None):
        for name, value in attributes.items():
            if isinstance(own := getattr(layer, name, None), dict):
                own.update(value)  # it may be a defaultdict
            else:
                setattr(layer, name, value)
    return cache


def row_state(cache: Any, index: int, length: int, padded: bool) -> State:
    """Views of one row, which holds `length` tokens after any padding on its left."""

    def cut(name: str, value: Any) -> Any:
        if padded and name.startswith(_COUNTER):
            return torch.full_like(value, length) if isinstance(value, Tensor) else length
        if not _has_rows(value):
            return value
        value = value[index : index + 1]
        return value[..., -length:, :] if padded and name in _PER_TOKEN else value

    return _map(cut, [{name: x for name, x in vars(layer).items() if name != "rooms"} for layer in cache.layers])


def join(states: Sequence[State], longest: int) -> State:
    """Copies of rows as one batch, padded on the left to the length of `states[longest]`."""

    def stack(name: str, *values: Any) -> Any:
        first = values[longest]
        if not _has_rows(first):
            return first.clone() if isinstance(first, Tensor) else first
        if name in _PER_TOKEN:
            values = tuple(torch.nn.functional.pad(x, (0, 0, first.shape[-2] - x.shape[-2], 0)) for x in values)
        return torch.cat(values)

    return _map(stack, *states)


def can_pad(state: State) -> bool:
    """Whether padding is understood for all that the cache holds. Compressed entries, for one, are not."""
    return all(name in _PER_TOKEN + _PER_ROW for name, _ in _tensors(state))


def row_bytes(state: State, length: int) -> tuple[int, int]:
    """Bytes for each row and for each token, from a row of `length` tokens. What is not known to be fixed grows."""
    fixed = sum(tensor.nbytes for name, tensor in _tensors(state) if name in _PER_ROW)
    growing = sum(
        tensor.nbytes // (max(tensor.shape[-2], 1) if name in _PER_TOKEN else length)
        for name, tensor in _tensors(state)
        if name not in _PER_ROW
    )
    return fixed, growing


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON data for a state. Its tensors go into `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.clone(memory_format=torch.contiguous_format)
        return {"tensor": name, "on_host": value.is_cpu}
    if isinstance(value, dict):
        return {"items": [[key, encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return {"device": None} if isinstance(value, torch.device) else value


def decode(data: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    match data:
        case {"tensor": name, "on_host": on_host}:
            return tensors[name] if on_host and not tensors[name].ndim else tensors[name].to(device)
        case {"items": items}:
            return {key: decode(item, tensors, device) for key, item in items}
        case {"dtype": name}:
            return getattr(torch, name)
        case {"device": _}:
            return device
        case list():
            return [decode(item, tensors, device) for item in data]
    return data


def _has_rows(value: Any) -> bool:
    # A layer that has seen nothing holds a tensor of shape [0].
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) > 0


def _tensors(state: State) -> list[tuple[str, Tensor]]:
    leaves: list[tuple[str, Any]] = []
    _map(lambda name, value: leaves.append((name, value)), state)
    return [(name, value) for name, value in leaves if _has_rows(value)]


def _map(change: Callable[..., Any], *states: State) -> State:
    """Apply `change(attribute name, *leaves)` to matching leaves."""

    def visit(name: str, values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: visit(name, [mapping[key] for mapping in values]) for key in values[0]}
        if isinstance(values[0], list):
            return [visit(name, items) for items in zip(*values, strict=True)]
        return change(name, *values)

    return [
        {name: visit(name, [layer[name] for layer in layers]) for name in layers[0]}
        for layers in zip(*states, strict=True)
    ]
