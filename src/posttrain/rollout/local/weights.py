"""Tells whether a cache came from the weights that a model has now."""

import hashlib
import json
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from posttrain.internals import own_buffers, own_parameters, version_counters

_BLOCK_WORDS = 2048
_WATCHED_BYTES = 32

# Settings that differ between two loads of one model without changing what it computes.
_INCIDENTAL = {"_name_or_path", "architectures", "transformers_version", "use_cache", "dtype"}


def digest(description: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A checksum of every byte. Tensors are reduced on their own device, to sums along both sides of a grid."""
    total = hashlib.sha256(description.encode())
    for name, tensor in tensors:
        total.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % 8 or data.data_ptr() % 8:
            data = data.clone()
        whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
        parts = [data[whole:]]
        if whole:
            grid = data[:whole].view(torch.int64).view(-1, _BLOCK_WORDS)
            parts += [grid.sum(0), grid.sum(1)]
        for part in parts:
            total.update(part.cpu().numpy().tobytes())
    return total.hexdigest()


def fingerprint(model: Any) -> str:
    """Of the weights, the buffers, the settings, the module classes and the version of transformers."""
    settings = {name: value for name, value in model.config.to_dict().items() if name not in _INCIDENTAL}
    classes = [type(module).__name__ for module in model.modules()]
    description = json.dumps([transformers.__version__, classes, settings], default=str)
    return digest(description, [*model.named_parameters(), *model.named_buffers()])


class WeightChangeCheck:
    """Notices, cheaply enough for every step, an update that nobody announced.

    Fused optimizers and writes through `.data` leave version counters alone, so a few values of each tensor are
    compared too. A write of that kind to other values alone goes unnoticed.
    """

    def __init__(self, model: Any) -> None:
        device = model.device
        places = [
            (holder, name, tensor)
            for module in model.modules()
            for holder in (own_parameters(module), own_buffers(module))
            for name, tensor in holder.items()
            if type(tensor) in (Tensor, nn.Parameter) and tensor.device == device and tensor.is_contiguous()
            if holder is own_parameters(module) or tensor.dtype == torch.uint8  # MXFP4; other buffers may be state
        ]
        self._holders, self._names = [holder for holder, _, _ in places], [name for _, name, _ in places]
        self._tensors = [tensor for _, _, tensor in places]
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._marks = self._read_marks()
        self.windows = [tensor.detach().view(-1).view(torch.uint8)[:_WATCHED_BYTES] for tensor in self._tensors]
        self.windows = self.windows or [torch.empty(0, dtype=torch.uint8, device=device)]
        self.addresses = np.array(self._marks[0]).tobytes()  # of the windows, in a form that is hashed only once
        self._values = self.read_values().cpu().numpy().tobytes()

    def changed(self) -> bool:
        # Addresses come first: the memory behind a window may have been freed.
        return self.marks_changed() or self.values_changed(self.read_values().cpu().numpy())

    def marks_changed(self) -> bool:
        """The part that does not wait for the device. It runs in every step, so its loops are left to `map`."""
        in_place = all(map(operator.is_, map(dict.get, self._holders, self._names), self._tensors))
        return not in_place or self._read_marks() != self._marks

    def read_values(self) -> Tensor:
        return torch.cat(self.windows)

    def values_changed(self, values: np.ndarray) -> bool:
        """For what `read_values` gave."""
        return values.tobytes() != self._values

    def _read_marks(self) -> tuple[list[int], list[int]]:
        return list(map(Tensor.data_ptr, self._tensors)), version_counters(self._versioned)
