"""Saves the student's LoRA adapters as peft does, for the class of the checkpoint that they were trained on."""

import re
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.export.weights import SourceClass
from posttrain.internals import own_modules
from posttrain.models.architecture import plain_name, source_model
from posttrain.models.loading.adapter import KEY_PREFIX, Merger, wrap
from posttrain.models.loading.checkpoint import Checkpoint
from posttrain.models.loading.meta_model import put, slot_of
from posttrain.models.loading.spec import ModelSpec
from posttrain.models.lora import import_peft
from posttrain.quant.shards import write_tensors
from posttrain.quant.weights import Dense

# The adapted module's name in a key. peft nests one wrapper in another for each further weight of the same experts.
_MODULE = re.compile(r"(?<=^base_model\.model\.).+?(?=(\.base_layer)*\.lora_)")


def save_adapter(
    folder: Path, peft_model: Any, source: ModelSpec, tokenizer: Any, dtype: torch.dtype, is_main: bool
) -> None:
    """All ranks call it together, and the main one writes."""
    state = {}
    for name, tensor in peft_model.state_dict(keep_vars=True).items():
        if ".lora_" in name:
            values = Dense(tensor, dtype).read()
            if is_main:
                state[name] = values.to("cpu", memory_format=torch.contiguous_format)
    if is_main:
        base = SourceClass(source, dtype)
        state = import_peft().get_peft_model_state_dict(peft_model, state, save_embedding_layers=False)
        state = {_MODULE.sub(lambda module: base.name(module[0]), key): values for key, values in state.items()}
        write_tensors(folder / "adapter_model.safetensors", state)
        kind = {"base_model_class": type(base.model).__name__, "parent_library": type(base.model).__module__}
        _config(peft_model, source, base).save_pretrained(folder, auto_mapping_dict=kind)
        tokenizer.save_pretrained(folder)
        if source.adapter is not None:
            _stack(folder, source, source.adapter)


def _config(peft_model: Any, source: ModelSpec, base: SourceClass) -> Any:
    config, checkpoint = copy(peft_model.active_peft_config), source.checkpoints[0]
    config.inference_mode = True
    if checkpoint.hub_options.keys() == {"revision"}:
        config.base_model_name_or_path, config.revision = checkpoint.local_files, checkpoint.hub_options["revision"]
    else:
        config.base_model_name_or_path = checkpoint.address
    tuner = peft_model.base_model
    if type(tuner.model) is not type(base.model):
        # peft matches the ends of names, so these fit the wrapper and its text side alike, and perhaps its towers too.
        config.target_modules = set(map(plain_name, tuner.targeted_module_names))
        config.target_parameters = sorted(map(plain_name, tuner.targeted_parameter_names)) or None
        endings = tuple(f".{target}" for target in config.target_modules)
        matched = {name for name, _ in base.model.named_modules() if name.endswith(endings)}
        config.exclude_modules = matched - set(map(base.name, tuner.targeted_module_names)) or None
    for name, value in vars(config).items():
        if isinstance(value, set):  # or each process would write another file
            setattr(config, name, sorted(value))
    return config


def _stack(folder: Path, source: ModelSpec, earlier: Checkpoint) -> None:
    """Joins the adapter in `folder` with the one that it was trained on, so that it loads on their common base.

    Their ranks add up. It stays as it is where the sum is no LoRA update: after DoRA, or on a tensor that the first
    stores itself.
    """
    trained = Checkpoint(folder)
    first = Merger(earlier, source.weights.resized_from, source.config, with_towers=True)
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
    for key, tensor in earlier.load([key for key in first.names if ".lora_" not in key]).items():
        module, _, attribute = first.names[key].rpartition(".")
        if f"{module}.weight" in terms:  # a trained bias, of a layer that only the second adapter wraps
            module += ".base_layer"
        state[f"{KEY_PREFIX}{module}.{attribute}"] = tensor.clone()
    write_tensors(folder / "adapter_model.safetensors", state)
    config = wrapped.active_peft_config
    config.init_lora_weights, config.inference_mode = True, True
    config.base_model_name_or_path = earlier.adapter_config["base_model_name_or_path"]
    config.revision = earlier.adapter_config.get("revision")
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
