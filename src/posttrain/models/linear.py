"""fp32 linear layers on CPU, through oneDNN or from packed weights where torch's default is much slower."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from posttrain import products
from posttrain.memory import free_bytes

# Below this, a call's overhead counts for more than its product.
_LEAST_WEIGHTS = 1 << 16
# Packing a weight costs about what this many decoding steps gain from it.
_CALLS_BEFORE_PACKING = 4


def speed_up_linears(model: nn.Module) -> None:
    """In place and for good, for a model of our own. It still trains, and its weights may be replaced."""
    for layer in _large_layers(model):
        if products.uses_onednn(layer.weight):
            vars(layer)["forward"] = partial(_forward, layer)


def decoding_forwards(model: nn.Module) -> list[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Stand-ins for the forward methods of linear layers, good for as long as the weights stay as they are."""
    # A hook may replace the weight just before the product, as sharding and offloading do.
    layers = [
        each for each in _large_layers(model) if type(each.weight) is nn.Parameter and not each._forward_pre_hooks
    ]
    if torch.is_autocast_enabled("cpu") or not layers:
        return []
    has_room = sum(layer.weight.nbytes for layer in layers) < free_bytes(torch.device("cpu")) / 4
    return [(layer, _Packing(layer) if has_room else partial(_forward, layer)) for layer in layers]


def _large_layers(model: nn.Module) -> Iterator[nn.Linear]:
    for layer in model.modules():
        wrapper = vars(layer).get("forward")
        if type(layer) is not nn.Linear or (wrapper is not None and getattr(wrapper, "func", None) is not _forward):
            continue
        if layer.weight.numel() >= _LEAST_WEIGHTS and products.can_pack(layer.weight):
            yield layer


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    if not (products.uses_onednn(input) and weight.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input, weight, layer.bias)
    if not torch.is_grad_enabled():
        return products.linear(input, weight, layer.bias)
    return _Product.apply(input.reshape(-1, input.shape[-1]), weight, layer.bias).view(*input.shape[:-1], -1)


class _Packing:
    """Packs the layer's weight once a few calls would have gained from that."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer, self._bias, self._calls = layer, layer.bias, 0
        self._packed: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        gains = products.gains_from_packing(input)
        self._calls += gains
        if not gains or self._calls < _CALLS_BEFORE_PACKING:
            return _forward(self._layer, input)
        if self._packed is None:
            self._packed = products.pack_weight(self._layer.weight)
        return products.linear(input, self._packed, self._bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return products.linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), grad, weight_grad = ctx.saved_tensors, grad.contiguous(), None
        if inputs is not None:
            weight_grad, _ = torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), inputs.to_mkldnn(), weight, False)
        inputs_grad = products.linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return inputs_grad, weight_grad, grad.sum(0) if ctx.needs_input_grad[2] else None
