"""The optimizer step on FP32 master weights, and its learning rate."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from posttrain.training.config import TrainingConfig
from posttrain.training.sharding import whole

_FINAL_SHARE = 0.1
_MOMENTS = ("exp_avg", "exp_avg_sq")


def learning_rate(config: TrainingConfig, step: int, horizon: int) -> float:
    """For a step from 1. Past the horizon it stays where it ended."""
    if step <= config.lr_warmup_steps:
        return config.lr * step / config.lr_warmup_steps
    progress = min(1.0, (step - 1 - config.lr_warmup_steps) / max(1, horizon - 1 - config.lr_warmup_steps))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (1 - (1 - _FINAL_SHARE) * (1 - left[config.lr_schedule]))


class Optimizer:
    """AdamW with gradient clipping, for a model that has had `step` steps."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], config: TrainingConfig, step: int = 0) -> None:
        self._parameters, self._max_grad_norm = parameters, config.max_grad_norm
        # Norms' gains and biases are not pulled towards zero.
        groups = [
            {"params": [each for each in parameters.values() if each.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [each for each in parameters.values() if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        for parameter in parameters.values():
            count = torch.tensor(float(step), device=parameter.device)
            self._adam.state[parameter] = {"step": count, **{name: torch.zeros_like(parameter) for name in _MOMENTS}}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and their moments themselves, to be saved or loaded in place."""
        tensors = {f"weight.{name}": parameter.detach() for name, parameter in self._parameters.items()}
        for moment in _MOMENTS:
            tensors |= {f"{moment}.{name}": self._adam.state[each][moment] for name, each in self._parameters.items()}
        return tensors

    def step(self, loss: float, lr: float) -> float:
        """Update the weights, unless the loss or a gradient is not finite. Returns the norm before clipping."""
        parameters = list(self._parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # an unused weight takes the same step however the batch was split
                parameter.grad = torch.zeros_like(parameter)
        norm = float(whole(nn.utils.clip_grad_norm_(parameters, self._max_grad_norm)))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise FloatingPointError(f"the loss is {loss} and the gradient norm is {norm}")
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()
        return norm
