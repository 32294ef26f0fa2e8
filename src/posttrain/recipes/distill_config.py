"""The settings of a distillation run, which are also the flags of `posttrain distill`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    student: str | Path
    """The model to train: a hub name or a folder."""
    teachers: Mapping[str, str | Path]
    """Each teacher's hub name, folder or fsspec URL, by name."""
    prompts: str | Path | Iterable[Mapping[str, Any]]
    """A JSONL, JSON, CSV or Parquet file, or the rows themselves."""
    out: str | Path
    """A new or empty folder for metrics.jsonl and the trained model."""

    steps: int = 100
    """Optimizer steps, each on fresh samples."""
    batch_size: int = 8
    """Prompts per step."""
    max_new_tokens: int = 64
    """The most tokens sampled for a prompt."""
    lr: float = 2e-5
    """AdamW's learning rate."""
    weight_decay: float = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""
    seed: int = 0
    """Decides the order of the prompts and what is sampled."""

    temperature: float = 1.0
    """The sampling temperature; 0 is greedy."""
    kl_temperature: float = 1.0
    """Divides the student's and the teachers' logits in the loss."""
    kl_direction: Literal["reverse", "forward"] = "reverse"
    """Reverse is KL(student || teacher)."""
    teacher_weights: Mapping[str, float] = field(default_factory=dict)
    """Weights for rows that name no teacher. By default each of K teachers has 1/K."""
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    """Passed to the chat template, such as enable_thinking."""

    device: str | None = None
    """By default the GPU, if there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The compute dtype: by default bfloat16 on a GPU and float32 on CPU. Master weights are always float32."""
    micro_batch_tokens: int = 4096
    """Tokens in one forward and backward pass, prompts included. It changes memory and speed, not the result."""
    teacher_memory_gb: float | None = None
    """GiB for teachers' weights; what does not fit is streamed. By default half of what training leaves free."""
    resident_heads: int | None = None
    """The most teacher heads on the device at once. By default as many as fit."""
    teacher_cache_gb: float | None = None
    """GiB of host memory for teachers' hidden states; the rest go to disk. By default a quarter of what is free."""

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "max_new_tokens", "micro_batch_tokens", "resident_heads"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a whole number above zero, got {value!r}")
        for name in ("lr", "weight_decay", "temperature", "teacher_memory_gb", "teacher_cache_gb"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {value!r}")
        if not 0 < self.kl_temperature < math.inf:
            raise ValueError(f"kl_temperature must be finite and above zero, got {self.kl_temperature!r}")
        if not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above zero, got {self.max_grad_norm!r}")
        if self.kl_direction not in ("reverse", "forward"):
            raise ValueError(f"kl_direction must be 'reverse' or 'forward', got {self.kl_direction!r}")
        if self.dtype not in (None, "float32", "bfloat16"):
            raise ValueError(f"dtype must be 'float32' or 'bfloat16', got {self.dtype!r}")
        if not isinstance(self.teachers, Mapping) or not self.teachers:
            raise ValueError("teachers must map at least one name to a model")
