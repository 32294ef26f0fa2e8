import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from posttrain.backend import use_triton
from posttrain.quant import mxfp4_blocks
from posttrain.quant.mxfp4 import MXFP4Tensor, fake_quantize, quantize
from posttrain_kernels import mxfp4_format
from tests.mxfp4.oracle import (
    DTYPES,
    RULES,
    assert_identical,
    assert_same_bytes,
    plain_quantize,
    plain_values,
    power_of_two,
    require,
    scale_exponents,
    varied,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN and infinity


def check(x, dim=-1, rule="rceil"):
    expected, before = plain_quantize(x, dim, rule), x.clone()
    packed, fake = quantize(x, dim, rule), fake_quantize(x, dim, rule)
    assert_same_bytes(packed, expected)
    assert (packed.shape, fake.dtype) == (x.shape, x.dtype)
    assert_identical(fake, plain_values(expected))
    assert_identical(packed.dequantize(x.dtype), fake)
    assert_identical(x, before)


def every_value(dtype):
    return torch.arange(-(1 << 15), 1 << 15).short().view(dtype)


def beside(peaks, values):
    """Tiles of one peak and 31 of the values."""
    rows = torch.cat([values, values[: -len(values) % 31]]).view(-1, 31)
    return torch.cat([torch.as_tensor(peaks, dtype=values.dtype).expand(len(rows), 1), rows], 1)


def test_ties_go_to_the_even_code(device):
    x = torch.zeros(32, device=device)
    x[:9] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25])
    assert fake_quantize(x)[:9].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, 0]
    packed = quantize(x)
    assert packed.codes[:5].tolist() == [0x07, 0x22, 0x44, 0x66, 0x08]
    assert packed.scales.tolist() == [127]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(device, dtype, rule, monkeypatch):
    if device.type == "cpu" and use_triton(device):  # the interpreter pays for each program, not for its size
        monkeypatch.setattr("posttrain_kernels.mxfp4._TILES_PER_PROGRAM", 2048)
    values = every_value(dtype)
    # In order, neighbours share a tile. Shuffled a little, each tile spans a few powers of two.
    nearby = (torch.arange(len(values)) + torch.rand(len(values)) * 5 / torch.finfo(dtype).eps).argsort()
    x = torch.cat([values, values[nearby]]).view(-1, 32)
    check(x.to(device), rule=rule)
    # Without extreme values the torch path takes a shorter way.
    check(x[x.abs().amax(1) < min(2.0**100, torch.finfo(dtype).max / 2)][::3].to(device), rule=rule)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("exponent", [-140, -128, -127, -126, -125, -20, 0, 97, 110, 125])
def test_fp32_one_step_beside_each_boundary(device, exponent, rule):
    marks = (torch.tensor([0.25, 0.75, 1.25, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7]).double() * 2.0**exponent).float()
    near = torch.cat([marks.nextafter(marks * 0), marks, marks.nextafter(marks * 2)])
    check(torch.cat([beside(peak, near.clamp_max(peak)) for peak in near]).to(device), rule=rule)


