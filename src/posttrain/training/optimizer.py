"""The optimizer step on FP32 master weights, and its learning rate."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.quant.weights import is_sharded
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
    """AdamW with gradient clipping, for a model that has had `step` steps.

    With `config.offload_optimizer`, the moments wait on the host whenever they are not in use.
    """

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
        self._moments = {
            f"{moment}.{name}": self._adam.state[parameter][moment]
            for moment in _MOMENTS
            for name, parameter in parameters.items()
        }
        self._offloaded = [_Offloaded(moment) for moment in self._moments.values() if config.offload_optimizer]

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """The weights and their moments themselves, on the device, to be saved or changed in place."""
        try:
            for moment in self._offloaded:
                moment.bring_back()
            yield {f"weight.{name}": parameter.detach() for name, parameter in self._parameters.items()} | self._moments
        finally:
            for moment in self._offloaded:
                moment.send_away()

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
        if norm:
            with self.tensors():
                self._adam.step()
        else:  # momentum and weight decay would move the weights. A resumed run takes its count from the step
            for state in self._adam.state.values():
                state["step"] += 1
        self._adam.zero_grad()
        return norm


class _Offloaded:
    """A tensor's values on the host. Its storage is emptied and refilled, so that all views of it stay good."""

    def __init__(self, tensor: Any) -> None:
        self._local = tensor.to_local() if is_sharded(tensor) else tensor
        self._nbytes = self._local.untyped_storage().nbytes()
        self._host = torch.empty(self._local.shape, dtype=self._local.dtype, device="cpu")
        self.send_away()

    def send_away(self) -> None:
        if self._local.untyped_storage().nbytes():
            self._host.copy_(self._local)
            self._local.untyped_storage().resize_(0)

    def bring_back(self) -> None:
        self._local.untyped_storage().resize_(self._nbytes)
        self._local.copy_(self._host)
