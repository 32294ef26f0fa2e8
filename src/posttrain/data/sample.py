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
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_completion(cls, id: str, prompt_ids: Sequence[int], completion_ids: Sequence[int], **rest: Any) -> Self:
        """A sample that trains the completion and not the prompt."""
        token_ids = torch.tensor([*prompt_ids, *completion_ids], dtype=torch.int32)
        return cls(id, token_ids, torch.arange(len(token_ids)) >= len(prompt_ids), **rest)

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())