@pytest.mark.parametrize("rule", RULES)
def test_every_bf16_input_equals_ml_dtypes(hardware, rule):
    e2m1 = require("ml_dtypes").float4_e2m1fn
    values = every_value(torch.bfloat16)
    values = values[values.abs() <= 1.5 * 2.0**127]
    rows = beside(0.0, values)
    peaks = rows.abs().amax(1, keepdim=True).double()
    x = torch.cat([beside((peaks * gain).clamp_max(1.5 * 2.0**127), values) for gain in (0, 1.6, 2, 4, 8, 16, 32)])
    scales = power_of_two(scale_exponents(x.double(), rule))
    expected = torch.from_numpy((x.double() / scales).numpy().astype(e2m1).astype(np.float64)) * scales
    assert_identical(fake_quantize(x.to(hardware), scale_rule=rule), expected)
    assert_identical(quantize(x.to(hardware), scale_rule=rule).dequantize(), expected)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bytes_equal_torchao(dtype, rule):
    mx = require("torchao.prototype.mx_formats.mx_tensor")
    x = varied(256, 512, dtype=dtype, spread=30)
    theirs = mx.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode(rule))
    assert_same_bytes(
        quantize(x, -1, rule), MXFP4Tensor(theirs.qdata.view(torch.uint8), theirs.scale.view(torch.uint8))
    )
    assert_identical(fake_quantize(x, -1, rule), theirs.dequantize(dtype))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_values_saturate(device, dtype, rule):
    x = (torch.linspace(-1, 1, 64, dtype=torch.float64) * torch.finfo(dtype).max).to(device, dtype)
    check(x, rule=rule)
    assert fake_quantize(x, scale_rule=rule).abs().max() == mxfp4_format.LIMIT[dtype]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_only_its_tile_nan(device, bad, dim):
    x = varied(64, 64, device=device)
    x[40, 3] = bad
    check(x, dim)
    assert fake_quantize(x, dim).isnan().sum() == 32


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "dim"), [((32,), 0), ((3, 96), 1), ((64, 5), 0), ((3, 64, 48), -2), ((32, 2, 3), -3), ((2, 32, 1), 1)]
)
def test_any_axis(device, shape, dim, dtype):
    check(varied(*shape, dtype=dtype, device=device), dim)


@given(st.integers(1, 5), st.integers(1, 9), st.sampled_from(DTYPES), st.sampled_from(RULES), st.booleans())
def test_blocks_of_any_size(groups, inner, dtype, rule, extreme):
    x = varied(groups * 32, inner, dtype=dtype)
    x[-1, -1] = torch.finfo(dtype).max if extreme else 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 1)
        patch.setattr(mxfp4_blocks, "BLOCK_VALUES", 128)
        patch.setattr(mxfp4_blocks, "DECODE_BLOCK_VALUES", 64)
        check(x, 0, rule)


def test_every_code_under_every_scale(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    packed = MXFP4Tensor(codes.expand(256, 256), codes[:, None].expand(256, 16))
    for dtype in (*DTYPES, torch.float64):
        assert_identical(packed.dequantize(dtype), plain_values(packed).to(dtype))


@pytest.mark.parametrize("rule", RULES)
def test_quantizing_again_keeps_the_values(hardware, rule):
    once = fake_quantize(varied(64, 256, device=hardware), scale_rule=rule)
    assert_identical(fake_quantize(once, scale_rule=rule), once)


def test_strided_and_empty_input(device):
    x = varied(64, 193, device=device)
    for view in (x.T, x[:, 1:65], x[::2, :192:3], x[:1, :32].expand(5, 32), x.flatten()[1:65]):
        check(view)
    for shape, dim in [((0, 32), 1), ((4, 0), 1), ((32, 0), 0)]:
        empty = x.new_empty(shape)
        assert fake_quantize(empty, dim).shape == quantize(empty, dim).dequantize().shape == shape


def test_zeros_stay_zero_when_the_cpu_flushes_subnormals():
    x = varied(4, 64)
    x[1] = 0
    torch.set_flush_denormal(True)
    try:
        values = fake_quantize(x), quantize(x).dequantize()
    finally:
        torch.set_flush_denormal(False)
    for each in values:
        assert_identical(each, plain_values(plain_quantize(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1])
def test_more_than_two_billion_values(dim):
    x = torch.zeros((1 << 16) + 64, 1 << 15, dtype=torch.bfloat16, device="cuda")
    x[-32:, -64:] = corner = varied(32, 64, dtype=x.dtype, device="cuda")
    expected = plain_values(plain_quantize(corner, dim))
    assert_identical(fake_quantize(x, dim)[-32:, -64:], expected)
    assert_identical(quantize(x, dim).dequantize(x.dtype)[-32:, -64:], expected)
