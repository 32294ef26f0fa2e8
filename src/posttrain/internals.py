"""The private parts of torch and transformers that posttrain uses. No other module may name one.

tests/test_internals.py fails when one of them moves or changes its meaning. Importing this loads no transformers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch import _disable_dynamo as disable_dynamo  # unlike torch.compiler.disable, it imports the compiler late
from torch import _scaled_dot_product_flash_attention_for_cpu as cpu_flash_attention
from torch.distributed.distributed_c10d import _resolve_process_group as resolve_process_group
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils.stateless import _reparametrize_module as reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "TorchDispatchMode",
    "cpu_flash_attention",
    "disable_dynamo",
    "reparametrize_module",
    "resolve_process_group",
    "tree_leaves",
]

GLOBAL_FORWARD_HOOKS = _global_forward_pre_hooks, _global_forward_hooks
# Where torch.compile's wrapper and torch's checkpoint wrapper keep their module.
COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"
# Where transformers' layers and torch's checkpoint wrapper keep the `checkpoint` that they call.
CHECKPOINT_FUNCTIONS = "_gradient_checkpointing_func", "checkpoint_fn"
FSDP_ATTRIBUTE_PREFIXES = "__composable_api", "_is_fsdp", "_fsdp"
ITEM_OP, GROUPED_MM_OP = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._grouped_mm.default
set_allocator_settings = torch._C._accelerator_setAllocatorSettings  # takes a whole PYTORCH_ALLOC_CONF


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which also takes plain tensors. An entry may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of those that run before `forward`, and after it."""
    return module._forward_pre_hooks, module._forward_hooks


def version_counter(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counters(tensors: Iterable[Tensor]) -> list[int]:
    """Of tensors that were not made in inference mode."""
    return list(map(attrgetter("_version"), tensors))


def is_fsdp_managed(module: nn.Module) -> bool:
    return vars(module).get("_is_fsdp_managed_module", False)


def fsdp_param_dtype(module: Any) -> torch.dtype | None:
    """Of a module that `fully_shard` was applied to."""
    return module._get_fsdp_state()._mp_policy.param_dtype


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def compile_error() -> type[Exception]:
    """The base of what torch.compile raises when it cannot compile a function."""
    return torch._dynamo.exc.TorchDynamoException


def call_compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Compiled for any size but each tensor's last. Where that fails, torch says why and the function runs as it is."""
    if has_dispatch_mode():  # such as a FLOP counter. torch would give the function up for the rest of the process
        return function(*arguments, **options)
    compiled = _compiled(function)
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.ndim:
            torch._dynamo.mark_static(argument, argument.ndim - 1)
    # One function serves several widths and dtypes, with and without gradients.
    with (
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True, suppress_errors=True),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # later there would be no way back
    ):
        return compiled(*arguments, **options)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A GPU would fuse the two reductions of a norm's backward pass, a fusion that has given wrong gradients.
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})


def flash_forward(query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Sequence[Tensor]:
    """The kernel behind `varlen_attn`, causal. It takes grouped key heads, and aligns the last query with the last key.

    `layout` is the int32 starts of the queries and of the keys, the most of each, the scale, and the window or None.
    Returns the output, the log of each softmax's total [heads, tokens], and the two tensors of its random state.
    """
    options = _flash_options(*layout[4:])
    return torch.ops.aten._flash_attention_forward(query, key, value, *layout[:4], 0.0, True, False, **options)[:4]


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    state: Sequence[Tensor],
    *layout: Any,
) -> Sequence[Tensor]:
    tensors, options = (grad, query, key, value, output, log_total), _flash_options(*layout[4:])
    return torch.ops.aten._flash_attention_backward(*tensors, *layout[:4], 0.0, True, *state, **options)


def _flash_options(scale: float, window: int | None) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": -1 if window is None else window - 1, "window_size_right": 0}


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensor_hooks() -> list[tuple[Any, Any]]:
    """All active pairs. torch shows only the innermost, so they are taken off its stack and put back."""
    autograd, found = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        autograd._pop_saved_tensors_default_hooks()
        found.append(hooks)
    for hooks in reversed(found):
        autograd._push_saved_tensors_default_hooks(*hooks)
    return found


def active_checkpoints() -> tuple[int, bool]:
    """How many non-reentrant checkpoints the caller is inside, and whether it may be inside a reentrant one."""
    count = sum(getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.") for pack, _ in saved_tensor_hooks())
    # A reentrant one first runs as an autograd function, whose forward method has forward-mode gradients off.
    return count, not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def onednn_reorder(weight: Tensor, rows: int) -> Tensor:
    """The weight in oneDNN's own layout, for inputs of about so many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """The public setter would also overwrite the choices of sub-configs."""
    config._attn_implementation_internal = name


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    own = attention_implementation(config)
    try:
        set_attention_implementation(config, name)
        yield
    finally:
        set_attention_implementation(config, own)


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def supports_attention_backend(model: Any) -> bool:
    """Whether its keyword arguments also reach the attention function."""
    return model._supports_attention_backend


def auto_class_takes(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Patterns for the tensors that keep another dtype when the model is loaded in this one."""
    return model._get_dtype_plan(dtype)


def always_fp32_patterns(module: nn.Module) -> list[str]:
    return list(vars(module).get("_keep_in_fp32_modules_strict") or ())


def set_weight_conversions(model: Any, conversions: list[Any]) -> None:
    """Those that `revert_weight_conversion` undoes."""
    model._weight_conversions = conversions


def grouped_mm(inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """transformers' own, which has a fallback for devices without the kernel."""
    return import_module("transformers.integrations.moe")._grouped_mm(inputs, weight, ends)


def apply_gate(experts_class: Any, experts: nn.Module, rows: Tensor) -> Tensor:
    return experts_class._apply_gate(experts, rows)


def gate_of(module: nn.Module) -> Callable[..., Tensor] | None:
    """The method that fused experts call between their two matmuls."""
    return getattr(type(module), "_apply_gate", None)


def set_gate(experts: Any, gate: Callable[[Tensor], Tensor]) -> None:
    experts._apply_gate = gate


def apply_post_expert_norm(experts_class: Any, experts: nn.Module, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts_class._apply_post_expert_norm(experts, rows, expert_ids)


def cached_file_or_none(repository: str, name: str, **options: Any) -> str | None:
    cached_file = import_module("transformers.utils").cached_file
    return cached_file(repository, name, _raise_exceptions_for_missing_entries=False, **options)
