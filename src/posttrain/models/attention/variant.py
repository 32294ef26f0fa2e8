"""What one layer's attention computes. Training and decoding both read it from the model's own call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from posttrain.internals import attention_implementation

# The keywords of a call to transformers' attention interface that a `Variant` holds.
VARIANT_KEYWORDS = {"scaling", "sliding_window", "softcap", "s_aux", "dropout"}


class Variant(NamedTuple):
    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax and has no value
    dropout: float = 0.0

    @classmethod
    def of_call(cls, query: Tensor, window: int | None, keywords: Mapping[str, Any]) -> "Variant":
        """The window is given, since many models state theirs only in the mask."""
        scale = query.shape[-1] ** -0.5 if keywords.get("scaling") is None else keywords["scaling"]
        return cls(scale, window, keywords.get("softcap"), keywords.get("s_aux"), keywords.get("dropout", 0.0))

    @property
    def needs_scores(self) -> bool:
        """Whether they must be written out, because SDPA cannot compute this variant."""
        return self.softcap is not None or self.sinks is not None

    def scores(self, dots: Tensor) -> Tensor:
        """In at least fp32, from the dot products of queries and keys."""
        scores = dots.to(torch.promote_types(dots.dtype, torch.float32)) * self.scale
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, variant: Variant) -> Tensor:
    """All are [batch, heads, tokens, D], and keys may have fewer heads. `bias` hides keys, the window's included.

    Without one, attention is causal from the first position. A variant that `needs_scores` must have one.
    """
    groups = query.shape[1] // key.shape[1]
    if not variant.needs_scores:
        if query.is_cuda and groups > 1:
            # Of the fused kernels only flash takes grouped heads, and the unfused one would keep all the scores.
            key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
        return scaled_dot_product_attention(
            query, key, value, bias, variant.dropout, is_causal=bias is None, scale=variant.scale, enable_gqa=groups > 1
        )
    assert bias is not None
    # The heads that share a key head go in as further queries, so that no key is repeated.
    stacked = *key.shape[:2], groups * query.shape[2], -1
    scores = variant.scores(query.reshape(stacked) @ key.mT).view(*query.shape[:3], -1) + bias
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = torch.dropout(scores.softmax(-1)[..., : key.shape[2]].to(value.dtype), variant.dropout, train=True)
    return (weights.reshape(stacked) @ value).view(*query.shape[:3], -1)


def has_only_variants(config: Any) -> bool:
    """Whether each layer is full or sliding attention. Recurrent, compressed and chunked layers are neither."""
    return set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


def has_softcap(config: Any) -> bool:
    return bool(getattr(config, "attn_logit_softcapping", None))


def exact_implementation(config: Any) -> str:
    """The config's attention implementation, or eager where that is SDPA and would silently drop a softcap."""
    own = attention_implementation(config)
    return "eager" if has_softcap(config) and own.endswith("sdpa") else own
