"""Whole training runs. Importing this loads no torch; calling a recipe does."""

from pathlib import Path

from posttrain.recipes.distill_config import DistillConfig
from posttrain.training.errors import Stopped

__all__ = ["DistillConfig", "Stopped", "demo", "distill", "estimate_memory"]


def distill(config: DistillConfig) -> Path:
    """Merge teachers into a student by on-policy distillation, or go on doing so. Returns the model's folder.

    After SIGTERM it saves its progress and raises `Stopped`.
    """
    from posttrain.recipes import distill_loop

    return distill_loop.distill(config)


def estimate_memory(config: DistillConfig) -> dict[str, float]:
    """Check a run's inputs without loading weights or writing anything. Returns GiB per rank, by use."""
    from posttrain.recipes import distill_sizing

    return distill_sizing.estimate_memory(config)


def demo(out: str | Path, seed: int = 0) -> dict[str, dict[str, float]]:
    """Train three tiny specialists and merge them, offline. Returns held-out accuracy by model and task."""
    from posttrain.recipes import demo_run

    return demo_run.demo(Path(out), seed)
