"""Whole training runs. Importing this loads no torch; calling a recipe does."""

from pathlib import Path

from posttrain.recipes.distill_config import DistillConfig

__all__ = ["DistillConfig", "distill"]


def distill(config: DistillConfig) -> Path:
    """Merge teachers into a student by on-policy distillation. Returns the folder of the trained model."""
    from posttrain.recipes.distill_loop import run

    return run(config)
