"""Loads models and their descriptions: never a pickle, never remote code, and failures as one clear line."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from posttrain.models.checkpoint import Checkpoint
from posttrain.models.errors import explained


def load_config(checkpoint: Checkpoint) -> Any:
    with explained("a model", checkpoint.source):
        if not checkpoint.has("config.json"):
            raise ValueError("there is no config.json")
        return AutoConfig.from_pretrained(checkpoint.description, trust_remote_code=False)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with explained("a tokenizer", checkpoint.source):
        # Without its files, transformers makes up a tokenizer that holds only the special tokens.
        if not has_tokenizer(checkpoint):
            raise ValueError("there are no tokenizer files; save the tokenizer beside the model")
        return AutoTokenizer.from_pretrained(checkpoint.description, trust_remote_code=False)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.has, ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")))


def load_model(source: str | Path | Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """A causal language model from a folder or the hub, with dropout off. Every weight comes from the checkpoint."""
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    if checkpoint.adapter_config is not None or "://" in checkpoint.source:
        raise ValueError(f"cannot train {checkpoint.source}: give a full model, in a folder or on the hub")
    config = load_config(checkpoint)
    with explained("a model", checkpoint.source, RuntimeError):
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.description,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"the checkpoint lacks {min(report['missing_keys'])}")
    return model.to(device).eval()


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, where its config says."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if length and rope.get("rope_type") == "yarn":
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length
