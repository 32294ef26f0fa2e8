"""Expert parallelism: each rank of a group keeps some of a layer's experts, and tokens travel to them and back."""

from fnmatch import fnmatchcase
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from posttrain.internals import own_parameters
from posttrain.parallel.collectives import all_to_all
from posttrain.patching import Forward, Kind, find_patch, patch, using_parameters
from posttrain.quant.selection import is_experts


def check_experts(model: Any, ranks: int) -> None:
    """Raises ValueError unless transformers' plan for the model divides all its experts among so many ranks."""
    plan = getattr(model.config.get_text_config(), "base_model_ep_plan", None) or {}
    planned = [pattern for pattern, style in plan.items() if style == "grouped_gemm"]
    found = {name.replace(".base_layer", ""): module for name, module in model.named_modules() if is_experts(module)}
    if not found:
        raise ValueError(f"--expert-parallel needs fused MoE experts, and {type(model).__name__} has none")
    for name, experts in found.items():
        count = len(experts.down_proj)
        for attribute, weight in experts.named_parameters():
            is_planned = any(fnmatchcase(f".{name}.{attribute}", f"*.{pattern}") for pattern in planned)
            # A router may also choose experts that have no weights.
            if not is_planned or not len(weight) == count == getattr(experts, "total_experts", experts.num_experts):
                raise ValueError(f"--expert-parallel cannot divide {name}.{attribute}: transformers has no plan for it")
        if count % ranks:
            raise ValueError(f"--expert-parallel {ranks} does not divide the {count} experts of a layer")


def distribute_experts(experts: Any, mesh: Any) -> None:
    """Leave this rank its share of the experts. Their weights become DTensors, which keep their full shapes."""
    from torch.distributed.tensor import Shard, distribute_tensor

    for name, weight in list(experts.named_parameters()):
        own = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        own_parameters(experts)[name] = nn.Parameter(own, weight.requires_grad)
    patch(experts, Kind.EXPERT_PARALLEL, _Dispatch(mesh.get_group(), experts.num_experts))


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
        weights = {name: weight.to_local() for name, weight in experts.named_parameters()}
        try:
            experts.num_experts = self._count
            with using_parameters(experts, weights):
                return forward(rows, ids[:, None], rows.new_ones(len(rows), 1))
        finally:
            experts.num_experts = self._total


def _rows_by_rank(counts: Tensor) -> list[list[int]]:
    """The layer's one wait for the device."""
    return counts.sum(-1).tolist()
