"""The further settings of the recipes that sample from the student."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from posttrain.training.config import Rows, TrainingConfig


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(TrainingConfig):
    prompts: Rows
    """A JSONL, JSON, CSV or Parquet file, or the rows themselves."""
    eval_prompts: Rows | None = None
    """Held-out prompts."""

    max_new_tokens: int | None = None
    """The most tokens in a reply. By default the rest of its effort's window; without one, 64 (distill) or 256."""
    temperature: float = 1.0
    """The sampling temperature; 0 is greedy."""
    steps_per_rollout: int = 1
    """Steps whose samples are drawn together, from the same weights."""
    kv_cache_gb: float | None = None
    """GiB for the local engine's KV cache. By default all that the other uses leave during a rollout."""
    engine: Literal["local", "vllm", "sglang"] = "local"
    """What samples. A server must be able to read the run's folder, for its weight updates."""
    servers: Sequence[str] = ()
    """The URL of each vLLM or SGLang replica."""

    agent_turns: int = 0
    """Above zero, each prompt gets a sandbox with tools, and the student up to this many replies."""
    sandbox_substrate: Literal["container", "microvm", "vm"] = "container"
    """What an agent's commands and unit tests run in."""
    sandbox_image: str | None = None
    """The image of rows that name none. By default busybox's tools and Python."""
    sandbox_timeout: float = 60.0
    """Seconds that one of an agent's commands may take."""

    FREE: ClassVar[frozenset[str]] = TrainingConfig.FREE | {"eval_prompts", "kv_cache_gb", "engine", "servers"}
    PLAIN_NEW_TOKENS: ClassVar[int]  # for rows without an effort, unless max_new_tokens is given

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(1, "max_new_tokens", "steps_per_rollout")
        self._require_counts(0, "agent_turns")
        self._require_amounts("temperature", "sandbox_timeout")
        self._require_above_zero("kv_cache_gb")
        if (self.engine == "local") == bool(self.servers):
            raise ValueError("servers and an engine other than local go together")

    @property
    def plain_new_tokens(self) -> int:
        return self.max_new_tokens or self.PLAIN_NEW_TOKENS

    def fixed_settings(self, **replacements: Any) -> dict[str, Any]:
        return super().fixed_settings(max_new_tokens=self.plain_new_tokens, **replacements)
