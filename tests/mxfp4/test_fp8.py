import os

import pytest
import torch
from safetensors.torch import load_file

from posttrain.quant import FP8Tensor, fp8_headroom, fp8_linear
from posttrain.quant.fp8 import linear
from posttrain.quant.fp8.linear import fp8_grouped_linear
from posttrain.quant.mxfp4 import MXFP4Tensor, quantize
from tests.hub import INSTRUCT, download
from tests.mxfp4.oracle import (
    DTYPES,
    GRID,
    assert_identical,
    assert_product,
    plain_fp8_inputs,
    plain_quantize,
    plain_values,
    varied,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN and infinity


def with_spread(spread, small=0.5):
    """Every code in every tile, except that one tile in block (1, 1, 0) is scaled down and holds `small` and 6."""
    x = torch.cat([GRID, -GRID]).float().repeat(2, 200, 8)
    x[1, 150, 32:64] = torch.tensor([small, 6]).repeat(16) / 2.0**spread
    return x


def sum_error(device):
    """FP8 tensor cores keep about 14 bits of a block's sum."""
    return 2**-11 if device.type == "cuda" else 2**-20


@pytest.mark.parametrize(
    ("shape", "dim"), [((128, 128), -1), ((2, 130, 288), -1), ((2, 160, 140), -2), ((160,), 0), ((32, 2, 3), 0)]
)
def test_fp8_holds_the_same_values(device, shape, dim):
    packed = quantize(varied(*shape, device=device), dim)
    fp8 = packed.to_fp8()
    assert (fp8.data.dtype, fp8.shape) == (torch.float8_e4m3fn, shape)
    assert (torch.frexp(fp8.scales).mantissa == 0.5).all()
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        assert_identical(fp8.dequantize(dtype), plain_values(packed))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_layout_is_one_scale_for_each_block(device, dim):
    packed = quantize(varied(160, 288, device=device), dim)
    fp8 = packed.to_fp8()
    assert fp8.scales.shape == (2, 3)
    scales = torch.kron(fp8.scales.cpu(), torch.ones(128, 128))[:160, :288]
    assert_identical(fp8.data.cpu().float() * scales, plain_values(packed))


@pytest.mark.parametrize(
    ("spread", "small", "size"), [(14, 0.5, 1), (14, 0.5, 2.0**-112), (14, 1.5, 2.0**124), (15, 1, 1), (16, 2, 1)]
)
def test_the_widest_spreads_that_fit(device, spread, small, size):
    x = (with_spread(spread, small)[1:, 128:] * size).to(device)
    packed = quantize(x)
    assert_identical(packed.to_fp8().dequantize(), plain_values(packed))


@pytest.mark.parametrize(("spread", "small"), [(15, 1.5), (17, 4), (100, 6)])
def test_a_block_without_room_is_named(device, spread, small):
    x = with_spread(spread, small).to(device)
    with pytest.raises(ValueError, match=rf"block \(1, 1, 0\) .* \[1, 128:200, 0:128\].* 2\^{spread} apart"):
        quantize(x).to_fp8()
    with pytest.raises(ValueError, match=r"block \(1, 0, 1\) .* \[1, 0:128, 128:200\]"):
        quantize(x.mT, -2).to_fp8()


def test_scales_at_opposite_ends_do_not_underflow_to_a_false_zero(device):
    x = torch.tensor([2.0**126, 2.0**-125], device=device).repeat_interleave(32)
    with pytest.raises(ValueError, match="cannot hold block"):
        quantize(x).to_fp8()


def test_tiles_of_zeros_or_nan_take_no_room(device):
    packed = quantize(varied(256, 128, device=device))
    packed.codes[:3], packed.scales[:2], packed.scales[2] = 0x80, 0, 254
    packed.scales[3, 1] = 255
    packed.codes[128:] = 0
    assert_identical(packed.to_fp8().dequantize(), plain_values(packed))
    assert fp8_headroom({"w": packed})[0].spread <= 9


def test_the_smallest_scales(device):
    codes = torch.arange(128, dtype=torch.uint8, device=device)
    packed = MXFP4Tensor(codes[None], codes[None, :8])
    assert_identical(packed.to_fp8().dequantize(), plain_values(packed))


def test_the_report_puts_the_tightest_tensor_first(hardware):
    tensors = {"wide": with_spread(3), "coarse": with_spread(15, 2), "lost": quantize(with_spread(17))}
    report = fp8_headroom((name, tensor.to(hardware)) for name, tensor in tensors.items())
    assert [(row.name, row.headroom, row.lossless) for row in report] == [
        ("lost", -3, False),
        ("coarse", -1, True),
        ("wide", 11, True),
    ]
    assert str(report).splitlines()[1].split(maxsplit=4) == ["lost", "17", "-3", "NO", "(1, 1, 0)"]


@pytest.mark.download
def test_a_real_model_has_room():
    weights = load_file(f"{download(INSTRUCT)}/model.safetensors")
    layers = {name: each for name, each in weights.items() if ".mlp." in name}
    report = fp8_headroom(layers)
    assert len(report) == 90
    assert all(row.lossless for row in report)
    tightest = layers[report[0].name]
    assert_identical(quantize(tightest).to_fp8().dequantize(), plain_values(plain_quantize(tightest)))


def test_empty_tensors(device):
    for tokens, rows, width in [(0, 8, 32), (4, 0, 32), (4, 8, 0)]:
        x, weight = (torch.ones(size, width, device=device, requires_grad=True) for size in (tokens, rows))
        assert quantize(weight).to_fp8().dequantize().shape == weight.shape
        assert fp8_headroom({"w": weight})[0].lossless
        out = fp8_linear(x, weight)
        out.sum().backward()
        assert out.shape == (tokens, rows)
        assert not any(each.any() for each in (out, x.grad, weight.grad))


@pytest.mark.parametrize(
    ("tokens", "rows", "width", "dtype"),
    [(3, 128, 128, torch.float32), (1200, 130, 32, torch.bfloat16), *((70, 136, 288, dtype) for dtype in DTYPES)],
)
def test_both_passes_use_the_same_fp8_operands(device, tokens, rows, width, dtype):
    x = varied(tokens, width, dtype=dtype, device=device).requires_grad_()
    master = (varied(rows, width, device=device) / 16).requires_grad_()
    out = fp8_linear(x, master, "even")
    grad = torch.randn_like(out)
    out.backward(grad)

    rounded, weight = plain_fp8_inputs(x), plain_values(plain_quantize(master, rule="even"))
    assert (out.dtype, master.grad.dtype) == (dtype, torch.float32)
    assert_product(out, rounded, weight, sum_error=sum_error(device))
    assert_product(x.grad, grad, weight.T)
    assert_product(master.grad, grad.T, rounded.T)


def test_inputs_round_to_the_nearest_e4m3(device):
    """The weight's gradient under an identity is the rounded inputs themselves."""
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[(values.abs() <= 448) & (values.abs() > 2**-12)].float()
    x = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    x = torch.cat([torch.nn.functional.pad(x, (1, 0), value=peak) for peak in (448, 449)]).to(device)
    master = torch.ones(len(x), 128, device=device, requires_grad=True)
    fp8_linear(x, master).backward(torch.eye(len(x), device=device))
    assert torch.equal(master.grad.cpu().double(), plain_fp8_inputs(x))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_reaches_only_what_depends_on_it(device, bad):
    x, master = varied(4, 256, device=device), varied(8, 256, device=device)
    x[1, 200], master[5, 7] = bad, bad
    expected = torch.zeros(4, 8, dtype=torch.bool)
    expected[1], expected[:, 5] = True, True
    # The interpreter's product reads E4M3's NaN as a number, so it is not asked about the weight's.
    columns = slice(5 if os.environ.get("POSTTRAIN_BACKEND") == "triton" else None)
    assert torch.equal(fp8_linear(x, master).isnan().cpu()[:, columns], expected[:, columns])


def test_a_weight_without_room_keeps_its_values_in_both_passes(device):
    x, master = varied(5, 160, device=device).requires_grad_(), varied(9, 160, device=device)
    master[3] *= 1e-30
    assert not fp8_headroom({"master": master})[0].lossless
    out = fp8_linear(x, master)
    grad = torch.zeros_like(out).index_fill_(1, torch.tensor(3, device=device), 1)
    out.backward(grad)
    weight = plain_values(plain_quantize(master))
    assert_product(out, plain_fp8_inputs(x), weight)
    assert out[:, 3].all()
    assert torch.equal(x.grad.cpu().double(), weight[3].expand(5, -1))


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("sizes", [[0, 70, 1, 0, 130, 0], [3, 0, 2]])
def test_a_grouped_matmul_gives_each_expert_its_own_rows(device, sizes, has_room):
    x = varied(sum(sizes), 160, device=device).requires_grad_()
    master = varied(len(sizes), 136, 160, device=device) / 16
    master[2, 3] *= 1 if has_room else 1e-30
    ends = torch.tensor(sizes, device=device).cumsum(0).int()
    out = fp8_grouped_linear(x, master.requires_grad_(), ends, "rceil")
    out.backward(grad := torch.randn_like(out))
    parts = (tensor.split(sizes) for tensor in (out, plain_fp8_inputs(x), grad, x.grad))
    for matrix, matrix_grad, own, rounded, own_grad, x_grad in zip(master, master.grad, *parts, strict=True):
        if len(own):
            weight = plain_values(plain_quantize(matrix))
            assert_product(own, rounded, weight, sum_error=sum_error(device))
            assert_product(x_grad, own_grad, weight.T)
            assert_product(matrix_grad, own_grad.T, rounded.T)
        else:
            assert not matrix_grad.any()


def test_a_grouped_matmul_never_waits_and_its_launches_do_not_grow_with_the_experts(fake_cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    x, master = (torch.empty(*shape, 256, device=fake_cuda.device) for shape in ((4096,), (128, 64)))
    data, scales = linear._round_inputs(x)
    linear._multiply(data, scales, quantize(master), x.new_empty(128, dtype=torch.int32), torch.bfloat16)
    assert fake_cuda.launches == ["_round_rows_kernel", "_mxfp4_to_fp8_kernel", *["_fp8_matmul_kernel"] * 2]


def test_gpus_without_fp8_emulate_it(device, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("posttrain_kernels.fp8_matmul"), "is_supported", lambda _: False)
    x, master = varied(5, 160, device=device), varied(9, 160, device=device)
    assert_product(fp8_linear(x, master), plain_fp8_inputs(x), plain_values(plain_quantize(master)))


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_compiles_as_one_graph_under_autocast(hardware, frozen):
    leaves = varied(2, 3, 64, device=hardware), varied(64, 40, device=hardware).T
    wanted = [leaf.requires_grad_() for at, leaf in enumerate(leaves) if at != frozen]
    torch.compiler.reset()
    results = []
    for function in (fp8_linear, torch.compile(fp8_linear, fullgraph=True, dynamic=True, backend="aot_eager")):
        with torch.autocast(hardware.type, torch.bfloat16):
            out = function(*leaves)
        results.append([out, *torch.autograd.grad(out.float().square().sum(), wanted)])
    assert (out.dtype, out.shape) == (torch.bfloat16, (2, 3, 40))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_bad_input_is_named():
    x, fp8 = torch.zeros(4, 64), quantize(torch.zeros(4, 64)).to_fp8()
    for call, message in [
        (lambda: fp8_linear(x, torch.zeros(4, 32)), r"inputs must have shape \[4, 32\]"),
        (lambda: fp8_linear(x, x[None]), r"master_weight must have shape \[out, in\]"),
        (lambda: fp8_linear(x[:, :48], x[:, :48]), "master_weight has 48"),
        (lambda: fp8_headroom({"norm": torch.zeros(7)}), "norm has 7"),
        (lambda: fp8_headroom(x), "dict of tensors"),
        (lambda: FP8Tensor(x, fp8.scales), "must be float8_e4m3fn"),
        (lambda: FP8Tensor(fp8.data, x), "one scale for each"),
        (lambda: fp8.dequantize(torch.int8), r"got torch\.int8"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
