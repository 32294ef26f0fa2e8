"""`posttrain distill`, `sft` and `grpo`."""

from typing import Any

from posttrain import recipes
from posttrain.cli.flags import flags_class, to_config

RECIPES = {
    "distill": flags_class(recipes.DistillConfig, "Merge teachers into a student by on-policy distillation."),
    "sft": flags_class(recipes.SFTConfig, "Fine-tune a model on the assistant's turns of conversations."),
    "grpo": flags_class(recipes.GRPOConfig, "Train a model on rewards, with DeepSeek-V3.2's GRPO."),
}


def run_recipe(flags: Any) -> None:
    config = to_config(flags)
    if flags.dry_run:
        sizes = recipes.estimate_memory(config)
        print("The inputs are fine. Memory per rank, by arithmetic:")
        print("\n".join(f"{size:10.2f} GiB  {name}" for name, size in sizes.items()))
        return
    from torch import OutOfMemoryError

    try:
        print(f"the student is in {getattr(recipes, config.RECIPE)(config)}")
    except OutOfMemoryError as error:
        budgets = [name for name in ("teacher_memory_gb", "reference_memory_gb") if hasattr(config, name)]
        lower = " or ".join(f"--{name.replace('_', '-')}" for name in ("micro_batch_tokens", *budgets))
        raise OSError(
            f"out of device memory; the run can go on with lower {lower}, with --gradient-checkpointing, "
            f"or on more ranks. {error}"
        ) from error
