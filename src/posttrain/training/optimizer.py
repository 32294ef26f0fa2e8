"""The optimizer step on fp32 master weights: AdamW, Muon or the user's own, with clipping and a schedule."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.quant.weights import is_sharded
from posttrain.training.config import TrainingConfig
from posttrain.training.distributed import full_tensor

MakeOptimizer = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

_FINAL_SHARE = 0.1
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_MUON_MOMENTUM = 0.95
_UNSHARDABLE = re.compile("DTensor|sharding", re.I)


def learning_rate(config: TrainingConfig, peak: float, step: int, horizon: int) -> float:
    """For a step from 1. Past the horizon it stays where it ended."""
    if step <= config.lr_warmup_steps:
        return peak * step / config.lr_warmup_steps
    progress = min(1.0, (step - 1 - config.lr_warmup_steps) / max(1, horizon - 1 - config.lr_warmup_steps))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return peak * (1 - (1 - _FINAL_SHARE) * (1 - left[config.lr_schedule]))


class Optimizer:
    """With `config.offload_optimizer`, the state waits on the host whenever it is not in use."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: TrainingConfig,
        horizon: int,
        make: MakeOptimizer | None = None,
        buffers: Mapping[str, Tensor] | None = None,  # that training moves in other ways, to be saved with the weights
    ) -> None:
        self._weights = {**parameters, **(buffers or {})}
        self._parameters, self._config, self._horizon = parameters, config, horizon
        self._optimizers = [make(list(parameters.items()))] if make else _from_config(parameters, config)
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self.name = type(self._optimizers[0]).__name__
        if not {weight for group in self._groups for weight in group["params"]} <= set(parameters.values()):
            raise ValueError("the optimizer has parameters that are not the student's; a run would not save those")
        if any(group.get("lr") is None for group in self._groups):
            raise ValueError("each of the optimizer's groups needs an lr, which the schedule scales")
        self._peaks = [float(group["lr"]) for group in self._groups]
        self._host: dict[str, Tensor] = {}
        self._offloaded: dict[str, tuple[Tensor, int, Tensor]] = {}  # an emptied tensor, its bytes, and its values

    def step(self, loss: float, step: int) -> tuple[float, float]:
        """Update the weights, unless a value is not finite. Returns the learning rate, and the unclipped norm."""
        self._fill_gradients()
        norm = self._clip()
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise FloatingPointError(f"the loss is {loss} and the gradient norm is {norm}")
        rates = [learning_rate(self._config, peak, step, self._horizon) for peak in self._peaks]
        if norm:  # without a gradient, momentum and weight decay would still move the weights
            with self.tensors():
                self._step(rates)
        for parameter in self._parameters.values():
            parameter.grad = None
        return rates[0], norm

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """The weights and the state's tensors themselves, on the device, to be saved or changed in place."""
        while self._offloaded:
            _, (tensor, nbytes, values) = self._offloaded.popitem()
            tensor.untyped_storage().resize_(nbytes)
            tensor.copy_(values)
        weights = {f"weight.{name}": weight.detach() for name, weight in self._weights.items()}
        yield weights | self._state(arrays=True)
        for name, tensor in self._state(arrays=True).items() if self._config.offload_optimizer else ():
            # The storage is emptied and refilled, so that all views of it stay good.
            local = tensor.to_local() if is_sharded(tensor) else tensor
            if name not in self._host:
                self._host[name] = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            self._offloaded[name] = local, local.untyped_storage().nbytes(), self._host[name].copy_(local)
            local.untyped_storage().resize_(0)

    def scalars(self) -> dict[str, Any]:
        """The rest of the state, as JSON. It is empty before the first update."""
        numbers = self._state(arrays=False).items()
        state = {name: value.item() if isinstance(value, Tensor) else value for name, value in numbers}
        groups = [{key: value for key, value in group.items() if type(value) in (int, float)} for group in self._groups]
        return {"state": state, "groups": groups} if any(optimizer.state for optimizer in self._optimizers) else {}

    def restore(self, scalars: Mapping[str, Any], step: int) -> None:
        """Make the state's tensors, for a checkpoint to fill. A count that `scalars` lacks is `step`."""
        self._fill_gradients()
        self._step([0.0] * len(self._groups))  # an optimizer makes its state in its first step
        for name, state in self._states():
            for key, value in state.items():
                if not _is_array(value):
                    stored = scalars["state"].get(f"{key}.{name}", step)
                    state[key] = value.fill_(stored) if isinstance(value, Tensor) else stored
            self._parameters[name].grad = None
        for group, stored in zip(self._groups, scalars["groups"], strict=False):
            group.update(stored)

    def _clip(self) -> float:
        """Returns the norm before. Experts may lie on a mesh of their own, and torch takes one mesh at a time."""
        by_mesh: dict[object, list[Any]] = defaultdict(list)
        for weight in self._parameters.values():
            by_mesh[getattr(weight, "device_mesh", None)].append(weight)
        norms = [nn.utils.get_total_norm([weight.grad for weight in weights]) for weights in by_mesh.values()]
        norm = torch.stack(list(map(full_tensor, norms))).norm()
        for weights in by_mesh.values():
            nn.utils.clip_grads_with_norm_(weights, self._config.max_grad_norm, norm)
        return float(norm)

    def _fill_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter.grad is None:  # an unused weight takes the same step however the batch was split
                parameter.grad = torch.zeros_like(parameter)

    def _step(self, rates: list[float]) -> None:
        for group, rate in zip(self._groups, rates, strict=True):
            group["lr"] = rate
        for optimizer in self._optimizers:
            try:
                optimizer.step()
            except RuntimeError as error:
                if not _UNSHARDABLE.search(str(error)):
                    raise
                raise ValueError(f"{self.name} cannot take the sharded parameters of several ranks: {error}") from error

    def _states(self) -> list[tuple[str, dict[str, Any]]]:
        states = {weight: state for optimizer in self._optimizers for weight, state in optimizer.state.items()}
        return [(name, states.get(weight, {})) for name, weight in self._parameters.items()]

    def _state(self, arrays: bool) -> dict[str, Any]:
        entries = ((f"{key}.{name}", value) for name, state in self._states() for key, value in state.items())
        return {name: value for name, value in entries if _is_array(value) == arrays}


