"""Indexer keys as they are kept: rotated, and in 4.25 bits a value."""

import torch
from torch import Tensor

from posttrain.quant.indexer.rotation import hadamard
from posttrain.quant.mxfp4 import MXFP4Tensor, check_float, quantize
from posttrain_kernels.mxfp4_format import TILE

HEAD_DIMS = (32, 64, 128, 256)


def pack_keys(keys: Tensor) -> MXFP4Tensor:
    """Rotate and quantize keys [B, T, D], which have had their RoPE."""
    check_float("keys", keys)
    if keys.ndim != 3:
        raise ValueError(f"keys must be [batch, keys, head_dim], got shape {list(keys.shape)}")
    check_head_dim(keys.shape[2])
    return quantize(hadamard(keys.detach()))


def check_head_dim(head_dim: int) -> None:
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"the indexer's head_dim must be one of {HEAD_DIMS}, got {head_dim}")


def as_records(keys: MXFP4Tensor) -> Tensor:
    """One uint8 row a key, codes and then scales, for a cache that keeps a single tensor."""
    return torch.cat([keys.codes, keys.scales], dim=-1)


def from_records(records: Tensor) -> MXFP4Tensor:
    tiles = records.shape[-1] // (TILE // 2 + 1)
    return MXFP4Tensor(records[..., :-tiles], records[..., -tiles:])


class KeyCache:
    """The packed keys of a batch of sequences. Its room grows by half when it runs out."""

    def __init__(self, batch: int, head_dim: int, device: torch.device | str = "cpu", capacity: int = 0) -> None:
        check_head_dim(head_dim)
        if batch < 1 or capacity < 0:
            raise ValueError(f"batch must be positive and capacity not negative, got {batch} and {capacity}")
        self._parts = [
            _empty_bytes((batch, capacity, head_dim // values_per_byte), device) for values_per_byte in (2, TILE)
        ]
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def keys(self) -> MXFP4Tensor:
        """A view of all keys so far, [B, len(self), D]."""
        codes, scales = (part[:, : self._length] for part in self._parts)
        return MXFP4Tensor(codes, scales)

    @property
    def nbytes(self) -> int:
        """What is allocated, with the room for further keys."""
        return sum(part.nbytes for part in self._parts)

    def append(self, keys: Tensor) -> MXFP4Tensor:
        """Pack and store keys [B, new, D]. Returns all keys so far."""
        new, old = pack_keys(keys), self.keys
        if new.shape[::2] != old.shape[::2] or new.device != old.device:
            raise ValueError(
                f"this cache takes keys [{old.shape[0]}, any, {old.shape[2]}] on {old.device}, "
                f"got {list(new.shape)} on {new.device}"
            )
        length, capacity = self._length + new.shape[1], self._parts[0].shape[1]
        if length > capacity:
            capacity = max(length, capacity * 3 // 2)
            grown = [_empty_bytes((len(part), capacity, part.shape[2]), part.device) for part in self._parts]
            _write(grown, 0, old)
            self._parts = grown
        _write(self._parts, self._length, new)
        self._length = length
        return self.keys

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` keys."""
        if not 0 <= length <= self._length:
            raise ValueError(f"length must be between 0 and {self._length}, got {length}")
        self._length = length


def _empty_bytes(shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    with torch.inference_mode(False):  # or it could not be appended to outside that mode
        return torch.empty(shape, dtype=torch.uint8, device=device)


def _write(parts: list[Tensor], start: int, keys: MXFP4Tensor) -> None:
    for part, source in zip(parts, (keys.codes, keys.scales), strict=True):
        part[:, start : start + source.shape[1]] = source
