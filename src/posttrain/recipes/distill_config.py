"""The settings of a distillation run, which are also the flags of `posttrain distill`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from posttrain.training.sampling_config import SamplingConfig


@dataclass(frozen=True, kw_only=True)
class DistillConfig(SamplingConfig):
    teachers: Mapping[str, str | Path]
    """Each teacher's hub name, folder or fsspec URL, by name."""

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

    teacher_memory_gb: float | None = None
    """GiB for teachers' weights; what does not fit is streamed. By default the memory plan chooses."""
    resident_heads: int | None = None
    """The most teacher heads on the device at once. By default as many as fit."""
    teacher_cache_gb: float | None = None
    """GiB of host memory for teachers' hidden states; the rest go to disk. By default half of what is spare."""

    FREE: ClassVar[frozenset[str]] = SamplingConfig.FREE | {"teacher_memory_gb", "resident_heads", "teacher_cache_gb"}
    RECIPE: ClassVar[str] = "distill"
    PLAIN_NEW_TOKENS: ClassVar[int] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(1, "resident_heads")
        self._require_counts(0, "teacher_warmup_steps")
        self._require_amounts("teacher_memory_gb", "teacher_cache_gb")
        self._require_above_zero("kl_temperature")
        if not isinstance(self.teachers, Mapping) or not self.teachers:
            raise ValueError("teachers must map at least one name to a model")
        for name in self.teacher_system_prompts:
            if name not in self.teachers:
                raise ValueError(f"there is a system prompt for {name!r}, which is not a teacher")
