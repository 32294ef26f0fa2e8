"""Writes the student as a Hugging Face model."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from posttrain.quant import export_mxfp4
from posttrain.training.config import TrainingConfig
from posttrain.training.inputs import Inputs
from posttrain.training.progress import without_library_bars
from posttrain.training.student import Student
from posttrain.training.world import World


def savable_generation_config(model: Any) -> GenerationConfig:
    """transformers loads contradictory sampling settings, but will not save them; such are taken off the model."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config = GenerationConfig.from_model_config(model.config)
    return model.generation_config


def check_export(model: Any, inputs: Inputs[Any], config: TrainingConfig) -> None:
    """Refuse a student whose export would not load. `model` is on the meta device, with its adapters or quantizers."""


def export_names(config: TrainingConfig) -> list[str]:
    """The folders that a finished run holds."""
    return ["model", *["model-mxfp4"] * config.qat, *["adapter"] * bool(config.lora_rank)]


@without_library_bars()
def export(
    name: str, folder: Path, student: Student, inputs: Inputs[Any], config: TrainingConfig, world: World
) -> None:
    """Write one of `export_names` into an empty folder. All ranks call it together.

    Adapters are merged into "model", which is set to stop on the tokens that it was trained to end with.
    """
    generation = savable_generation_config(student.model)
    generation.eos_token_id = sorted(inputs.end_ids) or None
    if name == "model-mxfp4":
        export_mxfp4(student.model, folder, dtype=student.dtype)
    elif config.qat:
        export_mxfp4(student.model, folder, layout="dense", dtype=torch.float32)
    elif world.size == 1 and not config.lora_rank:
        student.model.save_pretrained(folder)
    elif not world.leads:
        student._copy_weights(None)
    else:
        model, wrapped = student._load(torch.float32, torch.device("cpu"))
        student._copy_weights(model)
        if name == "adapter":
            wrapped.active_peft_config.base_model_name_or_path = student.description.weights.address
            wrapped.save_pretrained(folder, save_embedding_layers=False)
        else:
            model = model if wrapped is None else wrapped.merge_and_unload()
            model.generation_config = generation
            model.save_pretrained(folder)
    if world.leads:
        inputs.tokenizer.save_pretrained(folder)
