"""Quantization-aware training: modules compute with weights rounded to MXFP4, and the masters get the gradient."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from posttrain import internals
from posttrain.patching import (
    Forward,
    Kind,
    find_patch,
    patch,
    unpatch,
    using_parameters,
)
from posttrain.quant.experts import run_experts
from posttrain.quant.fp8.linear import fp8_grouped_linear, fp8_linear
from posttrain.quant.mxfp4 import ScaleRule, check_quantizable, fake_quantize
from posttrain.quant.selection import Choice, input_dim, join, named_modules, select, weight_names

# "dequantized" leaves the matmul to the module, in its own dtype. "fp8" multiplies in E4M3.
Compute = Literal["dequantized", "fp8"]


@dataclass(frozen=True)
class QATSetting:
    """One module's patch."""

    weights: tuple[str, ...]
    dim: int
    scale_rule: ScaleRule
    compute: Compute

    def __call__(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.compute == "fp8":
            return (_fp8_linear if isinstance(module, nn.Linear) else _fp8_experts)(module, self, *args, **kwargs)
        # Never cached: fused optimizers change a weight without advancing its version.
        masters = [getattr(module, name) for name in self.weights]
        rounders = [partial(fake_quantize, master, self.dim, self.scale_rule) for master in masters]
        rounded = [rounder() for rounder in rounders]
        saving = _reround_in_backward(zip(rounded, rounders, strict=True)) if _should_reround(module) else nullcontext()
        with using_parameters(module, dict(zip(self.weights, rounded, strict=True))), saving:
            return forward(*args, **kwargs)


def enable_qat(
    model: nn.Module,
    *,
    experts: Choice = True,
    linears: Choice = False,
    scale_rule: ScaleRule = "rceil",
    compute: Compute = "dequantized",
) -> list[str]:
    """Make the chosen modules compute with MXFP4 weights, in place, and return their names.

    `experts` and `linears` are True, False, or patterns such as "o_proj" and "layers.3.*" for the end of a module's
    name. `linears=True` leaves out the output head, routers, adapters and tied weights. Parameters and state-dict keys
    stay as they are. A further call adds modules or changes their settings. A call that fails changes nothing.
    """
    if compute not in get_args(Compute):
        raise ValueError(f"compute must be 'dequantized' or 'fp8', got {compute!r}")
    chosen = select(model, experts, linears)
    for name, module in chosen.items():
        for attribute in weight_names(module):
            check_quantizable(join(name, attribute), getattr(module, attribute), input_dim(module), scale_rule)
    for module in chosen.values():
        patch(module, Kind.QAT, QATSetting(weight_names(module), input_dim(module), scale_rule, compute))
    return list(chosen)


def disable_qat(model: nn.Module) -> list[str]:
    """Compute with the master weights again. Returns the names of the modules that had QAT on."""
    enabled = {name: module for name, module in named_modules(model) if qat_setting(module)}
    for module in enabled.values():
        unpatch(module, Kind.QAT)
    return list(enabled)


def qat_setting(module: nn.Module) -> QATSetting | None:
    return find_patch(module, Kind.QAT)


def _fp8_linear(module: Any, setting: QATSetting, input: Tensor) -> Tensor:
    out = fp8_linear(input, module.weight, setting.scale_rule)
    return out if module.bias is None else (out + module.bias).to(out.dtype)


def _fp8_experts(
    module: Any, setting: QATSetting, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def matmul(name: str, inputs: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        out = fp8_grouped_linear(inputs, getattr(module, name).movedim(setting.dim, -1), ends, setting.scale_rule)
        if bias is None:
            return out
        experts = torch.searchsorted(ends, torch.arange(len(out), device=ends.device, dtype=ends.dtype), right=True)
        return (out + bias[experts]).to(out.dtype)

    return run_experts(module, len(module.down_proj), matmul, hidden_states, top_k_index, top_k_weights)


def _should_reround(module: nn.Module) -> bool:
    """Under FSDP2, autograd would hold every layer's rounded weights, unsharded, until the backward pass.

    Not under other saved-tensor hooks, which ours would displace: checkpointing saves no weights anyway.
    """
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and internals.is_fsdp_managed(module)
        and not internals.saved_tensor_hooks()
    )


def _reround_in_backward(weights: Iterable[tuple[Tensor, Callable[[], Tensor]]]) -> saved_tensors_hooks:
    """Within it, autograd saves no view of these weights, but calls the function beside each to make it again."""
    makers = {weight.untyped_storage().data_ptr(): make for weight, make in weights}
    # Only saved views refer to these, so a weight is made once for all of its views, and freed with the last.
    shared: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        address = tensor.untyped_storage().data_ptr()
        if address not in makers:
            saved = tensor.detach()  # an output that kept its grad_fn would never be freed
            return lambda: saved
        make = shared.setdefault(address, cache(makers[address]))
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: make().as_strided(*view)

    return saved_tensors_hooks(pack, lambda restore: restore())
