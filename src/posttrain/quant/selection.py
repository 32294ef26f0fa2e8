"""Finds the modules of a model whose weights can be MXFP4, by what they hold and without importing transformers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from posttrain.internals import CHECKPOINTED_MODULE, COMPILED_MODULE, own_modules, own_parameters

# True for all, False for none, or shell-style patterns for the end of a module's name.
Choice = bool | str | Sequence[str]

_WRAPPERS = re.compile(rf"(^|\.)({COMPILED_MODULE}|{CHECKPOINTED_MODULE})(?=\.|$)")


def named_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Under the names of the state dict, which `torch.compile` and checkpoint wrappers would otherwise lengthen."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        yield _WRAPPERS.sub("", name).lstrip("."), module


def unwrapped(module: Any) -> Any:
    """From inside the wrappers of DistributedDataParallel and torch.compile."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = own_modules(module).get(COMPILED_MODULE) if isinstance(module, nn.Module) else None
    return module if compiled is None else unwrapped(compiled)


def join(module_name: str, attribute: str) -> str:
    return f"{module_name}.{attribute}" if module_name else attribute


def own_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before `fully_shard` made a subclass of it."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def is_experts(module: nn.Module) -> bool:
    """Whether it holds dense, fused experts behind transformers' common interface."""
    return "is_transposed" in vars(module) and getattr(own_parameters(module).get("down_proj"), "ndim", 0) == 3


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """The matrices of a linear layer or of fused experts, in the order of use."""
    if "is_transposed" not in vars(module):
        return ("weight",)
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def input_dim(module: nn.Module) -> int:
    """The axis that matmuls sum over, and so the one that tiles run along."""
    return -2 if vars(module).get("is_transposed") else -1


def select(model: nn.Module, experts: Choice, linears: Choice) -> dict[str, nn.Module]:
    modules = dict(named_modules(model))
    fused = {name: module for name, module in modules.items() if is_experts(module)}
    # A subclass may do anything with its weight, and nn.MultiheadAttention reads its own without calling it.
    plain = {name: module for name, module in modules.items() if own_class(module) is nn.Linear}
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    usual = {
        name: module
        for name, module in plain.items()
        if module is not head and owners[id(module.weight)] == 1 and not _is_router_or_adapter(name)
    }
    chosen = _matching("experts", experts, fused, fused) | _matching("linears", linears, plain, usual)
    if not chosen:
        hint = "; pass linears=True to enable_qat, or name the linear layers" if usual and not linears else ""
        raise ValueError(f"nothing to quantize: no fused MoE experts or chosen layers in {type(model).__name__}{hint}")
    for name, module in chosen.items():
        for attribute in weight_names(module):
            if attribute not in own_parameters(module) or owners[id(own_parameters(module)[attribute])] != 1:
                raise ValueError(f"cannot quantize {join(name, attribute)}: it is tied to another weight, or computed")
    return chosen


def _is_router_or_adapter(name: str) -> bool:
    parts = name.split(".")
    return parts[-1] in ("gate", "shared_expert_gate") or any(p == "router" or p.startswith("lora_") for p in parts)


def _matching(
    option: str, choice: Choice, candidates: dict[str, nn.Module], usual: dict[str, nn.Module]
) -> dict[str, nn.Module]:
    if isinstance(choice, bool):
        return usual if choice else {}
    patterns = [choice] if isinstance(choice, str) else choice
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{option} must be True, False, a pattern or a list of patterns, got {choice!r}")
    chosen: dict[str, nn.Module] = {}
    for pattern in patterns:
        found = {name: module for name, module in candidates.items() if fnmatchcase(f".{name}", f"*.{pattern}")}
        if not found:
            example = f", such as {next(iter(candidates))}" if candidates else ""
            raise ValueError(f"{pattern!r} matches none of the model's {len(candidates)} {option}{example}")
        chosen |= found
    return chosen
