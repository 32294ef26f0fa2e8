"""The MXFP4 format: E2M1 values in tiles of 32 that share one power-of-two (E8M0) scale."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from posttrain.backend import use_triton
from posttrain.memory import allocate
from posttrain.quant import mxfp4_blocks
from posttrain.quant.e4m3 import FP8Tensor, to_fp8
from posttrain_kernels.mxfp4_format import CARRY, LIMIT, TILE

# With a tile's largest magnitude m * 2^e and 1 <= m < 2, the scale is 2^(e - 2). "rceil" doubles it for m > 1.5, so
# that nothing clips; "even" doubles it for m >= 1.75; "floor" never does.
ScaleRule = Literal["rceil", "floor", "even"]


@dataclass(frozen=True, eq=False)
class MXFP4Tensor:
    """A tensor in 4.25 bits a value.

    `codes` is uint8 with two values a byte along `dim`, the even one in the low nibble. `scales` is uint8 with one byte
    b for 32 values along `dim`, meaning 2^(b - 127), or NaN for 255. `dim` is kept as a negative number.
    """

    codes: Tensor
    scales: Tensor
    dim: int = -1

    def __post_init__(self) -> None:
        for name, part in (("codes", self.codes), ("scales", self.scales)):
            if not isinstance(part, Tensor) or part.dtype != torch.uint8:
                raise ValueError(f"{name} must be a uint8 tensor, got {_describe(part)}")
        object.__setattr__(self, "dim", _from_the_end(self.dim, self.codes))
        if self.scales.ndim != self.codes.ndim or self.codes.shape != _resized(self.scales, self.dim, TILE // 2, 1):
            raise ValueError(
                f"codes must have {TILE // 2} bytes for each scale along dim {self.dim} and otherwise the same shape, "
                f"got codes {list(self.codes.shape)} and scales {list(self.scales.shape)}"
            )
        if self.codes.device != self.scales.device:
            raise ValueError(f"codes are on {self.codes.device}, but scales are on {self.scales.device}")

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size(_resized(self.codes, self.dim, 2, 1))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.numel() + self.scales.numel()

    def to(self, device: torch.device | str) -> "MXFP4Tensor":
        return MXFP4Tensor(self.codes.to(device), self.scales.to(device), self.dim)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values. They are exact in float32, float64, bfloat16 and in the dtype that was quantized."""
        mxfp4_blocks.check_value_dtype(dtype)
        return _dequantize_op(self.codes, self.scales, self.dim, dtype)

    def to_fp8(self) -> FP8Tensor:
        """The same values in E4M3 with one scale per 128 x 128 block, or a ValueError naming a block without room."""
        return to_fp8(self)


def quantize(x: Tensor, dim: int = -1, scale_rule: ScaleRule = "rceil") -> MXFP4Tensor:
    """Round `x` to MXFP4 in tiles along `dim`, ties to even.

    A tile that holds NaN or infinity becomes NaN. Finite values stay finite in the dtype of `x`.
    """
    dim = check_quantizable("x", x, dim, scale_rule)
    codes, scales = _quantize_op(x.detach(), dim, scale_rule)
    return MXFP4Tensor(codes, scales, dim)


def fake_quantize(x: Tensor, dim: int = -1, scale_rule: ScaleRule = "rceil") -> Tensor:
    """`quantize(x, dim, scale_rule).dequantize(x.dtype)` bit for bit, with the gradient passed straight through."""
    return _fake_quantize_op(x, check_quantizable("x", x, dim, scale_rule), scale_rule)


def check_float(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in LIMIT:
        raise ValueError(f"{name} must be a float32, bfloat16 or float16 tensor, got {_describe(x)}")


def check_quantizable(name: str, x: Tensor, dim: int, scale_rule: str) -> int:
    """Returns `dim` as a negative number."""
    check_float(name, x)
    if not isinstance(scale_rule, str) or scale_rule not in CARRY:
        raise ValueError(f"scale_rule must be 'rceil', 'floor' or 'even', got {scale_rule!r}")
    axis = _from_the_end(dim, x)
    if x.shape[axis] % TILE:
        raise ValueError(
            f"MXFP4 needs a multiple of {TILE} values along dim {dim}, but {name} has {x.shape[axis]} "
            f"(shape {list(x.shape)})"
        )
    return axis


def _describe(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def _from_the_end(dim: int, x: Tensor) -> int:
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim {dim!r} is not an axis of a tensor of shape {list(x.shape)}")
    return dim if dim < 0 else dim - x.ndim


def _resized(x: Tensor, dim: int, times: int, over: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[dim] = shape[dim] * times // over
    return tuple(shape)


def _tiled(x: Tensor, dim: int, width: int) -> Tensor:
    """[groups, width, inner], where the middle axis is one tile."""
    return x.contiguous().view(-1, width, math.prod(x.shape[x.ndim + dim + 1 :]))


def _backend(device: torch.device) -> ModuleType:
    if not use_triton(device):
        return mxfp4_blocks
    from posttrain_kernels import mxfp4

    return mxfp4


@torch.library.custom_op("posttrain::mxfp4_quantize", mutates_args=())
def _quantize_op(x: Tensor, dim: int, rule: str) -> tuple[Tensor, Tensor]:
    codes, scales = (allocate(_resized(x, dim, 1, over), torch.uint8, x.device) for over in (2, TILE))
    if x.numel():
        _backend(x.device).encode(_tiled(x, dim, TILE), _tiled(codes, dim, TILE // 2), _tiled(scales, dim, 1), rule)
    return codes, scales


@torch.library.custom_op("posttrain::mxfp4_fake_quantize", mutates_args=())
def _fake_quantize_op(x: Tensor, dim: int, rule: str) -> Tensor:
    out = allocate(tuple(x.shape), x.dtype, x.device)
    if x.numel():
        _backend(x.device).round_to_grid(_tiled(x, dim, TILE), _tiled(out, dim, TILE), rule)
    return out


@torch.library.custom_op("posttrain::mxfp4_dequantize", mutates_args=())
def _dequantize_op(codes: Tensor, scales: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    out = allocate(_resized(codes, dim, 2, 1), dtype, codes.device)
    if out.numel():
        backend = mxfp4_blocks if dtype == torch.float64 else _backend(out.device)
        backend.decode(_tiled(codes, dim, TILE // 2), _tiled(scales, dim, 1), _tiled(out, dim, TILE))
    return out


@_quantize_op.register_fake
def _packed_shapes(x: Tensor, dim: int, rule: str) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(_resized(x, dim, 1, over), dtype=torch.uint8) for over in (2, TILE))


@_fake_quantize_op.register_fake
def _same_shape(x: Tensor, dim: int, rule: str) -> Tensor:
    return x.new_empty(x.shape)


@_dequantize_op.register_fake
def _unpacked_shape(codes: Tensor, scales: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(_resized(codes, dim, 2, 1), dtype=dtype)


def _straight_through(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad, None, None


_fake_quantize_op.register_autograd(_straight_through)
