"""Quantization-aware training: modules compute with weights rounded to MXFP4, and the masters get the gradient."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from posttrain.quant.experts import run_experts
from posttrain.quant.fp8 import fp8_linear
from posttrain.quant.mxfp4 import ScaleRule, check_quantizable, fake_quantize
from posttrain.quant.rerounding import reround_in_backward, should_reround
from posttrain.quant.selection import Choice, input_dim, join, named_modules, select, weight_names

# "dequantized" leaves the product to the module, in its own dtype. "fp8" multiplies in E4M3.
Compute = Literal["dequantized", "fp8"]


@dataclass(frozen=True)
class QATSetting:
    weights: tuple[str, ...]
    dim: int
    scale_rule: ScaleRule
    compute: Compute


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
        if qat_setting(module) is None:
            module.forward = partial(_forward, module, vars(module).get("forward"))
        vars(module)["_qat"] = QATSetting(weight_names(module), input_dim(module), scale_rule, compute)
    return list(chosen)


def disable_qat(model: nn.Module) -> list[str]:
    """Compute with the master weights again. Returns the names of the modules that had QAT on."""
    enabled = {name: module for name, module in named_modules(model) if qat_setting(module)}
    for module in enabled.values():
        module._qat = None
        # Under a wrapper that came later, ours stays and passes calls through.
        if getattr(module.forward, "func", None) is _forward:
            earlier = vars(module).pop("forward").args[1]
            del module._qat
            if earlier is not None:
                module.forward = earlier
    return list(enabled)


def qat_setting(module: nn.Module) -> QATSetting | None:
    return vars(module).get("_qat")


def _forward(module: Any, earlier: Callable[..., Tensor] | None, *args: Any, **kwargs: Any) -> Tensor:
    setting, inner = module._qat, earlier or partial(type(module).forward, module)
    if setting is None:
        return inner(*args, **kwargs)
    if setting.compute == "fp8":
        return (_fp8_linear if isinstance(module, nn.Linear) else _fp8_experts)(module, *args, **kwargs)
    # Never cached: fused optimizers change a weight without advancing its version.
    masters = [module._parameters[name] for name in setting.weights]
    rounders = [partial(fake_quantize, master, setting.dim, setting.scale_rule) for master in masters]
    rounded = [rounder() for rounder in rounders]
    try:
        _put(module, setting.weights, rounded)  # for this call only, where every experts back end looks
        with reround_in_backward(zip(rounded, rounders, strict=True)) if should_reround(module) else nullcontext():
            return inner(*args, **kwargs)
    finally:
        _put(module, setting.weights, masters)


def _put(module: Any, names: tuple[str, ...], weights: list[Tensor]) -> None:
    for name, weight in zip(names, weights, strict=True):
        module._parameters[name] = weight


def _fp8_linear(module: Any, input: Tensor) -> Tensor:
    out = fp8_linear(input, module.weight, module._qat.scale_rule)
    return out if module.bias is None else (out + module.bias).to(out.dtype)


# The sizes of the groups are data. Unlike torch.compiler.disable, this form imports the compiler only when called.
@torch._disable_dynamo
def _fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def product(name: str, inputs: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        sizes = [end - start for start, end in pairwise([0, *ends.tolist()])]
        weight = getattr(module, name).movedim(module._qat.dim, -1)
        # Indexing instead of unbinding would make a gradient of the whole tensor's size for each expert.
        routed = zip(inputs.split(sizes), weight.unbind(), strict=True)
        rule = module._qat.scale_rule
        out = torch.cat([fp8_linear(rows, matrix, rule) for rows, matrix in routed if len(rows) or not len(inputs)])
        if bias is None:
            return out
        return (out + bias.repeat_interleave(ends.new_tensor(sizes), 0, output_size=len(out))).to(out.dtype)

    return run_experts(module, len(module.down_proj), product, hidden_states, top_k_index, top_k_weights)
