"""Saves the student as the checkpoint that it came from, with the trained weights in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from posttrain.models.description import Description
from posttrain.quant import layouts
from posttrain.quant.shards import write_shards
from posttrain.training import source_files
from posttrain.training.adapter_export import save_adapter
from posttrain.training.config import TrainingConfig
from posttrain.training.inputs import Inputs
from posttrain.training.source_weights import SourceWeights
from posttrain.training.student import Student
from posttrain.training.world import World

# The most that the first rank gathers on its host before it writes a file. Only a single larger tensor exceeds it.
SHARD_BYTES = 2 << 30


def export_names(config: TrainingConfig) -> list[str]:
    """The folders that a finished run holds."""
    return ["model", *["model-mxfp4"] * config.qat, *["adapter"] * bool(config.lora_rank)]


def check_export(model: Any, inputs: Inputs[Any], config: TrainingConfig) -> None:
    """Refuse a student whose export would not load. `model` is on the meta device, with its adapters or quantizers."""
    layout = layouts.native_layout(inputs.student.config) if config.qat else "dense"
    weights = SourceWeights(model, inputs.student, torch.bfloat16, layout)
    if layout != "compressed-tensors":
        return
    names = model.state_dict().keys()
    for name in sorted(weights.quantized):
        if missing := layouts.fused_with(name, names) - weights.quantized:
            others = " and ".join(sorted(other.split(".")[-2] for other in missing))
            raise ValueError(
                f"qat_linears takes {name.removesuffix('.weight')} without {others}. Serving engines join these "
                "into one matrix, so quantize all of them or none"
            )


def export(
    name: str, folder: Path, student: Student, inputs: Inputs[Any], config: TrainingConfig, world: World
) -> None:
    """Write one of `export_names` into an empty folder. All ranks call it together."""
    dtype = getattr(torch, config.save_dtype) if config.save_dtype else student.dtype
    if name == "adapter":
        save_adapter(folder, student.peft_model, student.description, inputs.tokenizer, dtype, world)
        return
    layout = layouts.native_layout(student.description.config) if name == "model-mxfp4" else "dense"
    save_model(folder, student.model, student.description, inputs.tokenizer, inputs.end_ids, dtype, world, layout)


def save_model(
    folder: Path,
    model: Any,
    source: Description,
    tokenizer: Any,
    end_ids: int | Sequence[int],
    dtype: torch.dtype,
    world: World,
    layout: layouts.Layout = "dense",
) -> None:
    """With its adapters merged, and set to stop on `end_ids`. All ranks call it together, and the first writes."""
    weights = SourceWeights(model, source, dtype, layout)
    # The ranks meet only once each has taken part in every gather.
    with world.together(), weights.tensors() as tensors:
        if world.leads:
            write_shards(folder, tensors, SHARD_BYTES)
            source_files.copy_side_files(source, folder)
            source_files.save_tokenizer_if_changed(tokenizer, source, folder)
            source_files.write_generation_config(source, folder, end_ids)
            source_files.write_config(source, folder, model.config, dtype, weights.untied, weights.config_entries())
