"""Splits any causal language model at its output layer, and proves that the split is right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from posttrain.losses import Head

_PROBE_TOKENS = 8
_ACTIVE_HOOKS: ContextVar[tuple[object, ...]] = ContextVar("active_hooks", default=())


def last_hidden_states(model: Any, input_ids: Tensor, **inputs: Any) -> Tensor:
    """[B, L, H]: exactly what the model's output layer would receive. No logits are computed."""
    seen: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][..., :0, :]

    with own_hook(output_layer(model).register_forward_pre_hook, intercept):
        model(input_ids=input_ids, **inputs)
    return _only_call(seen, model)


def output_layer(model: Any) -> Any:
    layer = model.get_output_embeddings()
    if layer is None or not isinstance(getattr(layer, "weight", None), Tensor):
        raise ValueError(f"{type(model).__name__} has no linear output layer")
    return layer


def probe_head(model: Any, device: torch.device | None = None) -> Head:
    """The model's head, checked against its own logits in one forward pass, or a ValueError that says what differs.

    The scale and the softcap are measured, not read from the config: some outputs of the layer are replaced by known
    values, and the logits show what the model does to them.
    """
    calls: list[tuple[Tensor, Tensor, Head]] = []

    def inject(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output.to(torch.float32, copy=True)
        output[0, -1] = _ramp(output.shape[-1], output.device)
        calls.append((arguments[0][0, :-1], output[0, -1].clone(), linear_part(layer)))
        return output

    device = device or model.device
    input_ids = torch.arange(1, _PROBE_TOKENS + 1, device=device) % output_layer(model).weight.shape[0]
    with torch.no_grad(), own_hook(output_layer(model).register_forward_hook, inject):
        logits = model(input_ids=input_ids[None], use_cache=False).logits[0].float()
    hidden, ramp, head = _only_call(calls, model)

    name, vocab_size = type(model).__name__, logits.shape[-1]
    if not logits[:-1].isfinite().any():
        raise ValueError(f"{name} gives logits that are not finite")
    scale, ceiling = float(logits[-1, 0] / ramp[0]), float(logits[-1, 1])
    head = replace(head, scale=scale, softcap=ceiling if ceiling < 1e-3 * scale * float(ramp[1]) else None)
    if not (scale > 0 and torch.allclose(head.finish(ramp[:vocab_size]), logits[-1], rtol=1e-2, atol=0)):
        raise ValueError(f"{name} changes its logits by more than a scale and a softcap, which a Head cannot express")
    with torch.no_grad():
        ours, own = head.logits(hidden)[:, :vocab_size].float(), logits[:-1]
    error = float(torch.linalg.vector_norm((ours - own).where(ours != own, 0)) / own.nan_to_num(0, 0, 0).norm())
    if not error <= (2e-2 if hidden.dtype.itemsize == 2 or torch.is_autocast_enabled(device.type) else 1e-3):
        raise ValueError(
            f"the output layer of {name} is not the linear map that its weight describes "
            f"(logits differ by {error:.1%}); merge or remove whatever wraps it"
        )
    # Read again outside no_grad, so that an adapter on the head stays trainable.
    return replace(linear_part(output_layer(model)), scale=head.scale, softcap=head.softcap)


def _ramp(size: int, device: torch.device) -> Tensor:
    """A tiny value, which shows the scale; a huge one, which shows the softcap; then a spread to check both on."""
    ramp = torch.linspace(-90.0, 110.0, size, device=device)
    ramp[0], ramp[1] = 2.0**-14, 2.0**40
    return ramp


def linear_part(layer: Any) -> Head:
    """The layer's weight and bias, with any unmerged LoRA update added."""
    weight = layer.weight
    if hasattr(layer, "lora_A") and not (layer.merged or layer.disable_adapters):
        for adapter in layer.active_adapters:
            if adapter in layer.lora_A:
                weight = weight + layer.get_delta_weight(adapter).to(weight.dtype)
    return Head(weight, getattr(layer, "bias", None))


@contextmanager
def own_hook(register: Callable[..., Any], hook: Callable[..., Tensor]) -> Iterator[None]:
    """A hook for this caller alone: an offloaded teacher has several forward passes under way at once."""
    token = _ACTIVE_HOOKS.set((*_ACTIVE_HOOKS.get(), hook))
    try:
        with register(lambda *arguments: hook(*arguments) if hook in _ACTIVE_HOOKS.get() else None):
            yield
    finally:
        _ACTIVE_HOOKS.reset(token)


def _only_call(calls: list[Any], model: Any) -> Any:
    if len(calls) != 1:
        raise ValueError(
            f"{type(model).__name__} calls its output layer {len(calls)} times in a forward pass, not once"
        )
    return calls[0]
