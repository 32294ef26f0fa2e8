"""Loads an MXFP4 checkpoint whole, with its quantized weights still packed."""

from pathlib import Path
from typing import Any

import torch

from posttrain.models.loading.model import load_model
from posttrain.models.loading.spec import ModelSpec


def load_mxfp4(source: str | Path, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu") -> Any:
    """A frozen causal language model from a folder, the hub or an fsspec URL. Unquantized weights take `dtype`."""
    spec = ModelSpec(source)
    if getattr(spec.config, "mxfp4_layout", None) is None:
        raise ValueError(f"{source} is not an MXFP4 checkpoint; load it as usual and call pack_model")
    return load_model(spec, dtype, torch.device(device))
