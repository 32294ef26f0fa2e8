"""A model's weights as its forward pass sees them. Packing, refreshing and export all read them here."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from posttrain import internals
from posttrain.internals import own_buffers, own_parameters
from posttrain.quant.fp8.report import HeadroomReport, fp8_headroom
from posttrain.quant.mxfp4 import MXFP4Tensor, ScaleRule, check_quantizable, quantize
from posttrain.quant.packed import BUFFER_SUFFIXES, PackedModule
from posttrain.quant.qat import qat_setting
from posttrain.quant.selection import input_dim, join, named_modules, own_class, select, weight_names


@dataclass(frozen=True, eq=False)
class Dense:
    """A parameter or a persistent buffer that stays unquantized."""

    tensor: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    def read(self) -> Tensor:
        """Whole; it may be the model's own memory. If the tensor is sharded, every rank must call this."""
        return _whole(_local(self.tensor).to(self.dtype), self.tensor)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A master weight that is cast to `dtype` and then rounded, or a weight that is packed already."""

    module: nn.Module
    attribute: str
    dtype: torch.dtype | None = None
    scale_rule: ScaleRule = "rceil"

    @property
    def shape(self) -> torch.Size:
        """[..., out, in]"""
        if isinstance(self.module, PackedModule):
            return self.module.packed_weight(self.attribute).shape
        *leading, rows, columns = getattr(self.module, self.attribute).shape
        return torch.Size((*leading, rows, columns) if input_dim(self.module) == -1 else (*leading, columns, rows))

    def read(self) -> MXFP4Tensor:
        """As `Dense.read`. Ranks round their own experts or rows, so what travels is a quarter of the bf16 bytes."""
        if isinstance(self.module, PackedModule):
            return self.module.packed_weight(self.attribute)
        master, dim = getattr(self.module, self.attribute), input_dim(self.module)
        if any(getattr(placement, "dim", 0) != 0 for placement in getattr(master, "placements", ())):
            master = _whole(_local(master), master)  # a tile may lie across two ranks
        packed = quantize(_local(master).to(self.dtype), dim, self.scale_rule)
        codes, scales = (_whole(part.movedim(dim, -1).contiguous(), master) for part in (packed.codes, packed.scales))
        return MXFP4Tensor(codes, scales)


def list_weights(model: nn.Module, dtype: torch.dtype | None = None) -> dict[str, Dense | Quantized]:
    """By state-dict key, a tied weight once. In a model without QAT or packed modules, the experts are the quantized.

    `dtype` is for unquantized parameters. It never touches a master: rounding through another dtype than training
    did would change some weights.
    """
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")
    modules = list(named_modules(model))
    rules: dict[nn.Module, ScaleRule] = {
        module: qat.scale_rule for _, module in modules if (qat := qat_setting(module))
    }
    if not rules and not any(isinstance(module, PackedModule) for _, module in modules):
        rules = dict.fromkeys(select(model, experts=True, linears=False).values(), "rceil")
    gathered_as = _fsdp_dtypes(model)
    fragile = [pattern for _, module in modules for pattern in internals.always_fp32_patterns(module)]

    weights: dict[str, Dense | Quantized] = {}
    seen = set()
    for module_name, module in modules:
        skipped = set(internals.non_persistent_buffers(module))
        if isinstance(module, PackedModule):
            for attribute in weight_names(module):
                weights[join(module_name, attribute)] = Quantized(module, attribute)
                skipped.update(attribute + suffix for suffix in BUFFER_SUFFIXES)
        for attribute, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is None or attribute in skipped or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            name, own = join(module_name, attribute), tensor.dtype
            castable = attribute in own_parameters(module) and tensor.is_floating_point()
            if castable and is_sharded(tensor):
                own = gathered_as.get(module) or own
            if module in rules and attribute in weight_names(module):
                check_quantizable(name, tensor, input_dim(module), rules[module])
                weights[name] = Quantized(module, attribute, own, rules[module])
            else:
                keep = not castable or any(re.search(pattern.replace("*", ".*"), name) for pattern in fragile)
                weights[name] = Dense(tensor, own if keep else dtype or own)
    return weights


def headroom_report(model: nn.Module) -> HeadroomReport:
    """How far each quantized weight is from losing a value in FP8. Blocks are numbered along [..., out, in]."""
    weights = list_weights(model)
    return fp8_headroom((name, weight.read()) for name, weight in weights.items() if isinstance(weight, Quantized))


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor; importing that class takes a second."""
    return hasattr(tensor, "device_mesh")


def _fsdp_dtypes(module: Any, inherited: torch.dtype | None = None) -> dict[nn.Module, torch.dtype | None]:
    """The dtype that FSDP2's mixed precision hands each module its parameters in. Leaves the masters in place."""
    if own_class(module) is not type(module):
        module.reshard()
        inherited = internals.fsdp_param_dtype(module)
    dtypes = {module: inherited}
    for child in module.children():
        dtypes |= _fsdp_dtypes(child, inherited)
    return dtypes


def _local(tensor: Any) -> Tensor:
    tensor = tensor.detach()
    # Shards that were offloaded to the CPU must come back for the collective.
    return tensor.to_local().to(tensor.device_mesh.device_type) if is_sharded(tensor) else tensor


def _whole(local: Tensor, like: Any) -> Tensor:
    """Gather a tensor that is divided as `like` is. Its undivided axes may have other sizes."""
    if not is_sharded(like):
        return local
    from torch.distributed.tensor import DTensor

    divided = {placement.dim for placement in like.placements if hasattr(placement, "dim")}
    shape = torch.Size(like.shape[axis] if axis in divided else size for axis, size in enumerate(local.shape))
    stride = torch.empty(shape, device="meta").stride()
    sharded = DTensor.from_local(local, like.device_mesh, like.placements, shape=shape, stride=stride)
    return sharded.full_tensor()
