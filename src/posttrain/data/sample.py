"""The one sample type, for single-turn, multi-turn, supervised and reinforcement learning alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Sample:
    """A token sequence and a little metadata.

    `loss_mask[t]` says that token t is trained, and so that the hidden state at t - 1 is scored. It is False at 0.
    """

    id: str
    token_ids: Tensor  # [L], integers
    loss_mask: Tensor  # [L], bool
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # each [L, ...]
    teachers: Mapping[str, float] = field(default_factory=dict)  # name: weight
    group: str | None = None
    reward: float | None = None
    policy_version: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)  # stored as JSON

    def __post_init__(self) -> None:
        # Shapes and dtypes only: reading values would wait for a GPU, or touch every page of a mapped file.
        ids, mask = self.token_ids, self.loss_mask
        if not isinstance(ids, Tensor) or ids.ndim != 1 or ids.is_floating_point() or ids.dtype == torch.bool:
            raise ValueError(f"sample {self.id!r}: token_ids must be a tensor of integers [L], got {_describe(ids)}")
        if not isinstance(mask, Tensor) or mask.shape != ids.shape or mask.dtype != torch.bool:
            raise ValueError(f"sample {self.id!r}: loss_mask must be a bool tensor [{len(ids)}], got {_describe(mask)}")
        for name, value in self.fields.items():
            if not isinstance(value, Tensor) or value.shape[:1] != ids.shape:
                raise ValueError(
                    f"sample {self.id!r}: field {name!r} must be a tensor [{len(ids)}, ...], got {_describe(value)}"
                )

    @classmethod
    def from_completion(cls, id: str, prompt_ids: Sequence[int], completion_ids: Sequence[int], **rest: Any) -> Self:
        """A sample that trains the completion and not the prompt."""
        token_ids = torch.tensor([*prompt_ids, *completion_ids], dtype=torch.int32)
        return cls(id, token_ids, torch.arange(len(token_ids)) >= len(prompt_ids), **rest)

    def __len__(self) -> int:
        return self.token_ids.shape[0]

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.count_nonzero())


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
