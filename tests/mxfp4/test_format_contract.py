import pytest
import torch

from posttrain.quant.fp8.linear import fp8_linear
from posttrain.quant.matmul import packed_linear
from posttrain.quant.mxfp4 import MXFP4Tensor, fake_quantize, quantize
from tests.mxfp4.oracle import DTYPES, assert_identical, varied


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_passes_straight_through_even_where_values_clip(device, dtype):
    x = varied(8, 64, dtype=dtype, device=device).requires_grad_()
    grad = torch.randn_like(x)
    fake_quantize(x, scale_rule="floor").backward(grad)
    assert torch.equal(x.grad, grad)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(hardware, dynamic):
    def both(x):
        return fake_quantize(x.T, 0) * 2, quantize(x).dequantize(torch.bfloat16)

    torch.compiler.reset()
    x = varied(8, 64, device=hardware).requires_grad_()
    compiled = torch.compile(both, fullgraph=True, dynamic=dynamic, backend="aot_eager")(x)
    for value, expected in zip(compiled, both(x), strict=True):
        assert_identical(value, expected)
    compiled[0].sum().backward()
    assert (x.grad == 2).all()


def test_operators_agree_with_their_shape_functions(hardware):
    x = varied(64, 32, device=hardware).T
    packed, ops = quantize(x), torch.ops.posttrain
    for op, arguments in [
        (ops.mxfp4_quantize, (x, -2, "even")),
        (ops.mxfp4_fake_quantize, (x, -1, "rceil")),
        (ops.mxfp4_dequantize, (packed.codes, packed.scales, -1, torch.float16)),
        (ops.packed_matmul, (x, packed.codes[None], packed.scales[None], None, None)),
        (ops.fp8_linear, (x, x, "rceil", None)),
        (ops.fp8_linear, (x, x[None], "rceil", torch.tensor([len(x)], dtype=torch.int32, device=hardware))),
    ]:
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])


def test_large_results_can_be_changed_in_place():
    x, weight = torch.ones(1 << 15, 32, requires_grad=True), torch.ones(32, 32)
    for result in (fake_quantize(x), fp8_linear(x, weight), packed_linear(x, quantize(weight))):
        assert not result.zero_().any()


def test_meta_tensors_give_shapes():
    x = torch.empty(256, 4096, 4096, dtype=torch.bfloat16, device="meta")
    packed = quantize(x, 1)
    assert (packed.codes.shape, packed.scales.shape) == ((256, 2048, 4096), (256, 128, 4096))
    assert packed.nbytes * 8 == 4.25 * x.numel()
    assert packed.shape == packed.dequantize().shape == packed.to_fp8().shape == fake_quantize(x).shape == x.shape
    assert packed.to_fp8().scales.shape == (256, 32, 32)


@pytest.mark.parametrize("function", [quantize, fake_quantize])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(32, 48),), r"multiple of 32 values along dim -1, but x has 48 \(shape \[32, 48\]\)"),
        ((torch.zeros(32), 1), "dim 1 is not an axis"),
        ((torch.zeros(()),), "dim -1 is not an axis"),
        ((torch.zeros(32), -1, "ceil"), "scale_rule must be .* got 'ceil'"),
        ((torch.zeros(32).long(),), "got torch.int64"),
        ((torch.zeros(32).double(),), "got torch.float64"),
        (([0.0] * 32,), "got list"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def test_parts_that_do_not_fit_are_refused():
    packed = quantize(torch.zeros(4, 64))
    for parts, message in [
        ((packed.codes.char(), packed.scales), "codes must be a uint8"),
        ((packed.codes, packed.scales[:, :1]), "16 bytes for each scale"),
        ((packed.codes, packed.scales[0]), "16 bytes for each scale"),
        ((packed.codes, packed.scales, 0), "along dim -2"),
        ((packed.codes, packed.scales.to("meta")), "scales are on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            MXFP4Tensor(*parts)
    with pytest.raises(ValueError, match=r"got torch\.int32"):
        packed.dequantize(torch.int32)
