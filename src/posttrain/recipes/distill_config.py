"""The settings of a distillation run, which are also the flags of `posttrain distill`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from posttrain.training.config import TrainingConfig


@dataclass(frozen=True, kw_only=True)
class DistillConfig(TrainingConfig):
    teachers: Mapping[str, str | Path]
    """Each teacher's hub name, folder or fsspec URL, by name."""
    prompts: str | Path | Iterable[Mapping[str, Any]]
    """A JSONL, JSON, CSV or Parquet file, or the rows themselves."""

    teacher_weights: Mapping[str, float] = field(default_factory=dict)
    """Weights for rows that name no teacher. By default each of K teachers has 1/K."""
    teacher_system_prompts: Mapping[str, str] = field(default_factory=dict)
    """A system prompt that one teacher reads and the student does not."""
    kl_temperature: float = 1.0
    """Divides the student's and the teachers' logits in the loss."""
    kl_direction: Literal["reverse", "forward"] = "reverse"
    """Reverse is KL(student || teacher)."""
    teacher_warmup_steps: int = 0
    """The first steps use the forward KL, on a row's completion or else on its teacher's samples."""

    eval_prompts: str | Path | Iterable[Mapping[str, Any]] | None = None
    """Held-out prompts, for the KL to each teacher."""
    eval_every: int = 25
    """Steps between evaluations. There is also one before the first step and one after the last."""

    teacher_memory_gb: float | None = None
    """GiB for teachers' weights; what does not fit is streamed. By default half of what training leaves free."""
    resident_heads: int | None = None
    """The most teacher heads on the device at once. By default as many as fit."""
    teacher_cache_gb: float | None = None
    """GiB of host memory for teachers' hidden states; the rest go to disk. By default a quarter of what is free."""

    FREE: ClassVar[frozenset[str]] = TrainingConfig.FREE | {
        "eval_prompts",
        "eval_every",
        "teacher_memory_gb",
        "resident_heads",
        "teacher_cache_gb",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(1, "eval_every", "resident_heads")
        self._require_counts(0, "teacher_warmup_steps")
        self._require_amounts("teacher_memory_gb", "teacher_cache_gb")
        if not 0 < self.kl_temperature < math.inf:
            raise ValueError(f"kl_temperature must be finite and above zero, got {self.kl_temperature!r}")
        if not isinstance(self.teachers, Mapping) or not self.teachers:
            raise ValueError("teachers must map at least one name to a model")
        for name in self.teacher_system_prompts:
            if name not in self.teachers:
                raise ValueError(f"there is a system prompt for {name!r}, which is not a teacher")
