"""fp32 linear layers on CPU while sampling, where the fastest product depends on the number of rows."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from posttrain import products

# The first entry whose number is at least the number of rows names the method of `Product` to use.
METHOD_BY_ROWS = [(2, "stock"), (64, "swapped"), (math.inf, "plain")]


class Product:
    """Stands in for the forward method of one `nn.Linear`."""

    def __init__(self, layer: nn.Linear) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        self._packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.numel() // inputs.shape[-1]
        method = next(method for most, method in METHOD_BY_ROWS if rows <= most)
        outputs = getattr(self, method if rows else "stock")(inputs.contiguous())
        return outputs if self._bias is None else outputs.add_(self._bias)

    def stock(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self._weight)

    def plain(self, inputs: Tensor) -> Tensor:
        return products.linear(inputs, self._weight)

    def swapped(self, inputs: Tensor) -> Tensor:
        """oneDNN rearranges its second operand on every call, so let that be the small one."""
        outputs = products.linear(self._weight, inputs.view(-1, inputs.shape[-1]))
        return outputs.T.contiguous().view(*inputs.shape[:-1], -1)

    def packed(self, inputs: Tensor) -> Tensor:
        """Rearranges the weight once, at the price of a second copy for as long as the engine is busy."""
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, inputs.numel() // inputs.shape[-1])
        return products.linear(inputs, self._packed)


def faster_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Plain linear layers that oneDNN serves better than torch's default, each with its stand-in."""
    if torch.is_autocast_enabled("cpu"):
        return
    for layer in model.modules():
        # A hook may replace the weight just before the product, as sharding and offloading do.
        if type(layer) is nn.Linear and not layer._forward_pre_hooks:
            weight = layer.weight
            if type(weight) is nn.Parameter and weight.is_contiguous() and products.uses_onednn(weight):
                yield layer, Product(layer)
