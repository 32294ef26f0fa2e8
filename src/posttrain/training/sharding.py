"""FSDP2, autocast and gradient checkpointing for a model whose head is used outside its forward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from posttrain.training.world import World

T = TypeVar("T")


class Root(nn.Module):
    """Its forward pass is any function. Under FSDP2 the embedding and the head are whole while that runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()


def sharder(world: World, dtype: torch.dtype) -> Callable[[nn.Module], None]:
    """Shards a layer, or last of all the root. Gradients are averaged over the ranks, in fp32."""
    if not world.distributed:
        return lambda module: None
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module) -> None:
        if not isinstance(module, Root):
            module.register_forward_hook(_give_every_weight_a_gradient)
        fully_shard(module, mesh=mesh, mp_policy=policy)

    return shard


def whole(tensor: Tensor) -> Tensor:
    """If the tensor is sharded, every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def recompute_in_backward(layer: nn.Module) -> None:
    """Unlike transformers' own switch, this works in eval mode, where dropout is off."""
    layer.forward = partial(_checkpointed, layer)


def follow_autocast(experts: nn.Module) -> None:
    """Grouped products ignore autocast, and would multiply in the masters' fp32. QAT must be enabled after this."""
    experts.forward = partial(_with_cast_weights, experts)


def _with_cast_weights(experts: Any, *arguments: Any, **options: Any) -> Any:
    weights, device = dict(experts._parameters), experts.down_proj.device.type
    try:
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            experts._parameters.update({name: each.to(dtype) for name, each in weights.items() if each is not None})
        return type(experts).forward(experts, *arguments, **options)
    finally:
        experts._parameters.update(weights)


def _checkpointed(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    forward = partial(type(layer).forward, layer, **options)
    return checkpoint(forward, *arguments, use_reentrant=False) if torch.is_grad_enabled() else forward(*arguments)


def _give_every_weight_a_gradient(layer: nn.Module, _: Any, output: Any) -> None:
    """FSDP2 reduces only the gradients that exist, and which do can depend on a rank's samples."""
    parameters = [parameter for parameter in layer.parameters() if parameter.requires_grad]

    def fill(_: Tensor) -> None:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    for tensor in tree_leaves(output)[:1]:
        if tensor.requires_grad:
            tensor.register_hook(fill)
