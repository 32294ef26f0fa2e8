"""The folder that a run writes: its metrics, and in the end its model."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig


class RunFolder:
    """Nothing is written until `create`, so a run that fails its checks leaves nothing in the way of the next."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise ValueError(f"{self.path} already exists and is not an empty folder; choose another output folder")

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "metrics.jsonl").touch(exist_ok=False)
        except OSError as error:
            raise ValueError(f"cannot write to {self.path}: {error.strerror}") from error

    def log(self, metrics: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def save_model(self, model: Any, tokenizer: Any, end_ids: Collection[int]) -> Path:
        """In Hugging Face format, set to stop on the tokens that it was trained to end with. It appears whole."""
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads contradictory sampling settings, but will not save them
            model.generation_config = GenerationConfig.from_model_config(model.config)
        model.generation_config.eos_token_id = sorted(end_ids) or None
        partial = self.path / "model.partial"
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        return partial.rename(self.path / "model")
