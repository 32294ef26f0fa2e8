"""The settings that every recipe has. They are also command-line flags, so this module loads no torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args, get_origin

Rows = str | Path | Iterable[Mapping[str, Any]]
# The contexts at which the DeepSeek-V4 report evaluates Non-think, Think High and Think Max.
EFFORT_WINDOWS = {"none": 8 << 10, "high": 128 << 10, "max": 384 << 10}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    student: str | Path
    """The model to train: a hub name, a folder or an fsspec URL."""
    out: str | Path
    """A folder for the run. If it holds an unfinished run with the same settings, that run goes on."""

    steps: int = 100
    """Optimizer steps in all. Raise it to continue a finished run."""
    batch_size: int = 8
    """Samples per step, over all ranks."""
    seed: int = 0
    """Decides the order of the rows and what is sampled."""
    lr: float = 2e-5
    """AdamW's learning rate, at its peak."""
    lr_schedule: Literal["constant", "cosine", "linear"] = "constant"
    """Decay ends at a tenth of the peak, at the number of steps that the run was first given."""
    lr_warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: float = 0.0
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are clipped to this norm."""

    chat_format: Literal["auto", "template", "deepseek-v4"] = "auto"
    """How messages become tokens. By default DeepSeek-V4's if the tokenizer has its tokens, else the template."""
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, such as enable_thinking=false."""
    chat_prose: str | Path | None = None
    """A file with the tool instructions and the Think Max instruction."""
    effort: Literal["none", "high", "max"] | None = None
    """The reasoning effort of rows that name none."""
    effort_windows: Mapping[str, int] = field(default_factory=dict)
    """The most tokens of a prompt and its reply, by effort. By default 8K, 128K and 384K, or the model's context."""

    lora_rank: int = 0
    """Train LoRA adapters of this rank instead of the whole model. They want about ten times the lr."""
    lora_targets: Sequence[str] = ()
    """Names of the modules that get adapters. By default every linear layer but the head."""
    qat: bool = False
    """Train the experts for MXFP4, sample from packed weights, and export them."""
    qat_linears: Sequence[str] = ()
    """With qat, patterns of linear layers to quantize too, such as down_proj."""
    fp8: bool = False
    """With qat, multiply the quantized weights in FP8."""

    device: str | None = None
    """By default the GPU, if there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The compute dtype: by default bfloat16 on a GPU and float32 on CPU. Master weights are always float32."""
    save_dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype of the saved model. By default the compute dtype."""

    device_memory_gb: float | None = None
    """GiB that one rank may use. By default what its device has free. The memory plan chooses the settings below."""
    micro_batch_tokens: int | None = None
    """Tokens in one forward and backward pass, prompts included. It changes memory and speed, not the result."""
    gradient_checkpointing: bool | None = None
    """Recompute each layer's activations in the backward pass. By default only if they would not fit."""
    offload_optimizer: bool | None = None
    """Keep Adam's moments on the host between updates. By default only if training or the KV cache needs the room."""

    eval_every: int = 25
    """Steps between evaluations on held-out rows. There is also one before the first step and one after the last."""
    checkpoint_every: int = 25
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: int = 2
    """Older ones are deleted."""
    report_to: Literal["tensorboard", "wandb"] | None = None
    """Where metrics go beside metrics.jsonl."""

    # Settings that may differ when a run goes on: they change its length, cost or reports, and at most its rounding.
    FREE: ClassVar[frozenset[str]] = frozenset(
        {
            "out",
            "steps",
            "device",
            "save_dtype",
        }
        | {"device_memory_gb", "micro_batch_tokens", "gradient_checkpointing", "offload_optimizer"}
        | {"eval_every", "checkpoint_every", "keep_checkpoints", "report_to"}
        | {"chat_prose"}  # it counts by the tokens that it gives, so the file may move
    )
    RECIPE: ClassVar[str]

    def __post_init__(self) -> None:
        self._require_counts(1, "steps", "batch_size", "micro_batch_tokens")
        self._require_counts(1, "eval_every", "checkpoint_every", "keep_checkpoints")
        self._require_counts(0, "lr_warmup_steps", "lora_rank")
        self._require_amounts("lr", "weight_decay")
        self._require_above_zero("device_memory_gb")
        for effort, window in self._by_effort("effort_windows"):
            if not isinstance(window, int) or window < 2:
                raise ValueError(f"the window of effort {effort!r} must be a whole number, at least 2; got {window!r}")
        if not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above zero, got {self.max_grad_norm!r}")
        for each in fields(self):
            value, kinds = getattr(self, each.name), (each.type, *get_args(each.type))
            choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            if choices and value not in choices and value != each.default:
                raise ValueError(f"{each.name} must be one of {', '.join(choices)}; got {value!r}")
            if each.type == Sequence[str] and isinstance(value, str):
                raise ValueError(f"{each.name} must be a list of strings, got {value!r}")
        if (self.fp8 or self.qat_linears) and not self.qat:
            raise ValueError("fp8 and qat_linears need qat")
        if self.lora_targets and not self.lora_rank:
            raise ValueError("lora_targets needs lora_rank")
        if self.lora_rank and self.qat:
            raise ValueError("qat trains the quantized weights themselves, so it cannot be combined with lora_rank")

    def fixed_settings(self, **replacements: Any) -> dict[str, Any]:
        """What must stay the same for a run to go on."""
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in self.FREE}
        return {"recipe": self.RECIPE} | own | replacements

    def last_step(self, rows: int) -> int:
        return self.steps or math.ceil((getattr(self, "epochs", None) or 1) * rows / self.batch_size)

    def window(self, effort: str) -> int:
        return self.effort_windows.get(effort, EFFORT_WINDOWS[effort])

    def _by_effort(self, name: str) -> Iterable[tuple[str, Any]]:
        values = getattr(self, name)
        if not isinstance(values, Mapping) or set(values) - set(EFFORT_WINDOWS):
            raise ValueError(f"{name} must have a value by effort ({', '.join(EFFORT_WINDOWS)}), got {values!r}")
        return values.items()

    def _require_counts(self, least: int, *names: str) -> None:
        for name, value in self._given(names):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")

    def _require_amounts(self, *names: str) -> None:
        for name, value in self._given(names):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {value!r}")

    def _require_above_zero(self, *names: str) -> None:
        for name, value in self._given(names):
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be finite and above zero, got {value!r}")

    def _given(self, names: Iterable[str]) -> list[tuple[str, Any]]:
        optional = {each.name for each in fields(self) if each.default is None}
        return [
            (name, getattr(self, name)) for name in names if name not in optional or getattr(self, name) is not None
        ]
