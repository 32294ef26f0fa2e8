"""MXFP4 and block-scaled FP8 from their definitions, in float64 and with no bit tricks."""

import importlib
import os

import pytest
import torch
import torch.nn.functional as F

from posttrain.quant.mxfp4 import MXFP4Tensor

RULES = ["rceil", "floor", "even"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_EVEN_CODES_FIRST = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])


def require(module):
    """A development dependency. Without it the test skips; in CI it fails."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def power_of_two(exponent):
    return torch.exp2(exponent.double())


def scale_exponents(tiles, rule):
    peak = tiles.abs().amax(-1, keepdim=True)
    half, exponent = torch.frexp(peak)
    doubled = {"rceil": half > 0.75, "floor": half > 1, "even": half >= 0.875}[rule]
    return torch.where(peak > 0, exponent - 3 + doubled, -127).clamp_min(-127)


def plain_quantize(x, dim=-1, rule="rceil"):
    """On the CPU. Each value takes the nearest point of the grid that its dtype can hold."""
    tiles = x.detach().cpu().double().movedim(dim, -1).unflatten(-1, (-1, 32))
    finite = tiles.isfinite().all(-1, keepdim=True)
    tiles = tiles.where(finite, 0)
    exponents = scale_exponents(tiles, rule)
    points = GRID[_EVEN_CODES_FIRST] * power_of_two(exponents)[..., None]
    points = points.where(points <= torch.finfo(x.dtype).max, torch.inf)
    codes = _EVEN_CODES_FIRST[(tiles.abs()[..., None] - points).abs().argmin(-1)] + 8 * tiles.signbit()
    codes = codes.flatten(-2)
    parts = codes[..., 0::2] + 16 * codes[..., 1::2], torch.where(finite, exponents + 127, 255)[..., 0]
    return MXFP4Tensor(*(part.movedim(-1, dim).byte().contiguous() for part in parts), dim)


def plain_values(packed):
    codes, scales = (part.cpu().long().movedim(packed.dim, -1) for part in (packed.codes, packed.scales))
    codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    scales = power_of_two(scales - 127).where(scales != 255, torch.nan).repeat_interleave(32, -1)
    return (torch.cat([GRID, -GRID])[codes] * scales).movedim(-1, packed.dim)


def plain_fp8_inputs(x):
    """Each 128 channels of a token rounded to E4M3, under the smallest power of two that clips none of them."""
    width = x.shape[-1]
    groups = F.pad(x.detach().cpu().double(), (0, -width % 128)).unflatten(-1, (-1, 128))
    scales = power_of_two((groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp_min(-126))
    steps = scales * power_of_two(((groups / scales).abs().log2().floor()).clamp_min(-6) - 3)
    return ((groups / steps).round() * steps).flatten(-2)[..., :width]


def varied(*shape, dtype=torch.float32, device="cpu", spread=3):
    """Gaussian values whose size changes from tile to tile, so that a misplaced scale shows."""
    sizes = torch.randint(-spread, spread + 1, (*shape[:-1], -(-shape[-1] // 32))).repeat_interleave(32, -1)
    return (torch.randn(shape) * torch.exp2(sizes[..., : shape[-1]])).to(device, dtype)


def assert_identical(values, expected):
    """Equal in every value, in the sign of every zero, and in where the NaNs are."""
    values, expected = values.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(values.signbit() & ~values.isnan(), expected.signbit() & ~expected.isnan())


def assert_same_bytes(packed, expected):
    assert packed.dim == expected.dim
    torch.testing.assert_close(packed.scales.cpu(), expected.scales.cpu())
    torch.testing.assert_close(packed.codes.cpu(), expected.codes.cpu())


def assert_product(out, left, right, bias=0, sum_error=2**-20):
    """`left @ right.T + bias` to one rounding in the dtype of `out`, and `sum_error` of the terms' total size."""
    left, right, bias = (torch.as_tensor(each).detach().cpu().double() for each in (left, right, bias))
    exact, size = left @ right.T + bias, left.abs() @ right.abs().T + bias.abs()
    number = torch.finfo(out.dtype)
    allowed = number.eps / 2 * exact.abs().clamp_min(number.tiny) + sum_error * size
    assert out.shape == exact.shape
    assert ((out.detach().cpu().double() - exact).abs() <= allowed).all()
