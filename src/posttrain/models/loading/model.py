"""Loads a whole model one weight group at a time, so that it can be sharded as it arrives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from posttrain.models.architecture import source_model
from posttrain.models.loading.adapter import Merger, adapts_towers
from posttrain.models.loading.checkpoint import explained
from posttrain.models.loading.meta_model import MetaModel, WeightGroup, placeholder, put, slot_of
from posttrain.models.loading.rules import dense_rules
from posttrain.models.loading.spec import ModelSpec


def load_model(
    spec: ModelSpec,
    dtype: torch.dtype,
    device: torch.device,
    *,
    prepare: Callable[[Any], None] = lambda model: None,
    on_layer: Callable[[nn.Module], None] = lambda layer: None,
    regroup: Callable[[MetaModel], None] = lambda meta_model: None,
) -> Any:
    """A frozen causal language model in eval mode. An adapter is merged into it.

    `prepare` sees the model before it has weights, and `on_layer` sees each decoder layer as soon as it has them.
    Before both, `regroup` may change what is read for the layers.
    """
    meta_model, merger = _without_weights(spec, dtype, device)
    regroup(meta_model)
    model, layers = meta_model.model, dict(zip(meta_model.layers, meta_model.layer_modules, strict=True))
    prepare(model)
    shared: dict[object, list[Tensor]] = {}
    for group in meta_model.groups:
        with explained("a model", spec.source):
            tensors = shared.get(group.key) or group.build(
                group.checkpoint.read(group.sources)[0].to(device), own_memory=True
            )
        meta_model.attach(group, tensors if merger is None else map(merger.merged, group.templates, tensors))
        if group in layers:
            on_layer(layers[group])
        else:
            shared[group.key] = tensors
    _tie(model)
    with explained("a generation config", spec.source):
        found = (source.read_json("generation_config.json") for source in spec.checkpoints)
        if settings := next(filter(None, found), None):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model.eval()


def open_model(
    spec: ModelSpec, dtype: torch.dtype, prepare: Callable[[Any], None]
) -> tuple[Any, Callable[[str], Tensor]]:
    """As `load_model` on the host, but with weights that take no memory, and a function that reads one by its name."""
    host = torch.device("cpu")
    meta_model, merger = _without_weights(spec, dtype, host)
    model, groups = meta_model.model, dict[str, WeightGroup]()
    for group in meta_model.groups:
        for rule in group.rules:
            templates = {name: group.templates[name] for name in rule.targets}
            groups |= dict.fromkeys(rule.targets, WeightGroup(spec.weights, [rule], templates))

    def read(name: str) -> Tensor:
        group = groups[name]
        with explained("a model", spec.source):
            tensors = group.build(spec.weights.read(group.sources)[0], own_memory=True)
        tensor = tensors[list(group.templates).index(name)]
        return tensor if merger is None else merger.merged(name, tensor)

    tied = {name: slot_of(model, name) for pair in model.all_tied_weights_keys.items() for name in pair}
    prepare(model)
    for name, slot in tied.items():  # their values say whether they are tied
        put(*slot, read(name))
    _tie(model)
    for slot in tied.values():
        getattr(*slot).data = placeholder(getattr(*slot), host)
    return model.eval(), read


def _without_weights(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> tuple[MetaModel, Merger | None]:
    meta_model = MetaModel(spec.weights, spec.config, dtype, device)
    merger = None if spec.adapter is None else Merger(spec.adapter, spec.weights.resized_from, spec.config)
    read_untrained(spec, [])  # an adapter that does not fit the towers fails now, not when the result is saved
    meta_model.finish()
    return meta_model, merger


def read_untrained(spec: ModelSpec, keys: Sequence[str]) -> dict[str, Tensor]:
    """Stored tensors that are not the text model's, such as a vision tower's, with any adapter merged into them."""
    tensors = spec.weights.load(keys)
    if spec.adapter is None or not adapts_towers(spec.adapter, spec.config):
        return tensors
    merger = Merger(spec.adapter, spec.weights.resized_from, spec.config, with_towers=True)
    for rule in dense_rules(source_model(spec.config, torch.float32), spec.weights.meta_tensors()):
        if not tensors.keys().isdisjoint(rule.sources) and any(map(merger.changes, rule.targets)):
            built = rule.build(list(spec.weights.load(rule.sources).values()))
            merged = rule.invert(list(map(merger.merged, rule.targets, built)))
            tensors |= {key: tensor for key, tensor in zip(rule.sources, merged, strict=True) if key in tensors}
    return tensors


def _tie(model: Any) -> None:
    """Weights that the config ties become one Parameter, unless the checkpoint holds two that differ."""
    for name, original in model.all_tied_weights_keys.items():
        (owner, attribute), parameter = slot_of(model, name), model.get_parameter(original)
        owner = getattr(owner, "base_layer", owner)
        tied = getattr(owner, attribute)
        if tied.data_ptr() == parameter.data_ptr() or torch.equal(tied, parameter):
            setattr(owner, attribute, parameter)
