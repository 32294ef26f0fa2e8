"""Joins an adapter that was trained on top of another with that other, so that it loads on their common base."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from posttrain.internals import own_modules
from posttrain.models.architecture import source_model
from posttrain.models.loading.adapter import KEY_PREFIX, Merger, wrap
from posttrain.models.loading.checkpoint import Checkpoint
from posttrain.models.loading.meta_model import put, slot_of
from posttrain.models.loading.spec import ModelSpec
from posttrain.models.lora import import_peft


def stack_onto_source(folder: Path, source: ModelSpec) -> None:
    """Rewrites the adapter in `folder`, if `source` is an adapter too. Their ranks add up.

    It stays as it is where the sum is no LoRA update: after DoRA, or on a tensor that the first stores itself.
    """
    if source.adapter is None:
        return
    trained = Checkpoint(folder)
    first = Merger(source.adapter, source.weights.resized_from, source.config, with_towers=True)
    second = Merger(trained, None, source.config, with_towers=True)
    older = {name: layer for name, layer in first.layers.items() if hasattr(layer, "lora_A")}
    if first.settings.get("use_dora") or any(first.changes(name) and name not in older for name in second.layers):
        return
    terms = {
        name: [layers[name] for layers in (older, second.layers) if name in layers] for name in older | second.layers
    }
    rank = max(sum(layer.r["default"] for layer in layers) for layers in terms.values())
    parameters = [name for name, layers in terms.items() if hasattr(layers[-1], "parameter_name")]
    settings: dict[str, Any] = first.settings | {
        "target_modules": [name.removesuffix(".weight") for name in terms if name not in parameters],
        "target_parameters": parameters or None,
        **dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]),
        # One rank and a scaling of 1 everywhere, since serving engines read no patterns.
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": {},
        "alpha_pattern": {},
        "use_rslora": False,
        "lora_dropout": 0.0,
    }
    model = source_model(source.config, torch.float32)
    slots = {slot_of(model, name): layers for name, layers in terms.items()}
    wrapped = wrap(model, settings)
    for layer in model.modules():
        if hasattr(layer, "lora_A") and "base_layer" in own_modules(layer):
            layers = slots[layer.get_base_layer(), getattr(layer, "parameter_name", "weight")]
            for slot, factor in zip(_factor_slots(layer), _joined(layers, rank), strict=True):
                put(*slot, factor)

    state = import_peft().get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    state = {key: tensor.contiguous() for key, tensor in state.items() if ".lora_" in key}
    for key, tensor in source.adapter.load([key for key in first.names if ".lora_" not in key]).items():
        module, _, attribute = first.names[key].rpartition(".")
        if f"{module}.weight" in terms:  # a trained bias, of a layer that only the second adapter wraps
            module += ".base_layer"
        state[f"{KEY_PREFIX}{module}.{attribute}"] = tensor.clone()
    save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
    config = wrapped.active_peft_config
    config.init_lora_weights, config.inference_mode = True, True
    config.base_model_name_or_path = source.adapter.adapter_config["base_model_name_or_path"]
    config.revision = source.adapter.adapter_config.get("revision")
    config.save_pretrained(folder, auto_mapping_dict=trained.adapter_config.get("auto_mapping"))


def _factor_slots(layer: Any) -> list[tuple[nn.Module, str]]:
    if "default" in layer.lora_A:
        return [(layer.lora_A["default"], "weight"), (layer.lora_B["default"], "weight")]
    return [(layer.lora_embedding_A, "default"), (layer.lora_embedding_B, "default")]


@torch.no_grad()
def _joined(layers: Sequence[Any], rank: int) -> tuple[Tensor, Tensor]:
    """A is [experts * rank, in] and B [out, rank * experts], where a linear layer is one expert."""
    downs, ups = [], []
    for layer in layers:
        down, up = (getattr(*slot) for slot in _factor_slots(layer))
        downs.append(down.unflatten(0, (-1, layer.r["default"])))
        ups.append(up.unflatten(1, (layer.r["default"], -1)) * layer.scaling["default"])

    def side_by_side(factors: list[Tensor]) -> Tensor:
        joined = torch.cat(factors, 1)
        return torch.cat([joined, joined.new_zeros(len(joined), rank - joined.shape[1], *joined.shape[2:])], 1)

    return side_by_side(downs).flatten(0, 1), side_by_side(ups).flatten(1, 2)
