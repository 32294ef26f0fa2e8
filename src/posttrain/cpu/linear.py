"""fp32 linear layers on CPU, through oneDNN or from reordered weights where torch's default is much slower."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from posttrain.cpu import matmul
from posttrain.internals import forward_hooks
from posttrain.memory import free_bytes
from posttrain.patching import Forward, Kind, computes_as_its_class, patch

# Below this, a call's overhead counts for more than its matmul.
_LEAST_WEIGHTS = 1 << 16
# Reordering a weight costs about what this many decoding steps gain from it.
_CALLS_BEFORE_REORDERING = 4


def speed_up_linears(model: nn.Module) -> None:
    for layer in _large_layers(model):
        if matmul.uses_onednn(layer.weight):
            patch(layer, Kind.FASTER, _patch)


def decoding_forwards(model: nn.Module) -> list[tuple[nn.Module, Forward]]:
    """For `FastForwards`, and good for as long as the weights stay as they are."""
    # A hook may replace the weight just before the matmul, as sharding and offloading do.
    layers = [
        layer
        for layer in _large_layers(model)
        if computes_as_its_class(layer)
        if type(layer.weight) is nn.Parameter and not forward_hooks(layer)[0]
    ]
    if torch.is_autocast_enabled("cpu") or not (layers and matmul.HAS_ONEDNN):
        return []
    has_room = sum(layer.weight.nbytes for layer in layers) < free_bytes(torch.device("cpu")) / 4
    return [(layer, _Reordering(layer) if has_room else partial(_forward, layer)) for layer in layers]


def _large_layers(model: nn.Module) -> Iterator[nn.Linear]:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.numel() >= _LEAST_WEIGHTS and matmul.is_cpu_fp32(layer.weight):
            yield layer


def _patch(layer: nn.Linear, _: Forward, input: Tensor) -> Tensor:
    return _forward(layer, input)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    if not (matmul.uses_onednn(input) and weight.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(input, weight, layer.bias)
    if not torch.is_grad_enabled():
        return matmul.linear(input, weight, layer.bias)
    return _Linear.apply(input.reshape(-1, input.shape[-1]), weight, layer.bias).view(*input.shape[:-1], -1)


class _Reordering:
    """Reorders the layer's weight once a few calls would have gained from that."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer, self._bias, self._calls = layer, layer.bias, 0
        self._reordered: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        gains = matmul.gains_from_reordering(input)
        self._calls += gains
        if not gains or self._calls < _CALLS_BEFORE_REORDERING:
            return _forward(self._layer, input)
        if self._reordered is None:
            self._reordered = matmul.reorder(self._layer.weight)
        return matmul.linear(input, self._reordered, self._bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return matmul.linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), grad, weight_grad = ctx.saved_tensors, grad.contiguous(), None
        if inputs is not None:
            weight_grad = matmul.weight_gradient(grad, inputs.to_mkldnn(), weight)
        inputs_grad = matmul.linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        return inputs_grad, weight_grad, grad.sum(0) if ctx.needs_input_grad[2] else None
