"""Indexer keys as they are kept: in 4.25 bits a value, after a Walsh-Hadamard rotation that spreads their outliers."""

from typing import Any

import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant.mxfp4 import MXFP4Tensor, check_float, quantize
from posttrain_kernels.mxfp4_format import TILE

HEAD_DIMS = (32, 64, 128, 256)
MAX_WIDTH = 4096
# Values in a block of the torch path, for each thread. Two fp32 copies should stay in a core's L2 cache.
BLOCK_VALUES = 1 << 16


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


def hadamard(x: Tensor) -> Tensor:
    """`x @ H / sqrt(n)` along the last axis, where H is Sylvester's matrix. It is its own inverse.

    The sums are made in fp32 and in a fixed order, so a vector gives the same bits in any batch and on any device.
    """
    check_float("x", x)
    width = x.shape[-1] if x.ndim else 0
    if not 0 < width <= MAX_WIDTH or width & (width - 1):
        raise ValueError(f"the last axis must be a power of two up to {MAX_WIDTH}, got shape {list(x.shape)}")
    return _hadamard_op(x)


@torch.library.custom_op("posttrain::hadamard", mutates_args=())
def _hadamard_op(x: Tensor) -> Tensor:
    out = allocate(tuple(x.shape), x.dtype, x.device)
    if not x.numel():
        return out
    rows, out_rows = x.contiguous().view(-1, x.shape[-1]), out.view(-1, x.shape[-1])
    if use_triton(x.device):
        from posttrain_kernels import indexer

        indexer.hadamard(rows, out_rows)
    else:
        _rotate_blocks(rows, out_rows)
    return out


def _rotate_blocks(x: Tensor, out: Tensor) -> None:
    """Blocks are transposed, so that every butterfly adds long runs of neighbouring values."""
    width = x.shape[1]
    height = min(len(x), BLOCK_VALUES * torch.get_num_threads() // width) if x.is_cpu else len(x)
    buffers = x.new_empty((2, width, height), dtype=torch.float32).unbind()
    stages = [
        [buffers[(stage + side) % 2].view(-1, 2, height << stage).unbind(1) for side in (0, 1)]
        for stage in range(width.bit_length() - 1)
    ]
    for start in range(0, len(x), height):
        # The last block overlaps the one before it, so that the same views serve.
        first = min(start, len(x) - height)
        buffers[0].copy_(x[first : first + height].T)
        for (low, high), (sums, differences) in stages:
            torch.add(low, high, out=sums)
            torch.sub(low, high, out=differences)
        out[first : first + height].copy_(buffers[len(stages) % 2].mul_(width**-0.5).T)


@_hadamard_op.register_fake
def _rotated_shape(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _rotate_back(ctx: Any, grad: Tensor) -> Tensor:
    return _hadamard_op(grad)


_hadamard_op.register_autograd(_rotate_back)
