"""Packed models for rollouts, teachers and references: made from a model in training, and kept in step with it."""

from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import nn

from posttrain.internals import FSDP_ATTRIBUTE_PREFIXES
from posttrain.quant.mxfp4 import MXFP4Tensor
from posttrain.quant.packed import PackedModule, for_inference, make_packed
from posttrain.quant.selection import own_class, unwrapped
from posttrain.quant.weights import Dense, Quantized, is_sharded, list_weights

Model = TypeVar("Model", bound=nn.Module)


def pack_model(model: Model) -> Model:
    """Replace the weights that have QAT on (without any, the experts) by packed ones, in place, and freeze it."""
    if any(map(is_sharded, model.parameters())) or any(
        own_class(module) is not type(module) for module in model.modules()
    ):
        raise ValueError("a sharded model cannot be packed in place; use packed_copy")
    for module, weights in _by_module(list_weights(model)).items():
        make_packed(module, {weight.attribute: weight.read() for weight in weights})
    for_inference(model)
    return model


def packed_copy(model: Model, dtype: torch.dtype | None = None) -> Model:
    """A frozen copy in eval mode, packed as `pack_model` would, that shares no memory with the model.

    No dense copy of a quantized weight is made. Other parameters take `dtype`, or else the one that the model computes
    with. The copy of an FSDP2 model is whole on each rank, and every rank must make the call. The wrappers of
    DistributedDataParallel and torch.compile are left behind.
    """
    model = unwrapped(model)
    weights = list_weights(model, dtype)
    to_pack = _by_module(weights)
    copies: dict[int, Any] = {}
    for weight in weights.values():
        if isinstance(weight, Dense):
            tensor = weight.read().clone()
            is_parameter = isinstance(weight.tensor, nn.Parameter)
            copies[id(weight.tensor)] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        elif weight.module in to_pack:
            copies[id(getattr(weight.module, weight.attribute))] = nn.Parameter(
                torch.empty(weight.shape, device="meta")
            )
    _copy_modules(model, copies)
    for module, own in to_pack.items():
        make_packed(copies[id(module)], {weight.attribute: weight.read() for weight in own})
    for_inference(copies[id(model)])
    return copies[id(model)]


@torch.no_grad()
def refresh_packed(packed: nn.Module, model: nn.Module) -> None:
    """Give `packed` the current weights of `model`. Its tensors keep their addresses, so CUDA graphs stay valid.

    If `model` is sharded, every rank must make the call. Models that do not match raise before anything is written.
    """
    sources, targets = list_weights(unwrapped(model)), list_weights(unwrapped(packed))
    for name in {**sources, **targets}:
        source, target = sources.get(name), targets.get(name)
        if source is None or target is None:
            raise ValueError(f"cannot refresh: only {'the packed copy' if source is None else 'the model'} has {name}")
        is_packed = isinstance(target, Quantized) and isinstance(target.module, PackedModule)
        if isinstance(source, Quantized) != is_packed or type(source) is not type(target):
            raise ValueError(f"cannot refresh: {name} must be both quantized in the model and packed in the copy")
        if source.shape != target.shape:
            raise ValueError(f"cannot refresh: {name} is {list(source.shape)}, but {list(target.shape)} in the copy")
    for name, source in sources.items():
        new, old = source.read(), targets[name].read()
        if isinstance(new, MXFP4Tensor) and isinstance(old, MXFP4Tensor):
            old.codes.copy_(new.codes)
            old.scales.copy_(new.scales)
        else:
            old.copy_(new)  # type: ignore[union-attr, arg-type]


def _by_module(weights: dict[str, Dense | Quantized]) -> dict[nn.Module, list[Quantized]]:
    """The weights that are yet to be packed."""
    modules: dict[nn.Module, list[Quantized]] = {}
    for weight in weights.values():
        if isinstance(weight, Quantized) and not isinstance(weight.module, PackedModule):
            modules.setdefault(weight.module, []).append(weight)
    return modules


def _copy_modules(model: nn.Module, copies: dict[int, Any]) -> None:
    """`deepcopy(model, copies)`, less FSDP2 and compiled wrappers, which would go on calling the source."""
    modules = [module for module in model.modules() if unwrapped(module) is module]
    copies |= {id(module): object.__new__(own_class(module)) for module in modules}
    copies |= {id(module): copies[id(unwrapped(module))] for module in model.modules()}
    # Tables of hooks are copied whole and pruned afterwards, so that copied handles still refer to them.
    tables = [table for module in modules for key, table in vars(module).items() if _is_hook_table(key, table)]
    from_fsdp = [(table, handle) for table in tables for handle, hook in table.items() if _is_from_fsdp(hook)]
    copies |= {id(table[handle]): None for table, handle in from_fsdp}
    for module in modules:
        state = {
            key: value
            for key, value in nn.Module.__getstate__(module).items()
            if not key.startswith(FSDP_ATTRIBUTE_PREFIXES)
        }
        vars(copies[id(module)]).update(deepcopy(state, copies))
    for table, handle in from_fsdp:
        del copies[id(table)][handle]


def _is_hook_table(key: str, value: object) -> bool:
    return key.endswith("_hooks") and isinstance(value, dict)


def _is_from_fsdp(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
