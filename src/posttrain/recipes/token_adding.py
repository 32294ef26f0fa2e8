"""Prepares a model for DeepSeek-V4's chat format."""

from pathlib import Path

import torch

from posttrain.chat import add_special_tokens
from posttrain.models.description import describe_student
from posttrain.models.loading import load_model
from posttrain.training.export import save_model
from posttrain.training.files import publishing
from posttrain.training.world import World


def add_tokens(source: str | Path, out: Path) -> Path:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} is not empty; choose a new or empty folder")
    description, world = describe_student(source), World(0, 1, torch.device("cpu"))
    tokenizer, dtype = description.load_tokenizer(), description.config.dtype or torch.float32
    model = load_model(description, dtype, world.device)
    add_special_tokens(tokenizer, model)
    with publishing(out.absolute(), world) as partial:
        save_model(partial, model, description, tokenizer, tokenizer.eos_token_id, dtype, world)
    return out
