"""Loads a whole model part by part, so that it can be sharded as it arrives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from posttrain.models.description import Description
from posttrain.models.errors import explained
from posttrain.models.skeleton import Skeleton


def load_model(
    description: Description,
    dtype: torch.dtype,
    device: torch.device,
    *,
    prepare: Callable[[Any], None] = lambda model: None,
    on_layer: Callable[[nn.Module], None] = lambda layer: None,
) -> Any:
    """A frozen causal language model in eval mode. Weights stored in MXFP4 stay packed.

    `prepare` sees the model before it has weights, and `on_layer` sees each decoder layer as soon as it has them.
    """
    if description.adapter is not None:
        raise ValueError(f"{description.source} is an adapter; merge it into its base first")
    checkpoint = description.weights
    skeleton = Skeleton(checkpoint, description.config, dtype, device)
    skeleton.finish()
    model, layers = skeleton.model, dict(zip(skeleton.layers, skeleton.layer_modules, strict=True))
    prepare(model)
    shared: dict[object, list[Tensor]] = {}
    for part in skeleton.parts:
        with explained("a model", description.source):
            tensors = shared.get(part.key) or part.build(checkpoint.read(part.sources)[0].to(device), own_memory=True)
        skeleton.attach(part, tensors)
        if part in layers:
            on_layer(layers[part])
        else:
            shared[part.key] = tensors
    _tie(model)
    with explained("a generation config", description.source):
        if settings := checkpoint.read_json("generation_config.json"):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model.eval()


def _tie(model: Any) -> None:
    """Weights that the config ties become one Parameter, unless the checkpoint holds two that differ."""
    for name, original in model.all_tied_weights_keys.items():
        module, _, attribute = name.rpartition(".")
        owner, parameter = model.get_submodule(module), model.get_parameter(original)
        owner = getattr(owner, "base_layer", owner)
        if getattr(owner, attribute).data_ptr() == parameter.data_ptr() or torch.equal(
            getattr(owner, attribute), parameter
        ):
            setattr(owner, attribute, parameter)
