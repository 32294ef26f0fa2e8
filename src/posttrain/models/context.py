"""How many tokens a model takes."""

from typing import Any


def context_length(config: Any) -> int | None:
    """The most tokens in one sample, or None if the config states no limit."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        # Past this point LongRoPE changes the frequencies of every token in the batch, the cached ones excepted.
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return each["original_max_position_embeddings"]
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not limit or limit < 0:
        return None
    if rope.get("rope_type") == "yarn":  # often switched on without raising the stated limit
        return max(limit, int(rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)))
    return limit
