"""Inference modules that hold only packed weights: each matrix NAME is the uint8 buffers NAME_codes and NAME_scales."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from posttrain.patching import Kind, unpatch
from posttrain.quant.experts import run_experts
from posttrain.quant.matmul import packed_grouped_linear, packed_linear
from posttrain.quant.mxfp4 import MXFP4Tensor
from posttrain.quant.selection import is_experts, named_modules, weight_names

BUFFER_SUFFIXES = ("_codes", "_scales")


class PackedModule(nn.Module):
    """Matrices are [..., out, in] with tiles along the last axis, whichever way the dense module had them."""

    _is_hf_initialized = True  # there is nothing here for transformers to initialize

    def packed_weight(self, name: str = "weight") -> MXFP4Tensor:
        codes, scales = (getattr(self, name + suffix) for suffix in BUFFER_SUFFIXES)
        return MXFP4Tensor(codes, scales)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(self.packed_weight(name).shape)}" for name in weight_names(self))

    def _hold(self, name: str, weight: MXFP4Tensor) -> None:
        for suffix, tensor in zip(BUFFER_SUFFIXES, (weight.codes, weight.scales), strict=True):
            self.register_buffer(name + suffix, tensor)


class PackedLinear(PackedModule):
    """`nn.Linear` with `weight` [out, in] from `quantize`."""

    def __init__(self, weight: MXFP4Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, MXFP4Tensor) or len(weight.shape) != 2 or weight.dim != -1:
            raise ValueError("weight must be an MXFP4Tensor of shape [out, in] with tiles along the last axis")
        self.out_features, self.in_features = weight.shape
        self._hold("weight", weight)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))

    def forward(self, input: Tensor) -> Tensor:
        return packed_linear(input, self.packed_weight(), self.bias)  # type: ignore[arg-type]


class PackedExperts(PackedModule):
    """What `pack_model` turns fused experts into. It keeps their biases, attributes and activation."""

    dense_class: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        count = len(self.get_buffer("down_proj_scales"))
        return run_experts(self, count, self._matmul, hidden_states, top_k_index, top_k_weights)

    def _matmul(self, name: str, inputs: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        return packed_grouped_linear(inputs, self.packed_weight(name), ends, bias)


def make_packed(module: Any, weights: Mapping[str, MXFP4Tensor]) -> None:
    """Turn a linear layer or fused experts into the packed kind, in place, so that hooks and references stay good."""
    unpatch(module, *Kind)
    vars(module).pop("forward", None)  # someone else's wrapper would call the dense class
    if is_experts(module):
        module.dense_class, module.__class__ = type(module), PackedExperts
    else:
        module.__class__ = PackedLinear
    for name, weight in weights.items():
        delattr(module, name)
        module._hold(name, weight)


def for_inference(model: nn.Module) -> None:
    """Call it on a model that has got packed modules."""
    model.eval().requires_grad_(False)
    for _, module in named_modules(model):
        if hasattr(type(module), "save_pretrained"):
            module.save_pretrained = _refuse_to_save


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("from_pretrained would not find packed weights that save_pretrained wrote; use export_mxfp4")
