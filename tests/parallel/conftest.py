from tests.recipes.conftest import config, grpo_config, models, sft_config

__all__ = ["config", "grpo_config", "models", "sft_config"]
