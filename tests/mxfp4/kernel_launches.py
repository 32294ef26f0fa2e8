"""Calls that reach every branch of the MXFP4 and FP8 kernels, for tests.kernels.compile_for_gpus."""

from unittest.mock import patch

import torch
import triton

from posttrain.quant.fp8.linear import fp8_grouped_linear, fp8_linear
from posttrain.quant.matmul import packed_grouped_linear, packed_linear
from posttrain.quant.mxfp4 import MXFP4Tensor, fake_quantize, quantize
from posttrain_kernels import fp8_matmul, mxfp4_matmul


def packed(*shape):
    return MXFP4Tensor(*(torch.empty(*shape[:-1], shape[-1] // per, dtype=torch.uint8) for per in (2, 32)))


def launch_all():
    x = torch.zeros(128, 1024, dtype=torch.bfloat16)
    fake_quantize(x)
    fake_quantize(x.float(), 0, "even")
    quantize(x.half(), 0, "floor").dequantize(torch.float16)

    capability = triton.runtime.driver.active.get_current_target().arch
    with patch.object(fp8_matmul, "is_supported", lambda _: capability >= 89):
        fp8_linear(x.clone().requires_grad_(), x.clone().requires_grad_()).sum().backward()
        fp8_grouped_linear(x, x.view(4, 32, -1), torch.arange(32, 129, 32, dtype=torch.int32), "rceil")

    # One call for each tiling. A width of 2880 is gpt-oss's, which leaves rows of scales unaligned.
    experts, offsets = packed(32, 512, 2880), torch.zeros(32, dtype=torch.int32)
    with patch.object(mxfp4_matmul, "has_tensor_memory", lambda _: capability == 100):
        packed_grouped_linear(x.new_empty(128, 2880), experts, offsets, x.new_empty(32, 512))
        packed_grouped_linear(x.new_empty(4096, 2880), experts, offsets)
        packed_linear(x[:1], packed(512, 1024))
        packed_linear(x[:40].half(), packed(512, 1024))
        packed_linear(x.float(), packed(512, 1024))
