"""Copies between the host and a device that neither waits for. Many arrays travel as one."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]


def pack(arrays: Sequence[np.ndarray], lengths: Sequence[int] | None = None) -> tuple[np.ndarray, Shapes]:
    """Integer arrays as one, each padded with zeros to its length, and the shapes of all but the last."""
    lengths = lengths or [len(array) for array in arrays]
    shapes = [(length, *array.shape[1:]) for array, length in zip(arrays, lengths, strict=True)]
    packed, start = np.zeros(sum(map(math.prod, shapes)), np.int64), 0
    for array, shape in zip(arrays, shapes, strict=True):
        packed[start : start + array.size] = array.ravel()
        start += math.prod(shape)
    return packed, tuple(shapes[:-1])


def unpack(packed: Tensor, shapes: Shapes) -> list[Tensor]:
    """Views. The last is flat and takes all that is left, so that its size is no part of a graph."""
    sizes = [math.prod(shape) for shape in shapes]
    *parts, last = packed.split([*sizes, len(packed) - sum(sizes)])
    return [*(part.view(shape) for part, shape in zip(parts, shapes, strict=True)), last]


def upload(array: np.ndarray, target: Tensor) -> None:
    """Into the start of `target`. The array may be changed at once: torch keeps the pinned copy until it is read."""
    source = torch.from_numpy(array)
    target[: len(array)].copy_(source.pin_memory() if target.device.type == "cuda" else source, non_blocking=True)


def start_download(tensor: Tensor | None) -> np.ndarray | None:
    """The array may be read only after a `fence` that is set later."""
    return None if tensor is None else tensor.to("cpu", non_blocking=True, copy=True).numpy()


def fence(device: torch.device) -> Callable[[], None]:
    """A function that waits for what the device has been given so far, and not for what follows."""
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event().synchronize
    if device.type == "cpu":
        return lambda: None
    return lambda: torch.accelerator.synchronize(device)
