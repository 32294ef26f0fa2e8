from tests.recipes.conftest import config, grpo_config, models

__all__ = ["config", "grpo_config", "models"]
