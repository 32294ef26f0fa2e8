"""The forward pass of fused experts, around whichever product multiplies by their weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from posttrain.quant.selection import weight_names

# (the weight's name, inputs [M, in] sorted by expert, the row at which each expert ends [E], bias [E, out]) -> [M, out]
GroupedProduct = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]


def run_experts(
    experts: Any, count: int, product: GroupedProduct, hidden: Tensor, chosen: Tensor, routing_weights: Tensor
) -> Tensor:
    """[N, H] from `hidden` [N, H] and each token's `chosen` experts and `routing_weights` [N, k].

    `experts` supplies the biases and the architecture's own activation. Nothing here waits for the device.
    """
    tokens, per_token = chosen.shape
    expert_ids, order = chosen.flatten().sort(stable=True)
    every = torch.arange(count, device=chosen.device, dtype=expert_ids.dtype)
    ends = torch.searchsorted(expert_ids, every, right=True, out_int32=True)

    up, down = weight_names(experts)
    up_bias, down_bias = (getattr(experts, f"{name}_bias") if experts.has_bias else None for name in (up, down))
    rows = product(up, hidden[order // per_token], ends, up_bias)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = product(down, rows, ends, down_bias)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, expert_ids)

    # A sum over each token's own rows is deterministic, which index_add_ on CUDA is not.
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, per_token, rows.shape[1])
    return (rows * routing_weights.unsqueeze(-1)).sum(1).to(hidden.dtype)
