"""What one layer's attention computes. Training and decoding both read it from the model's own call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


def has_only_variants(config: Any) -> bool:
    """Whether each layer is full or sliding attention. Recurrent, compressed and chunked layers are neither."""
    return set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


def has_softcap(config: Any) -> bool:
    return bool(getattr(config, "attn_logit_softcapping", None))


def exact_implementation(config: Any) -> str:
    """The config's attention implementation, or eager where that is SDPA and would silently drop a softcap."""
    own = attention_implementation(config)
    return "eager" if has_softcap(config) and own.endswith("sdpa") else own
