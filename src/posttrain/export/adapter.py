"""Saves the student's LoRA adapters as peft does, for the class of the checkpoint that they were trained on."""

import re
from copy import copy
from pathlib import Path
from typing import Any

import torch

from posttrain.export.weights import SourceClass
from posttrain.models.architecture import plain_name
from posttrain.models.loading.adapter_stacking import stack_onto_source
from posttrain.models.loading.spec import ModelSpec
from posttrain.quant.shards import write_tensors
from posttrain.quant.weights import Dense

# The adapted module's name in a key. peft nests one wrapper in another for each further weight of the same experts.
_MODULE = re.compile(r"(?<=^base_model\.model\.).+?(?=(\.base_layer)*\.lora_)")


def save_adapter(
    folder: Path, peft_model: Any, source: ModelSpec, tokenizer: Any, dtype: torch.dtype, is_main: bool
) -> None:
    """All ranks call it together, and the main one writes."""
    from peft import get_peft_model_state_dict

    state = {}
    for name, tensor in peft_model.state_dict(keep_vars=True).items():
        if ".lora_" in name:
            values = Dense(tensor, dtype).read()
            if is_main:
                state[name] = values.to("cpu", memory_format=torch.contiguous_format)
    if is_main:
        base = SourceClass(source, dtype)
        state = get_peft_model_state_dict(peft_model, state, save_embedding_layers=False)
        state = {_MODULE.sub(lambda module: base.name(module[0]), key): values for key, values in state.items()}
        write_tensors(folder / "adapter_model.safetensors", state)
        kind = {"base_model_class": type(base.model).__name__, "parent_library": type(base.model).__module__}
        _config(peft_model, source, base).save_pretrained(folder, auto_mapping_dict=kind)
        tokenizer.save_pretrained(folder)
        stack_onto_source(folder, source)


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
    return config
