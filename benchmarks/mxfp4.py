"""MXFP4 rounding, packed experts and FP8 compute beside their peers: python -m benchmarks.mxfp4"""

import itertools
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from benchmarks import harness
from posttrain.quant.fp8.linear import fp8_linear
from posttrain.quant.matmul import packed_grouped_linear
from posttrain.quant.mxfp4 import fake_quantize, quantize
from tests.losses.oracle import relative_error

# In each list the first two are the headline.
# rows, columns, dim, dtype
ROUNDING = {
    "toy": [(32, 64, -1, torch.bfloat16)],
    "cpu": [(4096, 4096, -1, torch.float32), (4096, 4096, -1, torch.bfloat16), (2880, 2880, 0, torch.float32)],
    "cuda": [(32768, 16384, -1, torch.bfloat16), (32768, 16384, -1, torch.float32), (92160, 5760, 0, torch.bfloat16)],
}
# experts, outputs, inputs, tokens an expert: the first projection of Granite, Qwen3-30B, gpt-oss-20b and V4-Flash
EXPERTS = {
    "toy": [(2, 32, 64, 2)],
    "cpu": [(32, 1024, 1024, 1), (32, 1024, 1024, 8), (32, 1024, 1024, 128)],
    "cuda": [
        (128, 1536, 2048, 8),
        (128, 1536, 2048, 1),
        (32, 5760, 2880, 8),
        (256, 4096, 4096, 4),
        (128, 1536, 2048, 32),
        (128, 1536, 2048, 512),
    ],
}
# tokens, outputs, inputs
FP8 = {"toy": [(16, 128, 128)], "cpu": [(512, 1024, 1024)], "cuda": [(16384, 4096, 4096)]}
SECONDS = 1.0


def torchao_quantize(x, dim):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    return MXTensor.to_mx(x.movedim(dim, -1).contiguous(), torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)


def torchao_fake_quantize(x, dim):
    return torchao_quantize(x, dim).dequantize(x.dtype).movedim(-1, dim)


def compiled(function, *arguments):
    import torchao  # noqa: F401  (inside torch.compile, a missing peer would not raise ImportError)

    run = partial(torch.compile(function, dynamic=False), *arguments)
    run.compiles = True
    return run


def race_rounding(report, device, rows, columns, dim, dtype):
    x = torch.randn(rows, columns, dtype=dtype, device=device)
    expected = fake_quantize(x, dim)

    def agrees(output):
        if hasattr(output, "qdata"):
            output = output.dequantize(dtype).movedim(-1, dim)
        return torch.equal(output.dequantize(dtype) if hasattr(output, "codes") else output, expected)

    def copy(out):
        out.copy_(x)

    for ours, theirs, written in [
        (fake_quantize, torchao_fake_quantize, x.nbytes),
        (quantize, torchao_quantize, quantize(x, dim).nbytes),
    ]:
        torch.compiler.reset()
        contenders = {
            "posttrain": partial(partial, ours, x, dim),
            "torchao, compiled": partial(compiled, theirs, x, dim),
            "torchao": partial(partial, theirs, x, dim),
            "device copy": partial(partial, copy, torch.empty_like(x)),
        }
        results = harness.race(contenders, device, agrees, SECONDS, rounds=15)
        moved = {id(result): x.nbytes + written for result in results.values()}
        moved[id(results["device copy"])] = 2 * x.nbytes
        copy_rate = 2 * x.nbytes / results["device copy"].seconds
        cells = {
            "share of copy bandwidth": lambda each, moved=moved, rate=copy_rate: moved[id(each)] / each.seconds / rate,
            "same values": lambda result: result.score,
        }
        report.race(f"{ours.__name__} {rows} x {columns} {dtype} along dim {dim}", results, **cells)


def grouped_mm(inputs, weight, offsets):
    return F.grouped_mm(inputs, weight.mT, offs=offsets)


