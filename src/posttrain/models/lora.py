"""New LoRA adapters to train, on linear layers and on fused experts."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.internals import grouped_mm
from posttrain.models.architecture import is_multimodal
from posttrain.parallel.experts import own_experts
from posttrain.patching import Forward, Kind, patch, patched
from posttrain.quant.experts import run_experts
from posttrain.quant.selection import is_experts

# Layers whose weight is read without calling them: by Mamba's scan, and by these models' fused kernels.
_TIME_STEP = ".dt_proj"
_STATE_SPACE_OUTPUT = ".out_proj"
_STATE_SPACE_MODELS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# What checkpoints call the matrices that transformers joins into each of the experts' weights.
_EXPERT_MATRICES = {
    "gate_up_proj": ({"gate_proj", "up_proj"}, {"w1", "w3"}),
    "down_proj": ({"w2"},),
}
_RANK_MULTIPLE = 8  # grouped matmuls need rows of a multiple of 16 bytes


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise ValueError("adapters need peft; install posttrain with its lora extra") from error
    return peft


def add_lora(model: Any, rank: int, targets: Sequence[str], seed: int) -> Any:
    """In place, with alpha equal to twice the rank. Returns peft's wrapper, which can save and merge the adapters.

    Without `targets`, every linear layer but the head gets one, and so does every expert.
    """
    peft = import_peft()
    targets = () if list(targets) == ["all-linear"] else targets  # as peft and TRL call the default
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(targets) or "all-linear",
        exclude_modules=None if targets else _unfit_layers(model) or None,
        target_parameters=_expert_weights(model, set(targets)) or None,
    )
    with torch.random.fork_rng([]):  # peft draws on the CPU
        torch.default_generator.manual_seed(seed)
        wrapped = peft.get_peft_model(model, config)
    _warn_of_missed(wrapped.base_model, targets)
    if is_multimodal(model.config):  # short names would also match the towers, once the adapter is on the whole model
        wrapped.active_peft_config.target_modules = set(wrapped.base_model.targeted_module_names)
    keep_experts_low_rank(model)
    return wrapped


def keep_experts_low_rank(model: Any) -> None:
    """peft would add the update to all experts' weights in every pass, and keep that copy for the backward pass."""
    for module in model.modules():
        if hasattr(module, "parameter_name") and is_experts(module.get_base_layer()):
            patch(module, Kind.FASTER, _experts_forward)


def _warn_of_missed(tuner: Any, targets: Sequence[str]) -> None:
    """peft speaks only if no target at all is found. It is no error, since people use one list for many models."""
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    for stack in tuner.targeted_parameter_names:
        names += [name for matrices in _EXPERT_MATRICES.get(stack.rpartition(".")[2], ()) for name in matrices]
    if missed := [target for target in targets if not any(f".{target}." in f".{name}." for name in names)]:
        warnings.warn(f"these lora_targets name no layer of the text model: {', '.join(missed)}", stacklevel=2)


def _unfit_layers(model: Any) -> list[str]:
    """Linear layers that are never called, or that give more or other than a matmul, as some routers do."""
    is_state_space = model.config.model_type in _STATE_SPACE_MODELS
    uncalled = (_TIME_STEP, _STATE_SPACE_OUTPUT) if is_state_space else _TIME_STEP
    layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return [name for name, layer in layers.items() if name.endswith(uncalled) or not _is_plain_linear(layer)]


def _is_plain_linear(layer: nn.Linear) -> bool:
    if type(layer).forward is nn.Linear.forward:
        return True
    weights = {name: tensor.to("meta") for name, tensor in layer.state_dict().items()}
    try:
        output = torch.func.functional_call(layer, weights, weights["weight"].new_empty(1, layer.in_features))
    except RuntimeError:
        return False
    return isinstance(output, Tensor) and output.shape == (1, layer.out_features)


def _expert_weights(model: nn.Module, targets: set[str]) -> list[str]:
    """The full names of the stacks of experts' matrices that `targets` names; without any targets, all."""

    def is_named(module_name: str, attribute: str) -> bool:
        by_matrices = any(matrices <= targets for matrices in _EXPERT_MATRICES.get(attribute, ()))
        return by_matrices or any(f".{module_name}.{attribute}".endswith(f".{target}") for target in targets)

    return [
        f"{name}.{attribute}"
        for name, module in model.named_modules()
        if "Expert" in type(module).__name__
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and (not targets or is_named(name, attribute))
    ]


def _experts_forward(
    outer: Any, forward: Forward, /, hidden: Tensor, *routing: Tensor, **named_routing: Tensor
) -> Tensor:
    """`outer` is the first of peft's nested wrappers, each of which adapts one weight."""
    if outer.merged or outer.disable_adapters or named_routing:
        return forward(hidden, *routing, **named_routing)
    wrappers = {module.parameter_name: module for module in outer.modules() if hasattr(module, "parameter_name")}
    experts, device = outer.get_base_layer(), hidden.device.type
    total, own = len(experts.down_proj), own_experts(experts)

    def matmul(name: str, inputs: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else experts.down_proj.dtype
        weight = getattr(experts, name).to(dtype)
        outputs = grouped_mm(inputs, weight if experts.is_transposed else weight.mT, ends)
        if name in wrappers:
            down, up, scaling = _factors(wrappers[name], total, own or slice(None), dtype)
            outputs = outputs.add(grouped_mm(grouped_mm(inputs, down.mT, ends), up, ends), alpha=scaling)
        if bias is not None:
            rows = torch.arange(len(inputs), device=ends.device, dtype=ends.dtype)
            outputs = outputs + bias.to(dtype)[torch.searchsorted(ends, rows, right=True)]
        return outputs

    def low_rank(_: Any, __: Forward, /, *inputs: Tensor) -> Tensor:
        return run_experts(experts, len(experts.down_proj), matmul, *inputs)

    if own is None:
        return low_rank(experts, forward, hidden, *routing)
    with patched(experts, Kind.FASTER, low_rank):  # their call gathers their weights, and brings them their tokens
        return experts(hidden, *routing)


def _factors(wrapper: Any, experts: int, own: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """[E, rank, in] and [E, rank, out] of the `own` experts, from peft's [E * rank, in] and [out, rank * E]."""
    (adapter,) = wrapper.active_adapters
    down = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 1, 0)
    if not wrapper.get_base_layer().is_transposed and not getattr(wrapper, "_did_swap_in_out_features", False):
        down, up = up, down  # older releases of peft take every stack for [E, in, out]
    padding = (0, 0, 0, -down.shape[1] % _RANK_MULTIPLE)
    down, up = (nn.functional.pad(factor[own].to(dtype), padding).contiguous() for factor in (down, up))
    return down, up, wrapper.scaling[adapter]
