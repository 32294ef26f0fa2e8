"""DeepSeek-V4 in memory that grows in line with the tokens: packed, split over ranks, or decoding."""

from posttrain.models.deepseek_v4.model import (
    can_share_prefixes,
    extra_bytes,
    hidden_states,
    is_deepseek_v4,
    probe,
    selection_bytes,
)

__all__ = ["can_share_prefixes", "extra_bytes", "hidden_states", "is_deepseek_v4", "probe", "selection_bytes"]