def other_tilings(*problem):
    from posttrain_kernels import mxfp4_matmul

    def prepare(tiling):
        with patch.object(mxfp4_matmul, "_choose_tiling", lambda *_: tiling):
            return harness.in_cuda_graph(packed_grouped_linear, *problem)

    inputs, experts, _ = problem
    tokens = mxfp4_matmul._choose_tiling(len(inputs), *experts.shape[:2], inputs.dtype, inputs.device).tokens
    choices = itertools.product([(32, 2), (64, 2), (64, 4), (128, 4), (128, 8)], [128, 256, 512], [3, 4])
    tilings = [mxfp4_matmul.Tiling(tokens, rows, depth, warps, stages) for (rows, warps), depth, stages in choices]
    return {str(tiling): partial(prepare, tiling) for tiling in tilings}


def race_experts(report, device, experts, height, width, tokens, tune=False):
    weight = quantize(torch.randn(experts, height, width, dtype=torch.bfloat16, device=device))
    dense = weight.dequantize(torch.bfloat16)
    inputs = torch.randn(experts * tokens, width, dtype=torch.bfloat16, device=device)
    offsets = torch.arange(1, experts + 1, dtype=torch.int32, device=device) * tokens
    exact = inputs[-tokens:].double() @ dense[-1].double().T
    wrap = harness.in_cuda_graph if device.type == "cuda" else partial
    contenders = {
        "posttrain": partial(wrap, packed_grouped_linear, inputs, weight, offsets),
        "grouped_mm, bf16": partial(wrap, grouped_mm, inputs, dense, offsets),
    }
    if device.type == "cuda":
        contenders["posttrain, no graph"] = partial(partial, packed_grouped_linear, inputs, weight, offsets)
        contenders["grouped_mm, no graph"] = partial(partial, grouped_mm, inputs, dense, offsets)
        contenders |= other_tilings(inputs, weight, offsets) if tune else {}
    else:
        contenders["grouped_mm, fp32"] = partial(partial, grouped_mm, inputs.float(), dense.float(), offsets)
    results = harness.race(contenders, device, lambda out: relative_error(out[-tokens:], exact), SECONDS, rounds=25)
    memory = weight.nbytes / dense.nbytes
    title = f"{experts} experts of {height} x {width}, {tokens} tokens each (memory {memory:.3f} of bf16)"
    report.race(title, results, error=lambda result: result.score)


def race_fp8(report, device, tokens, height, width):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    inputs = torch.randn(tokens, width, dtype=dtype, device=device, requires_grad=True)
    master = torch.randn(height, width, device=device, requires_grad=True)
    grad = inputs.new_ones(tokens, height)

    def step(layer):
        return torch.autograd.grad(layer(inputs, master), (inputs, master), grad)

    layers = {"posttrain": fp8_linear, "fake_quantize, F.linear": lambda x, w: F.linear(x, fake_quantize(w).to(dtype))}
    results = harness.race({name: partial(partial, step, each) for name, each in layers.items()}, device, None, SECONDS)
    report.race(f"fp8_linear, forward and backward, {tokens} tokens, {height} x {width} {dtype}", results)


def main():
    parser = harness.parser(__doc__, toy=True)
    parser.add_argument("--only", nargs="+", choices=["rounding", "experts", "fp8"])
    parser.add_argument("--tune", action="store_true", help="on CUDA, also time other tilings of the packed product")
    options = parser.parse_args()
    device, report = options.device, harness.Report(options)
    parts = {
        "rounding": (race_rounding, ROUNDING),
        "experts": (partial(race_experts, tune=options.tune), EXPERTS),
        "fp8": (race_fp8, FP8),
    }
    for race, cases in (parts[name] for name in options.only or parts):
        for case in cases["toy" if options.toy else device.type][: 2 if options.quick else None]:
            torch.manual_seed(0)
            race(report, device, *case)


if __name__ == "__main__":
    main()
