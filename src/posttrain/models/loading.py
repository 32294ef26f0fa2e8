"""Loads a model to train: never from a pickle, never with remote code."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from posttrain.models.description import Description
from posttrain.models.errors import explained


def load_model(description: Description, dtype: torch.dtype, device: torch.device) -> Any:
    """A causal language model with dropout off. Every weight comes from the checkpoint."""
    with explained("a model to train", description.source, RuntimeError):
        if description.adapter is not None:
            raise ValueError("it is an adapter; merge it into its base first")
        if "://" in description.source:
            raise ValueError("copy it to a folder first")
        if getattr(description.config, "quantization_config", None):
            raise ValueError("its weights are quantized")
        model, report = AutoModelForCausalLM.from_pretrained(
            description.weights.local_files,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise ValueError(f"the checkpoint lacks {min(report['missing_keys'])}")
    return model.to(device).eval()
