"""Loads an MXFP4 checkpoint whole, with its quantized weights still packed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from posttrain.models.description import Description
from posttrain.models.errors import explained
from posttrain.models.skeleton import Skeleton


def load_mxfp4(
    source: str | Path | Description, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu"
) -> Any:
    """A frozen causal language model from a folder, the hub or an fsspec URL. Unquantized weights take `dtype`."""
    description = source if isinstance(source, Description) else Description(source)
    checkpoint, config, device = description.weights, description.config, torch.device(device)
    if description.adapter is not None:
        raise ValueError(f"{description.source} is an adapter; merge it into its base and export that")
    if getattr(config, "quantization_config", None) is None:
        raise ValueError(f"{checkpoint.source} is not an MXFP4 checkpoint; load it as usual and call pack_model")
    skeleton = Skeleton(checkpoint, config, dtype, device)
    skeleton.finish()
    model = skeleton.model
    built: dict[object, list[Tensor]] = {}
    with explained("a model", checkpoint.source):
        for part in skeleton.parts:
            if part.key not in built:
                built[part.key] = part.build(checkpoint.read(part.sources)[0].to(device))
            skeleton.attach(part, built[part.key])
        if checkpoint.has("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(checkpoint.local_files)
    _tie(model, skeleton)
    return model


def _tie(model: Any, skeleton: Skeleton) -> None:
    """Weights that came from the same stored tensor become one Parameter, as in the model that was exported."""
    sources = {name: rule.sources for part in skeleton.parts for rule in part.rules for name in rule.targets}
    for name, original in model.all_tied_weights_keys.items():
        if sources.get(name, ()) == sources.get(original):
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter(original))