def _is_array(value: object) -> bool:
    if not isinstance(value, Tensor | int | float | None):
        raise ValueError(f"an optimizer's state must be tensors and numbers to be saved, got a {type(value).__name__}")
    return isinstance(value, Tensor) and value.ndim > 0


def _from_config(parameters: Mapping[str, nn.Parameter], config: TrainingConfig) -> list[torch.optim.Optimizer]:
    """Muon takes the matrices inside the layers, and AdamW all else. Gains and biases are not pulled towards zero."""
    uses_muon = config.optimizer == "muon"
    matrices = [weight for name, weight in parameters.items() if uses_muon and _is_layer_matrix(name, weight)]
    others = [weight for name, weight in parameters.items() if not (uses_muon and _is_layer_matrix(name, weight))]
    groups = [
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, config.lr, (config.adam_beta1, config.adam_beta2), config.adam_eps, fused=True)
    return [adam, Muon(matrices, config.lr, config.weight_decay)] if matrices else [adam]


def _is_layer_matrix(name: str, weight: Tensor) -> bool:
    in_layer = any(part.isdigit() for part in name.split(".")) and "embed" not in name
    return in_layer and weight.ndim > 1 and min(weight.shape[-2:]) > 1 and not name.endswith("bias")


class Muon(torch.optim.Optimizer):
    """As torch's with `adjust_lr_fn="match_rms_adamw"`, but also for stacks of experts and for sharded weights."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - _MUON_MOMENTUM)
                update = weight.grad.lerp(momentum, _MUON_MOMENTUM)  # Nesterov's
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                scale = -group["lr"] * 0.2 * math.sqrt(max(weight.shape[-2:]))
                if not is_sharded(weight):
                    weight.add_(_orthogonalized(update), alpha=scale)
                elif weight.ndim > 2 and not any(getattr(way, "dim", 0) for way in weight.placements):  # whole experts
                    weight.to_local().add_(_orthogonalized(update.to_local()), alpha=scale)
                else:
                    from torch.distributed.tensor import distribute_tensor

                    full = _orthogonalized(update.bfloat16().full_tensor())
                    own = distribute_tensor(full, weight.device_mesh, weight.placements, src_data_rank=None)
                    weight.add_(own, alpha=scale)


def _orthogonalized(update: Tensor) -> Tensor:
    """Newton-Schulz iterations, which take the singular values of each matrix close to 1."""
    is_tall, (a, b, c) = update.shape[-2] > update.shape[-1], _NEWTON_SCHULZ
    matrices = (update.mT if is_tall else update).bfloat16().reshape(-1, *sorted(update.shape[-2:]))
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return (matrices.mT if is_tall else matrices).reshape(update.shape)
