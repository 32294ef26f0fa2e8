"""The step that all attention in torch shares: from queries and a block of keys to outputs and their weights."""

from typing import NamedTuple

import torch
from torch import Tensor

# Finite, so that a page with nothing to see gets no weight instead of NaN.
HIDDEN = -1e30


class Scoring(NamedTuple):
    """What one layer does to its scores. `sinks` [heads] are extra logits that take weight and give nothing."""

    scale: float
    window: int | None
    softcap: float | None = None
    sinks: Tensor | None = None


def in_sight(behind: Tensor, window: int | None) -> Tensor:
    """Whether a query sees the keys that are so many positions behind it."""
    return (behind >= 0) & (behind < window) if window else behind >= 0


def as_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN).float()


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Outputs [B, H, Q, size] and log-sum-exps [B, H, Q], without sinks. `bias` is the same for all H."""
    if query.is_cpu and scoring.softcap is None and keys.shape == values.shape:
        return torch._scaled_dot_product_flash_attention_for_cpu(
            query, keys, values, attn_mask=bias, scale=scoring.scale
        )
    # One product for each head reads the keys where they lie; one for all would copy them.
    scores = torch.stack([q @ k.mT for q, k in zip(query.unbind(1), keys.unbind(1), strict=True)], 1)
    scores = scores.float().mul_(scoring.scale)
    if scoring.softcap is not None:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    weights = scores.add_(bias).softmax(-1).to(values.dtype)
    outputs = torch.stack([w @ v for w, v in zip(weights.unbind(1), values.unbind(1), strict=True)], 1)
    return outputs, scores.logsumexp(-1)
