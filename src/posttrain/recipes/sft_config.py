"""The settings of supervised fine-tuning, which are also the flags of `posttrain sft`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from posttrain.training.config import Rows, TrainingConfig


@dataclass(frozen=True, kw_only=True)
class SFTConfig(TrainingConfig):
    data: Rows
    """Conversations: a JSONL, JSON, CSV or Parquet file, or the rows themselves."""
    eval_data: Rows | None = None
    """Held-out conversations."""
    steps: int | None = None  # type: ignore[assignment]
    """Optimizer steps in all, in place of epochs."""
    epochs: float | None = None
    """Passes over the data, by default one. Raise it to continue a finished run."""
    max_length: int | None = None
    """The most tokens in a sequence. The model's context and the effort's window always apply."""
    overlong: Literal["refuse", "skip", "truncate"] = "refuse"
    """What becomes of a longer sequence."""

    FREE: ClassVar[frozenset[str]] = TrainingConfig.FREE | {"eval_data", "epochs"}
    RECIPE: ClassVar[str] = "sft"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(2, "max_length")
        self._require_amounts("epochs")
        if self.epochs == 0:
            raise ValueError("epochs must be above zero")
        if self.epochs and self.steps:
            raise ValueError("give steps or epochs, not both")
