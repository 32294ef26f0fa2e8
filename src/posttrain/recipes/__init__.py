"""Whole training runs. Importing this loads no torch; calling a recipe does."""

from pathlib import Path

from posttrain.recipes.distill_config import DistillConfig
from posttrain.recipes.grpo_config import GRPOConfig
from posttrain.recipes.sft_config import SFTConfig
from posttrain.training.errors import Stopped

__all__ = [
    "DistillConfig",
    "GRPOConfig",
    "SFTConfig",
    "Stopped",
    "add_tokens",
    "demo",
    "distill",
    "estimate_memory",
    "grpo",
    "sft",
]


def distill(config: DistillConfig) -> Path:
    """Merge teachers into a student by on-policy distillation, or go on doing so. Returns the model's folder.

    After SIGTERM it saves its progress and raises `Stopped`.
    """
    from posttrain.recipes import distill_loop

    return distill_loop.distill(config)


def sft(config: SFTConfig) -> Path:
    """Fine-tune a model on the assistant's turns of conversations. It returns, stops and goes on as `distill` does."""
    from posttrain.recipes import sft_loop

    return sft_loop.sft(config)


def grpo(config: GRPOConfig) -> Path:
    """Train a model on rewards. It returns, stops and goes on as `distill` does."""
    from posttrain.recipes import grpo_loop

    return grpo_loop.grpo(config)


def estimate_memory(config: DistillConfig | SFTConfig | GRPOConfig) -> dict[str, float]:
    """Check a run's inputs without loading weights or writing anything.

    Returns the memory plan in GiB per rank: the most that each use takes, and as "total" the peak of their sum.
    """
    from posttrain.recipes import sizing

    return sizing.estimate_memory(config)


def add_tokens(model: str | Path, out: str | Path) -> Path:
    """Copy a model into a new folder, with the control tokens of DeepSeek-V4's chat format added."""
    from posttrain.recipes import token_adding

    return token_adding.add_tokens(model, Path(out).expanduser())


def demo(out: str | Path, seed: int = 0) -> dict[str, dict[str, float]]:
    """Train three tiny specialists and merge them, offline. Returns held-out accuracy by model and task."""
    from posttrain.recipes import demo_run

    return demo_run.demo(Path(out), seed)
