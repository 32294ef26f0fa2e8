"""Runs samples through a model and keeps the hidden states that predict their trained tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from posttrain.data import Sample
from posttrain.models.head import last_hidden_states


class Backbone:
    """Making one may run a single forward pass, to learn what the architecture allows."""

    def __init__(self, model: Any, device: torch.device | None = None) -> None:
        self._model, self._device = model, device or model.device

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """[trained tokens, H], sample after sample."""
        # Padding on the right needs no mask: no real token can see it.
        input_ids = pad_sequence([sample.token_ids[:-1] for sample in samples], batch_first=True)
        scored = pad_sequence([sample.loss_mask[1:] for sample in samples], batch_first=True)
        hidden = last_hidden_states(self._model, input_ids.to(self._device, torch.long), use_cache=False)
        return hidden.flatten(0, 1)[scored.flatten().nonzero().squeeze(1).to(self._device)]
