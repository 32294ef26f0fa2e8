"""The auxiliary loss. A selection has no gradient, so the indexer learns by imitating the attention that it serves."""

import torch
from torch import Tensor

from posttrain.quant.mxfp4 import check_float


def attention_kl(scores: Tensor, attention: Tensor) -> Tensor:
    """KL(attention || softmax(scores)) along the last axis, in fp32 nats. Only `scores` gets a gradient.

    `attention` has the same shape: the weight that each key got, summed over heads. It is normalised here, over the
    keys whose score is not -inf. A query without such keys, or without weight on them, gives 0.
    """
    check_float("scores", scores)
    check_float("attention", attention)
    if not scores.ndim or scores.shape != attention.shape or scores.device != attention.device:
        raise ValueError(
            f"scores and attention must have one shape [..., keys] and one device, got {list(scores.shape)} on "
            f"{scores.device} and {list(attention.shape)} on {attention.device}"
        )
    hidden = scores == -torch.inf
    mass = attention.detach().float().masked_fill(hidden, 0)
    total = mass.sum(-1, keepdim=True)
    target = mass / total.masked_fill(total == 0, 1)
    # A finite stand-in keeps NaN out of the rows that are hidden altogether.
    log_probs = scores.float().masked_fill(hidden, torch.finfo(torch.float32).min).log_softmax(-1)
    return (torch.xlogy(target, target) - target * log_probs).sum(-1)
