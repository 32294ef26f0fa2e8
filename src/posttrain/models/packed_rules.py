"""How an MXFP4 checkpoint's tensors become those of a model with packed modules. Experts are never made dense."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from posttrain.models.quantization import check_bytes, mxfp4_stems
from posttrain.models.weight_rules import ONE_EXPERT, Rule, dense_rules, renamed
from posttrain.quant.layouts import PROJECTIONS, SUFFIXES
from posttrain.quant.mxfp4 import MXFP4Tensor
from posttrain.quant.packed import BUFFER_SUFFIXES, for_inference, make_packed
from posttrain.quant.selection import input_dim, is_experts, weight_names
from posttrain_kernels.mxfp4_format import TILE

_GRANITE_GUARD = re.compile(r".*\.(input|output)_linear\.weight")


class _Packed(NamedTuple):
    """The keys of a weight's pieces, in the order of their rows. `experts` counts those stored one by one."""

    codes: tuple[str, ...]
    scales: tuple[str, ...]
    experts: int = 0


def packed_rules(model: Any, layout: str, stored: Mapping[str, Tensor]) -> list[Rule]:
    """Rules for all of `stored`. The modules of `model` (on the meta device) that are stored in MXFP4 become packed."""
    packed = _packed_weights(layout, stored)
    taken = {key for each in packed.values() for key in (*each.codes, *each.scales)}
    dense = {
        key: tensor
        for key, tensor in stored.items()
        if key not in taken and (tensor.numel() or not _GRANITE_GUARD.fullmatch(key))
    }

    rules, expected = list(dense_rules(model, dense)), model.state_dict()
    modules: dict[nn.Module, dict[str, MXFP4Tensor]] = {}
    # transformers' renamings know only dense weights, so each packed one goes through them under its dense key.
    for key, target, conversion in renamed(model, packed):
        if target in expected:
            module_name, _, attribute = target.rpartition(".")
            module = model.get_submodule(module_name)
            if not (is_experts(module) or (type(module) is nn.Linear and conversion is None)):
                raise ValueError(f"{key} is stored in MXFP4, but {type(module).__name__} cannot be packed")
            modules.setdefault(module, {})[attribute] = _template(module, attribute, target)
            rules.extend(_packed_rules(packed[key], target, stored))

    if not modules and layout != "compressed-tensors":
        raise ValueError("the config says MXFP4, but the checkpoint holds no packed weights")
    for module, weights in modules.items():
        if missing := set(weight_names(module)) - weights.keys():
            raise ValueError(f"the checkpoint lacks a packed {min(missing)} for {type(module).__name__}")
        make_packed(module, weights)
    for_inference(model)
    return rules


def _packed_weights(layout: str, stored: Mapping[str, Tensor]) -> dict[str, _Packed]:
    """By the key that each would have if it were dense, with its experts fused."""
    codes, scales = SUFFIXES[layout]
    found: dict[str, _Packed] = {}
    experts: dict[str, set[tuple[int, str]]] = {}
    for stem in mxfp4_stems(layout, stored):
        if match := ONE_EXPERT.fullmatch(stem):
            experts.setdefault(match[1], set()).add((int(match[2]), match[3]))
        else:
            found[stem if layout == "gpt-oss" else f"{stem}.weight"] = _Packed((stem + codes,), (stem + scales,))
    for module, matrices in experts.items():
        count, names = len({expert for expert, _ in matrices}), {name for _, name in matrices}
        spelling = PROJECTIONS["w2" in names]
        for attribute in ("gate_up_proj" if len(names) > 2 else "up_proj", "down_proj"):
            pieces = [f"{module}.{expert}.{name}" for expert in range(count) for name in spelling[attribute]]
            keys = (tuple(piece + suffix for piece in pieces) for suffix in (codes, scales))
            found[f"{module}.{attribute}"] = _Packed(next(keys), next(keys), count)
    return found


def _template(module: nn.Module, attribute: str, name: str) -> MXFP4Tensor:
    *leading, width = getattr(module, attribute).movedim(input_dim(module), -1).shape
    if width % TILE:
        raise ValueError(f"{name} is stored in MXFP4, but the config gives it {width} inputs, not a multiple of {TILE}")
    codes, scales = (torch.empty(*leading, width // each, dtype=torch.uint8, device="meta") for each in (2, TILE))
    return MXFP4Tensor(codes, scales)


def _packed_rules(weight: _Packed, target: str, stored: Mapping[str, Tensor]) -> Iterator[Rule]:
    for keys, suffix in zip((weight.codes, weight.scales), BUFFER_SUFFIXES, strict=True):
        for key in keys:
            check_bytes(key, stored)
            if stored[key].shape != stored[keys[0]].shape:
                raise ValueError(f"{key} and {keys[0]} differ in shape")
        yield Rule(keys, (target + suffix,), partial(_as_bytes, weight.experts))


def _as_bytes(count: int, pieces: list[Tensor]) -> list[Tensor]:
    pieces = [piece.view(torch.uint8) for piece in pieces]
    if count:
        return [torch.cat(pieces).unflatten(0, (count, -1))]
    return [pieces[0].flatten(2) if pieces[0].ndim == 4 else pieces[0]]  # gpt-oss gives each tile an axis
