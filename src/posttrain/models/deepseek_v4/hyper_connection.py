"""DeepSeek-V4's hyper-connections, with all of Sinkhorn's rounds as one operation.

transformers takes 120 operations for them, twice in a layer, and keeps every round's matrices. That is most of a
decoding step's launches, and in a narrow model much of a layer's time and memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from posttrain.backend import use_triton
from posttrain.models.deepseek_v4.attend import has_values


def hyper_connection(module: Any, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As the module's own forward: the gates of a block's output, the streams' mixing matrices, the block's input."""
    count, eps = module.hc_mult, module.hc_eps
    logits = torch.nn.functional.linear(module.input_norm(streams.flatten(2).float()), module.fn.float())
    sizes = [count, count, count * count]
    parts = zip(logits.split(sizes, 2), module.scale, module.base.split(sizes), strict=True)
    before, after, mixing = (part * scale + base for part, scale, base in parts)
    matrices = mixing.flatten(0, 1).T.unflatten(0, (count, count)).contiguous().softmax(1) + eps
    matrices = _Sinkhorn.apply(matrices, 2 * max(1, module.hc_sinkhorn_iters) - 1, eps)
    collapsed = ((before.sigmoid() + eps).unsqueeze(3) * streams).sum(2).to(streams.dtype)
    return 2 * after.sigmoid(), matrices.permute(2, 0, 1).contiguous().unflatten(0, streams.shape[:2]), collapsed


class _Sinkhorn(torch.autograd.Function):
    """Normalises the columns and the rows of [n, n, tokens] in turn. Tokens come last, so that sums are vectorised.

    Only the divisors are kept. The backward pass multiplies by them to get each earlier matrix back.
    """

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, steps: int, eps: float) -> Tensor:
        out = matrices.to(torch.promote_types(matrices.dtype, torch.float32), copy=True)
        divisors = out.new_empty((steps, *out.shape[1:]))
        if has_values(out) and use_triton(out.device):
            from posttrain_kernels import sinkhorn

            sinkhorn.normalise(out, divisors, eps)
        elif has_values(out):
            for step, divisor in enumerate(divisors):
                out /= torch.sum(out, step % 2, out=divisor).add_(eps).unsqueeze(step % 2)
        ctx.save_for_backward(out, divisors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (out, divisors), grad = ctx.saved_tensors, grad.clone(memory_format=torch.contiguous_format)
        if has_values(out) and use_triton(out.device):
            from posttrain_kernels import sinkhorn

            sinkhorn.pass_gradient(grad, out, divisors)
        elif has_values(out):
            for step in reversed(range(len(divisors))):
                divisor = divisors[step].unsqueeze(step % 2)
                grad.sub_((grad * out).sum(step % 2, keepdim=True)).div_(divisor)
                out = out * divisor
        return grad, None, None
