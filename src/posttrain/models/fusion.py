"""Compiles what lies between a layer's matmuls on a GPU: norms, RoPE and gated activations.

Each is the model's own code, compiled alone and once for all layers and lengths. The matmuls, attention and every
patch stay outside the compiler, so packing, adapters, QAT and sharding work as before, and a checkpointed layer still
skips its last matmul when it is recomputed.
"""

import copy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from posttrain import internals
from posttrain.patching import Forward, Kind, computes_as_its_class, patch

# Fewer values take less time than the call of a compiled function, and so small jobs compile nothing.
_LEAST_VALUES = 1 << 21
_ROPE = "apply_rotary_pos_emb"
_IN_FUSED_ATTENTION = ContextVar("in_fused_attention", default=False)


def fuse_layers(model: nn.Module) -> None:
    """In place and for good, for a model of our own. Its weights need not be there yet."""
    for module in model.modules():
        kind = type(module)
        if not kind.__module__.startswith("transformers.models."):
            continue
        if gate := internals.gate_of(module):
            internals.set_gate(module, partial(_fused, gate, module))
        elif not computes_as_its_class(module):
            continue
        elif "Norm" in kind.__name__ and not any(module.children()):
            patch(module, Kind.FASTER, _norm)
        elif kind.__name__.endswith("Attention") and _intercept_rope(sys.modules[kind.__module__]):
            patch(module, Kind.FASTER, _attention)
        elif mlp := next((form for names, form in _MLP_FORMS.items() if _computes(module, names, form)), None):
            patch(module, Kind.FASTER, mlp)


def _fused(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    first = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
    if first is None or torch.compiler.is_compiling() or first.numel() < _LEAST_VALUES:
        return function(*arguments, **options)
    return internals.call_compiled(function, *arguments, **options)


def _norm(norm: nn.Module, _: Forward, /, *arguments: Any, **options: Any) -> Any:
    return _fused(type(norm).forward, norm, *arguments, **options)


def _attention(_: nn.Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*arguments, **options)
    token = _IN_FUSED_ATTENTION.set(True)
    try:
        return forward(*arguments, **options)
    finally:
        _IN_FUSED_ATTENTION.reset(token)


def _intercept_rope(file: Any) -> bool:
    """RoPE is a function of the architecture's file, not a module. Other models of that file still get it as it was."""
    if (own := getattr(file, _ROPE, None)) is None or hasattr(own, "intercepted"):
        return own is not None

    @wraps(own, updated=())
    def rope(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not _IN_FUSED_ATTENTION.get():
            return own(*arguments, **options)
        return _fused(_rope, own, *arguments, **options)

    vars(rope)["intercepted"] = True
    setattr(file, _ROPE, rope)
    return True


def _rope(own: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """With the `kernels` package installed, `own` is a module."""
    return own(*arguments, **options)


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _gated_halves(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    return _gated(activation, *both.chunk(2, -1))


def _mlp(mlp: Any, _: Forward | None, states: Tensor) -> Tensor:
    return mlp.down_proj(_fused(_gated, mlp.act_fn, mlp.gate_proj(states), mlp.up_proj(states)))


def _joint_mlp(mlp: Any, _: Forward | None, states: Tensor) -> Tensor:
    return mlp.down_proj(_fused(_gated_halves, mlp.activation_fn, mlp.gate_up_proj(states)))


_MLP_FORMS = {
    ("gate_proj", "up_proj", "act_fn", "down_proj"): _mlp,
    ("gate_up_proj", "activation_fn", "down_proj"): _joint_mlp,
}


def _computes(module: nn.Module, children: tuple[str, ...], form: Callable[..., Tensor]) -> bool:
    """Whether it is that form of its children, with no clamp, scale or dropout of its own.

    A copy runs, in which each child is another function without weights.
    """
    if set(children) != internals.own_modules(module).keys() or internals.own_parameters(module):
        return False
    stand_in = copy.copy(module)
    vars(stand_in).update({name: partial(torch.add, other=index + 1) for index, name in enumerate(children)})
    stand_in.training = True
    states = torch.linspace(-1000, 1000, 256, device="cpu").view(1, 4, 64)
    try:
        with torch.random.fork_rng([]):
            return torch.equal(type(module).forward(stand_in, states), form(stand_in, None, states))
    except (TypeError, RuntimeError, AttributeError):  # it wants more arguments, its true width or a child's weight
        return False
