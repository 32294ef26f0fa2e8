"""Loads a whole model part by part, so that it can be sharded as it arrives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from posttrain.models.adapter import Merger, adapts_towers
from posttrain.models.architecture import source_model
from posttrain.models.checkpoint import explained
from posttrain.models.description import Description
from posttrain.models.skeleton import Skeleton
from posttrain.models.weight_rules import dense_rules


def load_model(
    description: Description,
    dtype: torch.dtype,
    device: torch.device,
    *,
    prepare: Callable[[Any], None] = lambda model: None,
    on_layer: Callable[[nn.Module], None] = lambda layer: None,
) -> Any:
    """A frozen causal language model in eval mode. An adapter is merged into it.

    `prepare` sees the model before it has weights, and `on_layer` sees each decoder layer as soon as it has them.
    """
    checkpoint = description.weights
    skeleton = Skeleton(checkpoint, description.config, dtype, device)
    merger = (
        None
        if description.adapter is None
        else Merger(description.adapter, checkpoint.resized_from, description.config)
    )
    read_untrained(description, [])  # an adapter that does not fit the towers fails now, not when the result is saved
    skeleton.finish()
    model, layers = skeleton.model, dict(zip(skeleton.layers, skeleton.layer_modules, strict=True))
    prepare(model)
    shared: dict[object, list[Tensor]] = {}
    for part in skeleton.parts:
        with explained("a model", description.source):
            tensors = shared.get(part.key) or part.build(checkpoint.read(part.sources)[0].to(device), own_memory=True)
        skeleton.attach(part, tensors if merger is None else map(merger.merged, part.templates, tensors))
        if part in layers:
            on_layer(layers[part])
        else:
            shared[part.key] = tensors
    _tie(model)
    with explained("a generation config", description.source):
        found = (source.read_json("generation_config.json") for source in description.checkpoints)
        if settings := next(filter(None, found), None):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model.eval()


def read_untrained(description: Description, keys: Sequence[str]) -> dict[str, Tensor]:
    """Stored tensors that are not the text model's, such as a vision tower's, with any adapter merged into them."""
    tensors = description.weights.load(keys)
    if description.adapter is None or not adapts_towers(description.adapter, description.config):
        return tensors
    merger = Merger(description.adapter, description.weights.resized_from, description.config, with_towers=True)
    for rule in dense_rules(source_model(description.config, torch.float32), description.weights.meta_tensors()):
        if not tensors.keys().isdisjoint(rule.sources) and any(map(merger.changes, rule.targets)):
            built = rule.build(list(description.weights.load(rule.sources).values()))
            merged = rule.invert(list(map(merger.merged, rule.targets, built)))
            tensors |= {key: tensor for key, tensor in zip(rule.sources, merged, strict=True) if key in tensors}
    return tensors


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
