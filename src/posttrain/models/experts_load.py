"""How evenly a model in training uses its experts, and the two ways in which architectures keep that even.

Neither depends on how samples fall into micro-batches or onto ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from posttrain.data.packing import Integers
from posttrain.internals import tree_leaves
from posttrain.models.routing import MoELayer, chosen_experts, moe_layers
from posttrain.prefetch import to_device
from posttrain.quant.weights import is_sharded

_BIASES = ("e_score_correction_bias", "expert_bias")  # added to the scores for the choice alone
_BIAS_STEP = 1e-3  # DeepSeek-V3's; no config states it


def routing_biases(model: nn.Module) -> dict[MoELayer, str]:
    """For the layers that have one, its name in the model. A layer that routes by the token's id has none."""
    return {
        layer: f"{layer.name}.{name}"
        for layer in moe_layers(model)
        for name in layer.parents[-1].state_dict()
        if name.rpartition(".")[2] in _BIASES
    }


def check_balancing(model: Any, has_adapters: bool) -> None:
    """Raises ValueError unless the architecture has a way to balance its experts that training can use."""
    name = type(model).__name__
    if not moe_layers(model):
        raise ValueError(f"load_balancing needs MoE experts, and {name} has none")
    if not all(layer.size for layer in moe_layers(model)) or not (routing_biases(model) or _coefficient(model)):
        raise ValueError(f"load_balancing needs a routing bias or a router_aux_loss_coef, and {name} has neither")
    if has_adapters and routing_biases(model):
        raise ValueError(f"load_balancing moves the routing biases of {name}, which an adapter cannot hold")


def _coefficient(model: Any) -> float:
    return getattr(model.config.get_text_config(), "router_aux_loss_coef", None) or 0.0


class ExpertsLoad:
    """With a `strength`, routers that have a bias move it after each step, and others get the auxiliary loss."""

    def __init__(self, model: Any, strength: float, context: dist.ProcessGroup | None) -> None:
        self._model, self._strength, self._context = model, strength, context
        self._layers = [layer for layer in moe_layers(model) if layer.size]
        self._biases = routing_biases(model) if strength else {}
        self._coefficient = 0.0 if self._biases else strength * _coefficient(model)
        self._chosen: dict[MoELayer, Tensor] = {}
        self._logits: dict[MoELayer, Tensor] = {}
        self._counts: dict[MoELayer, Tensor] = {}  # this rank's tokens for each expert, since the last step
        self._losses: list[Tensor] = []  # likewise

    def moved_buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint must hold beside the trained parameters."""
        state = self._model.state_dict(keep_vars=True) if self._biases else {}
        return {name: state[name] for name in self._biases.values() if not state[name].requires_grad}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass alone, so that its recomputation does not count."""

        def note_choice(layer: MoELayer, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if (chosen := chosen_experts(arguments, options)) is not None:
                self._chosen[layer] = chosen

        def note_logits(layer: MoELayer, _: nn.Module, __: object, output: Any) -> None:
            for tensor in reversed(tree_leaves(output)):
                if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.shape[-1:] == (layer.size,):
                    self._logits[layer] = tensor.flatten(0, -2)

        with ExitStack() as hooks:
            for layer in self._layers:
                note = partial(note_choice, layer)
                hooks.enter_context(layer.experts.register_forward_pre_hook(note, with_kwargs=True))
                if self._coefficient:
                    hooks.enter_context(layer.router.register_forward_hook(partial(note_logits, layer)))
            yield

    def count(self, paths: Sequence[Integers], step_tokens: int) -> Tensor | None:
        """Add the watched pass, in which each sample had this rank's tokens `paths[sample]`.

        Returns this rank's part of the auxiliary loss, if there is one: the Switch Transformer's, of each sample in
        each layer, as a mean over the layers and over the `step_tokens` of all ranks.
        """
        chosen, logits, self._chosen, self._logits = self._chosen, self._logits, {}, {}
        last = max(path.max(initial=0) for path in paths)
        chosen = {layer: experts for layer, experts in chosen.items() if len(experts) > last}  # it routes all tokens
        if self._strength and (len(chosen) < len(self._layers) or (self._coefficient and len(logits) < len(chosen))):
            raise ValueError(f"load_balancing cannot see how {type(self._model).__name__} routes its tokens")
        if not chosen:
            return None
        device, count = next(iter(chosen.values())).device, len(paths)
        pairs = np.stack([np.concatenate(paths), np.arange(count).repeat(list(map(len, paths)))])
        tokens, samples = to_device(torch.from_numpy(pairs), device)
        losses = []
        for layer, experts in chosen.items():
            # On CUDA, a router's id for "no expert" would otherwise end the process.
            cells = (samples[:, None] * layer.size + experts[tokens].clamp(0, layer.size - 1)).flatten()
            counts = cells.new_zeros(count * layer.size).index_add_(0, cells, torch.ones_like(cells)).view(count, -1)
            self._counts[layer] = counts.sum(0) + self._counts.get(layer, 0)
            if self._coefficient:
                if self._context is not None:
                    dist.all_reduce(counts, group=self._context)
                shares = counts * experts.shape[1] / counts.sum(1, keepdim=True).clamp(min=1)
                probabilities = logits[layer].softmax(-1, dtype=torch.float32)[tokens]
                sums = torch.zeros_like(shares).index_add(0, samples, probabilities)
                losses.append(layer.size * (shares * sums).sum())
        if not losses:
            return None
        loss = self._coefficient * torch.stack(losses).mean() / step_tokens
        self._losses.append(loss.detach())
        return loss

    def end_step(self, sum_over_ranks: Callable[[Sequence[float]], list[float]], expert_ranks: int) -> dict[str, float]:
        """Move the biases, and return the step's metrics. 1 is an even load."""
        counts, losses, self._counts, self._losses = self._counts, self._losses, {}, []
        if not self._layers:
            return {}
        sizes, device = [layer.size for layer in self._layers], next(self._model.parameters()).device
        own = [counts.get(layer, torch.zeros(layer.size, dtype=torch.long, device=device)) for layer in self._layers]
        totals = torch.tensor(sum_over_ranks(torch.cat(own).tolist()), dtype=torch.float64)
        loads = {layer: load for layer, load in zip(self._layers, totals.split(sizes), strict=True) if load.any()}
        if not loads:
            return {}
        state = self._model.state_dict() if self._biases else {}
        for layer, name in self._biases.items():
            _add(state[name], self._strength * _BIAS_STEP * (loads[layer].mean() - loads[layer]).sign())

        def busiest(parts: int | None = None) -> float:
            sums = [load.view(parts or len(load), -1).sum(1) for load in loads.values()]
            return max(float(load.max() / load.mean()) for load in sums)

        metrics = {"expert_load_max": busiest(), "experts_unused_share": float((totals == 0).double().mean())}
        if losses:
            (metrics["balance_loss"],) = sum_over_ranks([float(torch.stack(losses).sum())])
        return metrics | ({"expert_rank_load_max": busiest(expert_ranks)} if expert_ranks > 1 else {})


def _add(bias: Any, change: Tensor) -> None:
    change = change.view(bias.shape).to(bias.device, bias.dtype)
    if is_sharded(bias):  # some architectures make it a parameter
        from torch.distributed.tensor import distribute_tensor

        change = distribute_tensor(change, bias.device_mesh, bias.placements, src_data_rank=None)
    bias.add_(change)
