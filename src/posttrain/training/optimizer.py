"""The optimizer step on FP32 master weights."""

import math

import torch
from torch import nn


class Optimizer:
    """AdamW with gradient clipping."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float, max_grad_norm: float) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._max_grad_norm = max_grad_norm
        # Norms' gains and biases are not pulled towards zero.
        groups = [
            {"params": [each for each in self._parameters if each.ndim > 1], "weight_decay": weight_decay},
            {"params": [each for each in self._parameters if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=True)

    def step(self, loss: float) -> float:
        """Update the weights, unless the loss or a gradient is not finite. Returns the norm before clipping."""
        norm = float(nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise FloatingPointError(f"the loss is {loss} and the gradient norm is {norm}")
        self._adam.step()
        self._adam.zero_grad()
        return norm
