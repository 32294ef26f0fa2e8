"""`posttrain distill`, `sft` and `grpo`."""

import re
from typing import Any

from posttrain import recipes
from posttrain.cli.flags import flags_class, to_config

_NO_MEMORY = re.compile("allocate memory|not enough memory|bad_alloc|could not create a (primitive|memory)", re.I)
RECIPES = {
    "distill": flags_class(recipes.DistillConfig, "Merge teachers into a student by on-policy distillation."),
    "sft": flags_class(recipes.SFTConfig, "Fine-tune a model on the assistant's turns of conversations."),
    "grpo": flags_class(recipes.GRPOConfig, "Train a model on rewards, with DeepSeek-V3.2's GRPO."),
}


def run_recipe(flags: Any) -> None:
    config = to_config(flags)
    if flags.dry_run:
        print(f"The inputs are fine. {recipes.dry_run(config).table()}")
        return
    from torch import OutOfMemoryError

    try:
        print(f"the student is in {getattr(recipes, config.RECIPE)(config)}")
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch and oneDNN raise a plain RuntimeError.
        if not isinstance(error, OutOfMemoryError | MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        raise OSError(
            f"out of {'device' if isinstance(error, OutOfMemoryError) else 'host'} memory; the run can resume with "
            f"a lower --device-memory-gb or --micro-batch-tokens, or on more ranks. {error}"
        ) from error
