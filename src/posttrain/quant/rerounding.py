"""Keeps QAT from undoing FSDP2: autograd would hold every layer's rounded weights, unsharded, until backward."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def should_reround(module: nn.Module) -> bool:
    """Not under other saved-tensor hooks, which ours would displace: checkpointing saves no weights anyway."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and vars(module).get("_is_fsdp_managed_module", False)
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


def reround_in_backward(weights: Iterable[tuple[Tensor, Callable[[], Tensor]]]) -> saved_tensors_hooks:
    """Within it, autograd saves no view of these weights, but calls the function beside each to make it again."""
    makers = {weight.untyped_storage().data_ptr(): make for weight, make in weights}
    # Only saved views refer to these, so a weight is made once for all of its views, and freed with the last.
    shared: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        address = tensor.untyped_storage().data_ptr()
        if address not in makers:
            saved = tensor.detach()  # an output that kept its grad_fn would never be freed
            return lambda: saved
        make, view = shared.setdefault(address, cache(makers[address])), _geometry(tensor)
        return lambda: make().as_strided(*view)

    return saved_tensors_hooks(pack, lambda restore: restore())


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())
