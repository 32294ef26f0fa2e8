from itertools import accumulate, pairwise

import pytest
import torch

from posttrain.backend import use_triton
from posttrain.quant import matmul, panels
from posttrain.quant.matmul import packed_grouped_linear, packed_linear
from posttrain.quant.mxfp4 import MXFP4Tensor, quantize
from tests.mxfp4.oracle import DTYPES, assert_product, plain_values, varied

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy meets NaN and infinity


def experts_problem(counts, height, width, dtype, device, unrouted=0):
    inputs = varied(sum(counts) + unrouted, width, dtype=dtype, device=device)
    weight = quantize(varied(len(counts), height, width, device=device) / 16)
    offsets = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=device)
    return inputs, weight, offsets, varied(len(counts), height, dtype=dtype, device=device)


def assert_experts(out, inputs, weight, offsets, bias):
    spans = pairwise([0, *offsets.tolist()])
    for (start, end), matrix, own_bias in zip(spans, plain_values(weight), bias, strict=True):
        assert_product(out[start:end], inputs[start:end], matrix, own_bias)
    assert out.dtype == inputs.dtype
    assert not out[end:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "height", "width"), [(1, 1, 32), (5, 70, 608), (40, 130, 160), (130, 33, 96)])
def test_linear(device, tokens, height, width, dtype):
    inputs, weight = varied(tokens, width, dtype=dtype, device=device), quantize(varied(height, width, device=device))
    bias = varied(height, device=device)
    assert_product(packed_linear(inputs / 16, weight, bias), inputs / 16, plain_values(weight), bias)


@pytest.mark.parametrize(
    ("counts", "unrouted", "dtype"),
    [
        *(([0, 3, 0, 0, 17, 1, 0], 0, dtype) for dtype in DTYPES),
        ([1], 0, torch.float32),
        ([1, 1, 1, 1], 1, torch.float16),
        ([16, 0, 32], 20, torch.bfloat16),
        ([0, 0], 3, torch.float32),
        ([129, 2], 0, torch.bfloat16),
    ],
)
def test_experts(device, counts, unrouted, dtype):
    problem = experts_problem(counts, 40, 288, dtype, device, unrouted)
    assert_experts(packed_grouped_linear(*problem), *problem)


