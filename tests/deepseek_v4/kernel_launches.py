"""DeepSeek-V4's attention and unrounded indexer at their real sizes, for tests.kernels.compile_for_gpus."""

import torch

from posttrain.quant.indexer.scores import select_unrounded
from posttrain_kernels import listed_keys, sinkhorn


def launch_all():
    x, table = torch.zeros(2, 64, 512, dtype=torch.bfloat16), torch.zeros(512, 512, dtype=torch.bfloat16)
    lists = torch.arange(512, dtype=torch.int32), torch.tensor([0, 0]), torch.tensor([512, 512])
    both = torch.cat([x, x], 1)
    listed_keys.dots(both, table, lists, 512)
    listed_keys.mix(both[:, :64], table, lists)
    listed_keys.add_to_rows(table.float(), both, both, lists)
    matrices, divisors = torch.ones(4, 4, 256), torch.ones(39, 4, 256)
    sinkhorn.normalise(matrices, divisors, 1e-6)
    sinkhorn.pass_gradient(matrices, matrices, divisors)
    select_unrounded(x[None, :, :, :128], table[None, :, :128], torch.ones(1, 2, 64), 16, torch.tensor([[512, 512]]))
