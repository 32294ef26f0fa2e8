"""Prepares a model for DeepSeek-V4's chat format."""

from pathlib import Path

import torch

from posttrain.chat import add_special_tokens
from posttrain.models.description import describe_student
from posttrain.models.loading import load_model
from posttrain.training.export import savable_generation_config
from posttrain.training.files import publishing
from posttrain.training.progress import without_library_bars
from posttrain.training.world import World


@without_library_bars()
def add_tokens(source: str | Path, out: Path) -> Path:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} is not empty; choose a new or empty folder")
    description, host = describe_student(source), torch.device("cpu")
    tokenizer = description.load_tokenizer()
    model = load_model(description, description.config.dtype or torch.float32, host)
    savable_generation_config(model)
    add_special_tokens(tokenizer, model)
    with publishing(out.absolute(), World(0, 1, host)) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
    return out