def test_enough_experts_for_the_wide_tiling(device, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("posttrain_kernels.mxfp4_matmul"), "_FEW_PROGRAMS", 0)
    inputs, weight, offsets, bias = experts_problem([2, 0, 18], 72, 320, torch.bfloat16, device)
    assert_experts(packed_grouped_linear(inputs, weight, offsets.long()), inputs, weight, offsets, bias * 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("largest", [240, 241, 252])
def test_every_code_in_every_place_is_decoded_exactly(device, dtype, largest):
    codes = (torch.arange(256)[:, None] + torch.arange(16) * 37).byte()
    weight = MXFP4Tensor(codes, torch.arange(256).clamp(2, largest).byte()[:, None]).to(device)
    out = packed_linear(torch.eye(32, dtype=dtype, device=device), weight)
    assert torch.equal(out.T.cpu().double(), plain_values(weight))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("skipped_bytes", [0, 1])
def test_many_bf16_tokens_are_rounded_once(monkeypatch, native, skipped_bytes):
    monkeypatch.setattr(panels, "HAS_BF16", native)
    monkeypatch.setattr(panels, "_TALL_PANEL_VALUES", 1)
    inputs, weight, offsets, bias = experts_problem([70, 0, 3], 40, 4128, torch.bfloat16, "cpu")
    memory = torch.cat([weight.codes.new_zeros(skipped_bytes), weight.codes.flatten()])
    weight = MXFP4Tensor(memory[skipped_bytes:].view_as(weight.codes), weight.scales)
    assert_experts(packed_grouped_linear(inputs, weight, offsets), inputs, weight, offsets, bias * 0)


def test_nan_reaches_only_what_depends_on_it(device):
    inputs, weight, offsets, _ = experts_problem([2, 0, 3], 8, 64, torch.bfloat16, device)
    inputs[0, 5], weight.scales[1], weight.scales[2, 6, 1] = torch.nan, 255, 255
    expected = torch.zeros(5, 8, dtype=torch.bool)
    expected[0], expected[2:, 6] = True, True
    assert torch.equal(packed_grouped_linear(inputs, weight, offsets).isnan().cpu(), expected)


def test_the_kernel_keeps_wild_offsets_within_the_tensors(device):
    if not use_triton(device):
        pytest.skip("the torch path refuses them")
    inputs, weight, offsets, _ = experts_problem([0, 5], 8, 32, torch.float32, device)
    out = packed_grouped_linear(inputs, weight, offsets.new_tensor([-(1 << 31), 1 << 30]))
    assert_product(out, inputs, plain_values(weight)[1])


def test_batches_strides_and_empty_input(device):
    packed = quantize(varied(12, 128, device=device))
    weight = MXFP4Tensor(packed.codes[::2, 16:48], packed.scales[::2, 1:3])
    inputs, bias = varied(64, 3, 2, device=device).permute(2, 1, 0), varied(12, device=device)[::2]
    assert_product(packed_linear(inputs, weight, bias), inputs, plain_values(weight), bias)
    assert_product(packed_linear(inputs[0, 0], weight), inputs[0, 0], plain_values(weight))
    assert packed_linear(inputs[:, :0], weight).shape == (2, 0, 6)
    assert torch.equal(packed_linear(inputs[0, :, :0], quantize(inputs.new_zeros(6, 0)), bias), bias.expand(3, 6))


def test_the_cpu_decodes_only_routed_experts_a_panel_at_a_time(monkeypatch):
    linear, sizes = panels.linear, []
    monkeypatch.setattr(panels, "linear", lambda rows, panel: sizes.append(panel.numel()) or linear(rows, panel))
    monkeypatch.setattr(panels, "_PANEL_VALUES", 1)
    problem = experts_problem([0, 2, 0, 0, 1], 40, 64, torch.float32, "cpu")
    assert_experts(packed_grouped_linear(*problem), *problem)
    assert sizes == [16 * 64, 16 * 64, 8 * 64] * 2


def test_compiles_as_one_graph_and_follows_autocast(hardware):
    inputs, *rest = experts_problem([2, 3], 8, 64, torch.float32, hardware)
    with torch.autocast(hardware.type, torch.bfloat16):
        out = torch.compile(packed_grouped_linear, fullgraph=True, dynamic=True, backend="aot_eager")(inputs, *rest)
    assert_experts(out, inputs.bfloat16(), *rest)


def test_the_launcher_never_reads_the_device(fake_cuda):
    def empty(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device=fake_cuda.device)

    weight = empty(256, 4096, 2048), empty(256, 4096, 128)
    out = matmul.packed_matmul(empty(48, 4096, dtype=torch.bfloat16), *weight, empty(256, dtype=torch.int32), None)
    assert (out.shape, out.dtype, fake_cuda.launches) == ((48, 4096), torch.bfloat16, ["_packed_matmul_kernel"])


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routing():
    problem = experts_problem([4, 0, 20], 128, 512, torch.bfloat16, "cuda")
    packed_grouped_linear(*problem)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = packed_grouped_linear(*problem)
    problem[2].copy_(torch.tensor([0, 19, 22]))
    graph.replay()
    assert_experts(out, *problem)


@pytest.mark.gpu
def test_experts_beyond_four_billion_bytes():
    inputs, last, offsets, bias = experts_problem([3], 4096, 2048, torch.bfloat16, "cuda")
    parts = [part.new_zeros(1030, *part.shape[1:]) for part in (last.codes, last.scales, offsets, bias)]
    for part, value in zip(parts, (last.codes, last.scales, offsets, bias), strict=True):
        part[-1:] = value
    assert_experts(packed_grouped_linear(inputs, MXFP4Tensor(*parts[:2]), *parts[2:]), inputs, last, offsets, bias)


def test_bad_input_is_named():
    inputs, weight, offsets, bias = experts_problem([2, 3], 32, 64, torch.float32, "cpu")
    for arguments, message in [
        ((inputs, weight.dequantize(), offsets), "must be an MXFP4Tensor"),
        ((inputs, quantize(weight.dequantize(), 1), offsets), "tiles along dim -2"),
        ((inputs[:, :32], weight, offsets), r"inputs must have shape \[5, 64\]"),
        ((inputs[None], weight, offsets), r"shape \[M, in\]"),
        ((inputs.to("meta"), weight, offsets), "inputs must be on cpu"),
        ((inputs, weight, offsets[:1]), r"offsets must have shape \[2\]"),
        ((inputs, weight, offsets.float()), "int32 or int64"),
        ((inputs, weight, offsets.flip(0)), "expert 1 has rows 5 to 2"),
        ((inputs, weight, offsets + 1), "at most the 5 rows"),
        ((inputs, weight, offsets, bias[0]), r"bias must have shape \[2, 32\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            packed_grouped_linear(*arguments)
    with pytest.raises(ValueError, match=r"shape \[out, in\]"):
        packed_linear(inputs, weight)
    with pytest.raises(ValueError, match="no backward pass"):
        packed_grouped_linear(inputs.requires_grad_(), weight, offsets).sum().backward()
