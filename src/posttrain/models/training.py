"""Patches for a model in training. They may come before or after QAT and LoRA."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from posttrain.models.routing import checkpoint_contexts
from posttrain.patching import Forward, Kind, patch, using_parameters


def checkpoint_layer(layer: nn.Module) -> None:
    """Gradient checkpointing. Unlike transformers' own switch, it works in eval mode, where dropout is off."""
    patch(layer, Kind.CHECKPOINT, _checkpointed)


def autocast_experts(experts: nn.Module) -> None:
    """Grouped matmuls ignore autocast, and would multiply in the masters' fp32."""
    patch(experts, Kind.AUTOCAST, _with_cast_weights)


def _checkpointed(_: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=checkpoint_contexts)


def _with_cast_weights(experts: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    device = experts.down_proj.device.type
    if not torch.is_autocast_enabled(device):
        return forward(*args, **kwargs)
    dtype = torch.get_autocast_dtype(device)
    cast = {name: weight.to(dtype) for name, weight in experts.named_parameters(recurse=False)}
    with using_parameters(experts, cast):
        return forward(*args, **kwargs)
