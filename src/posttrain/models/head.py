"""Splits any causal language model at its output layer, and proves that the split is right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from posttrain.losses import Head
from posttrain.patching import without_training

_PROBE_TOKENS = 8
_ACTIVE_HOOKS: ContextVar[tuple[object, ...]] = ContextVar("active_hooks", default=())


class _Finish(NamedTuple):
    """What a model does to the results of its output layer."""

    scale: float
    softcap: float | None
    vocab_size: int | None  # if it keeps only the first so many


_finishes: WeakKeyDictionary[nn.Module, _Finish] = WeakKeyDictionary()


def hidden_and_head(model: Any, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Head]:
    """One forward pass without logits: hidden states [B, L, H], and the head that makes the model's logits of them.

    The first call for a model also runs `probe_head`. Call it in every step, since an adapter's head is a copy.
    """
    with without_logits(model.module if isinstance(model, DistributedDataParallel) else model) as read:
        logits = model(input_ids=input_ids, **{"use_cache": False} | inputs).logits
    hidden, head = read(logits)
    return hidden[:, -input_ids.shape[1] :], head  # prompt tuning puts tokens of its own in front


@contextmanager
def without_logits(model: Any) -> Iterator[Callable[[Tensor], tuple[Tensor, Head]]]:
    """The forward pass within it gives empty logits. Yields a function from those to the hidden states and the head."""
    layer = output_layer(model)
    if layer not in _finishes:
        with without_training(model.modules()):
            _finishes[layer] = _probe(model, model.device)
    scale, softcap, vocab_size = _finishes[layer]

    def read(logits: Tensor) -> tuple[Tensor, Head]:
        hidden = _only_call(seen, model)
        if sharded := [module for module in (layer, model) if hasattr(module, "unshard")]:
            # FSDP2 may have freed the weight, and it prepares only for a backward pass that goes through its outputs.
            sharded[0].unshard()
            hidden = hidden + logits.sum().to(hidden.dtype)
        hidden, weight, bias = _as_one_matmul(hidden, layer)
        if vocab_size is not None:
            weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
        return hidden, Head(weight, bias, scale, softcap)

    with _intercepting(layer) as seen:
        yield read


def last_hidden_states(model: Any, input_ids: Tensor, **inputs: Any) -> Tensor:
    """[B, L, H]: exactly what the model's output layer would receive. No logits are computed."""
    with _intercepting(output_layer(model)) as seen:
        model(input_ids=input_ids, **inputs)
    return _only_call(seen, model)


@contextmanager
def _intercepting(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collects the layer's inputs, and gives it none of their tokens."""
    seen: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][..., :0, :]

    with own_hook(layer.register_forward_pre_hook, intercept):
        yield seen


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
    scale, softcap, _ = _probe(model, device or model.device)
    return replace(linear_part(output_layer(model)), scale=scale, softcap=softcap)


@torch.no_grad()
def _probe(model: Any, device: torch.device) -> _Finish:
    layer, name = output_layer(model), type(model).__name__
    linears: list[Tensor] = []
    outputs: list[Any] = []

    def project(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        linears.append(linear_part(layer).logits(arguments[0][0, :-1]))

    def inject(_: nn.Module, __: object, output: Tensor) -> Tensor:
        output = output.to(torch.float32, copy=True)
        output[0, -1] = _ramp(output.shape[-1], output.device)
        return output

    # FSDP2 has the weight whole only within the layer's call, and may round the logits as they leave the model.
    unrounded = partial(model.register_forward_hook, prepend=True)
    input_ids = probe_tokens(model, device)
    with (
        own_hook(layer.register_forward_pre_hook, project),
        own_hook(layer.register_forward_hook, inject),
        own_hook(unrounded, lambda _, __, output: outputs.append(output))
        if hasattr(model, "unshard")
        else nullcontext(),
    ):
        outputs.append(model(input_ids=input_ids, use_cache=False))
    linear, logits = _only_call(linears, model), outputs[0].logits[0].float()
    ramp, vocab_size = _ramp(linear.shape[-1], logits.device), logits.shape[-1]

    if not logits[:-1].isfinite().any():
        raise ValueError(f"{name} gives logits that are not finite")
    scale, ceiling = float(logits[-1, 0] / ramp[0]), float(logits[-1, 1])
    head = Head(layer.weight, scale=scale, softcap=ceiling if ceiling < 1e-3 * scale * float(ramp[1]) else None)
    if not (scale > 0 and torch.allclose(head.finish(ramp[:vocab_size]), logits[-1], rtol=1e-2, atol=0)):
        raise ValueError(f"{name} changes its logits by more than a scale and a softcap, which a Head cannot express")
    ours, own = head.finish(linear)[:, :vocab_size].to(logits), logits[:-1]
    error = float(torch.linalg.vector_norm((ours - own).where(ours != own, 0)) / own.nan_to_num(0, 0, 0).norm())
    if not error <= (2e-2 if linear.dtype.itemsize == 2 else 1e-3):
        raise ValueError(
            f"the output layer of {name} is not the linear map that its weight describes "
            f"(logits differ by {error:.1%}); merge or remove whatever wraps it"
        )
    return _Finish(scale, head.softcap, vocab_size if vocab_size < len(ramp) else None)


def probe_tokens(model: Any, device: torch.device) -> Tensor:
    """[1, a few]"""
    return torch.arange(1, _PROBE_TOKENS + 1, device=device)[None] % output_layer(model).weight.shape[0]


def _ramp(size: int, device: torch.device) -> Tensor:
    """A tiny value, which shows the scale; a huge one, which shows the softcap; then a spread to check both on."""
    ramp = torch.linspace(-90.0, 110.0, size, device=device)
    ramp[0], ramp[1] = 2.0**-14, 2.0**40
    return ramp


def linear_part(layer: Any) -> Head:
    """The layer's weight and bias, with any unmerged LoRA update added."""
    weight = layer.weight
    for adapter in _unmerged_adapters(layer):
        weight = weight + layer.get_delta_weight(adapter).to(weight.dtype)
    return Head(weight, getattr(layer, "bias", None))


def _unmerged_adapters(layer: Any) -> list[str]:
    if not hasattr(layer, "lora_A") or layer.merged or layer.disable_adapters:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]


def _as_one_matmul(hidden: Tensor, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The layer's input, weight and bias. LoRA adds columns to the first two, which keeps its dropout."""
    weight, bias = layer.weight, getattr(layer, "bias", None)
    hidden = hidden.to(weight.device)
    inputs, weights, used = [hidden], [weight], [weight, bias]
    for adapter in _unmerged_adapters(layer):
        if adapter in layer.lora_variant:
            raise ValueError("the output layer has a variant of LoRA, such as DoRA; only plain LoRA can be fused there")
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        narrow = nn.functional.linear(layer.lora_dropout[adapter](hidden.to(down.dtype)), down * layer.scaling[adapter])
        inputs.append(narrow.to(hidden.dtype))
        weights.append(up.to(weight.dtype))
        used += [down, up]
    # Adapters start as the identity, so the probe cannot see one that is yet to be trained.
    if torch.is_grad_enabled() and weight.is_leaf:
        for name, parameter in layer.named_parameters():
            if parameter.requires_grad and not any(parameter is tensor for tensor in used):
                raise ValueError(f"the output layer trains {name}, which a fused loss would give no gradient")
    return (hidden, weight, bias) if len(inputs) == 1 else (torch.cat(inputs, -1), torch.cat(weights, 1), bias)


@contextmanager
def own_hook(register: Callable[..., Any], hook: Callable[..., Tensor | None]) -> Iterator[None]:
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
