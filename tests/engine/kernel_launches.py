"""Calls that reach every branch of the decoding kernel, for tests.kernels.compile_for_gpus."""

import torch

from posttrain_kernels.decode import paged_attention


def launch_all():
    index = torch.zeros(1, dtype=torch.long)
    for dtype, key_size, value_size, options in [
        (torch.bfloat16, 128, 128, {}),
        (torch.bfloat16, 256, 256, {"window": 512, "softcap": 50.0, "sinks": torch.zeros(8)}),
        (torch.float16, 192, 128, {}),
        (torch.float32, 64, 64, {}),
    ]:
        shapes = (1, 8, key_size), (64, 2, key_size), (64, 2, value_size)
        states = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        paged_attention(*states, index[None], index, index, 64, scale=0.1, **options)
