"""Expert parallelism: each rank of a group keeps some of a layer's experts, and tokens travel to them and back."""

import re
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from posttrain.internals import own_parameters
from posttrain.parallel.collectives import all_to_all
from posttrain.patching import Forward, Kind, find_patch, patch, using_parameters
from posttrain.quant.packed import BUFFER_SUFFIXES, PackedExperts
from posttrain.quant.selection import is_experts
from posttrain.quant.weights import is_sharded


def experts_of(model: nn.Module) -> dict[str, Any]:
    """The fused experts, dense or packed, by the names that they have without adapters."""
    modules = ((name.replace(".base_layer", ""), module) for name, module in model.named_modules())
    return {name: module for name, module in modules if is_experts(module) or isinstance(module, PackedExperts)}


def why_indivisible(model: Any, ranks: int) -> str | None:
    """None if transformers' plan for the model divides all its experts among so many ranks."""
    plan = getattr(model.config.get_text_config(), "base_model_ep_plan", None) or {}
    planned = [f"*.{pattern}" for pattern, style in plan.items() if style == "grouped_gemm"]
    if not (found := experts_of(model)):
        return f"--expert-parallel needs fused MoE experts, and {type(model).__name__} has none"
    for name, experts in found.items():
        count = getattr(experts, "total_experts", experts.num_experts)  # a router may choose some that have no weights
        for key, weight in experts.state_dict().items():
            attribute = re.sub(f"({'|'.join(BUFFER_SUFFIXES)})$", "", key)
            if weight.shape[:1] != (count,) or not any(fnmatchcase(f".{name}.{attribute}", own) for own in planned):
                return f"--expert-parallel cannot divide {name}.{attribute}: transformers has no plan for it"
        if count % ranks:
            return f"--expert-parallel {ranks} does not divide the {count} experts of a layer"
    return None


def distribute_experts(experts: Any, mesh: Any) -> None:
    """Their weights, which may be all of them or this rank's share already, become DTensors of their full shapes."""
    from torch.distributed.tensor import DTensor, Shard

    dispatch_tokens(experts, mesh.get_group())
    for name, weight in list(experts.named_parameters()):
        own = weight.detach()[own_experts(experts)].clone() if len(weight) == experts.num_experts else weight.detach()
        own_parameters(experts)[name] = nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), weight.requires_grad)


def dispatch_tokens(experts: Any, group: dist.ProcessGroup) -> None:
    """For experts that will have only this rank's share of their weights. All the group's ranks call them together."""
    patch(experts, Kind.EXPERT_PARALLEL, _Dispatch(group, experts.num_experts))


def own_experts(experts: nn.Module) -> slice | None:
    """Those that this rank computes, or None unless they are distributed."""
    dispatch = find_patch(experts, Kind.EXPERT_PARALLEL)
    return dispatch and dispatch.own


class _Dispatch:
    """The patch. All inside it, such as QAT, sees a module that has only this rank's experts."""

    def __init__(self, group: dist.ProcessGroup, total: int) -> None:
        self._group, self._total, self._count = group, total, total // group.size()
        self.own = slice(group.rank() * self._count, (group.rank() + 1) * self._count)

    def __deepcopy__(self, _: object) -> Self:
        return self  # a process group cannot be copied

    def __call__(
        self, experts: Any, forward: Forward, /, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        group, chosen = self._group, top_k_index.flatten()
        order = chosen.argsort(stable=True)
        sent = chosen.new_zeros(self._total).index_add_(0, chosen, torch.ones_like(chosen))
        even = [self._count] * group.size()
        received = all_to_all(sent, even, even, group)  # for each rank, its tokens for each of our experts
        to_ranks, from_ranks = _rows_by_rank(torch.stack([sent, received]).view(2, group.size(), -1))

        rows = all_to_all(hidden_states.index_select(0, order // top_k_index.shape[1]), to_ranks, from_ranks, group)
        ids = torch.arange(self._total, device=rows.device) % self._count
        rows = self._compute(experts, forward, rows, ids.repeat_interleave(received, output_size=len(rows)))
        rows = all_to_all(rows, from_ranks, to_ranks, group).index_select(0, order.argsort())
        return (rows.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _compute(self, experts: Any, forward: Forward, rows: Tensor, ids: Tensor) -> Tensor:
        if not len(rows):  # the other ranks' backward passes wait for this one's
            return self._compute(experts, forward, rows.sum(0, keepdim=True), ids.new_zeros(1))[:0]
        weights = {name: weight.to_local() for name, weight in experts.named_parameters() if is_sharded(weight)}
        try:
            experts.num_experts = self._count
            with using_parameters(experts, weights):
                return forward(rows, ids[:, None], rows.new_ones(len(rows), 1))
        finally:
            experts.num_experts = self._total


def _rows_by_rank(counts: Tensor) -> list[list[int]]:
    """The layer's one wait for the device."""
    return counts.sum(-1).tolist()
