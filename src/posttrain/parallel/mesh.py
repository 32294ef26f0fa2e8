"""The one place where a layout is applied to a model, on torch's device meshes and FSDP2."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from posttrain.internals import tree_leaves
from posttrain.parallel.experts import distribute_experts
from posttrain.parallel.layout import Layout
from posttrain.quant.selection import is_experts


class Mesh:
    """All ranks make one together. The modules that it shards compute in `dtype`, and sum their gradients in fp32."""

    def __init__(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        def mesh(**sizes: int) -> Any:
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        self._dtype = dtype
        replicas = {"replica": layout.replicas} if layout.replicas > 1 else {}
        self._weights = mesh(**replicas, shard=layout.shards)
        self.experts: Any = None  # its dimension "expert" divides them, and ranks along "shard" have the same ones
        if layout.expert_parallel > 1:
            sizes = replicas | {"shard": layout.shards // layout.expert_parallel, "expert": layout.expert_parallel}
            self.experts = mesh(**sizes)
            logging.getLogger("torch.distributed.tensor._redistribute").addFilter(_is_of_use)
        self.context: dist.ProcessGroup | None = None
        if layout.context_parallel > 1:
            self.context = mesh(data=layout.data_parallel, context=layout.context_parallel).get_group("context")

    def shard_layer(self, layer: nn.Module) -> None:
        apart = [module for module in layer.modules() if is_experts(module) and self.experts is not None]
        for experts in apart:
            distribute_experts(experts, self.experts["expert"])
            self._shard(experts, self.experts[self.experts.mesh_dim_names[:-1]], shard_placement_fn=self._place_experts)
        layer.register_forward_hook(partial(_fill_layer, {id(experts) for experts in apart}))
        self._shard(layer, self._weights)

    def shard_root(self, root: nn.Module) -> None:
        """After all its layers."""
        self._shard(root, self._weights)

    def _shard(self, module: Any, mesh: Any, **options: Any) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(module, mesh=mesh, mp_policy=policy, **options)
        # A mean would be over fewer ranks for experts than for the rest.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    def _place_experts(self, weight: Any) -> Any:
        """Whole experts if they go round, and else rows of each."""
        from torch.distributed.tensor import Shard

        shards, sizes = self.experts["shard"].size(), weight.to_local().shape
        if (dim := next((dim for dim, size in enumerate(sizes) if size % shards == 0), None)) is None:
            raise ValueError(f"{shards} ranks cannot shard experts of shape {list(sizes)}; raise --expert-parallel")
        return Shard(dim)


def _is_of_use(record: logging.LogRecord) -> bool:
    """torch warns on every rank that a gather over two dimensions takes two collectives. No pass makes one."""
    return " sequential all_" not in record.getMessage()


def _fill_layer(sharded_apart: set[int], layer: nn.Module, _: object, output: Any) -> None:
    modules = (module for module in layer.modules() if id(module) not in sharded_apart)
    fill_gradients_at(output, (weight for module in modules for weight in module.parameters(recurse=False)))


def fill_gradients_at(output: Any, parameters: Iterable[nn.Parameter]) -> None:
    """FSDP2 reduces only the gradients that exist, and which do can depend on a rank's samples."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]

    def fill(_: Tensor) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    for tensor in tree_leaves(output)[:1]:
        if tensor.requires_grad:
            tensor.register_hook(fill)
