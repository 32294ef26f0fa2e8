"""The three checkpoint layouts that serving engines read, and a dense one: tensor names, dtypes and config entries."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from posttrain.quant.mxfp4 import MXFP4Tensor
from posttrain_kernels.mxfp4_format import FP8_BLOCK, TILE

Layout = Literal["compressed-tensors", "gpt-oss", "deepseek-v4", "dense"]

PACKED_FORMAT = "mxfp4-pack-quantized"
# The endings of a packed matrix's two keys, codes first.
SUFFIXES = {
    "compressed-tensors": (".weight_packed", ".weight_scale"),
    "gpt-oss": ("_blocks", "_scales"),
    "deepseek-v4": (".weight", ".scale"),
}
# How checkpoints spell one expert's matrices, by the fused weight whose rows they are.
PROJECTIONS = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)},
)
# transformers' way back to DeepSeek's names stops short of those in the released checkpoints.
_DEEPSEEK_NAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


def native_layout(config: Any) -> Layout:
    own: dict[str, Layout] = {"gpt_oss": "gpt-oss", "deepseek_v4": "deepseek-v4"}
    return own.get(config.model_type, "compressed-tensors")


class Writer:
    """Names a model's tensors in a layout. `twin` is the same architecture, fresh and on the meta device.

    A model that was loaded remembers how, and would undo that instead: a dequantized one would be quantized again.
    """

    def __init__(self, twin: Any, layout: Layout) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        # What transformers would otherwise work out from all the modules, again for each weight that we name.
        conversions = get_model_conversion_mapping(twin, add_legacy=False)
        twin._weight_conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
        self._twin, self.layout = twin, layout
        self._shapes = twin.state_dict()

    def dense(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        stored = revert_weight_conversion(self._twin, dict(tensors))
        if self.layout == "deepseek-v4":
            for pattern, replacement in _DEEPSEEK_NAMES:
                stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
        return stored

    def can_pack(self, name: str) -> bool:
        """Whether readers of the layout take this weight packed."""
        if self._shapes[name].ndim == 3:
            return self.layout != "dense"
        return self.layout == "compressed-tensors" and len(self._stored_names(name)) == 1

    def packed(self, name: str, weight: MXFP4Tensor) -> Iterator[tuple[str, Tensor]]:
        for stem, codes, scales in self._matrices(name, weight):
            if self.layout == "gpt-oss":
                codes = codes.unflatten(-1, (-1, TILE // 2))
            elif self.layout == "deepseek-v4":
                codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
            yield from zip((stem + suffix for suffix in SUFFIXES[self.layout]), (codes, scales), strict=True)
        if weight.codes.ndim == 3 and self._is_granite(name):
            # transformers cannot join Granite's experts. An empty tensor makes it fail instead of leaving them random.
            yield self._stored_names(name)[0], torch.empty(0)

    def config_entries(self, packed: set[str]) -> dict[str, Any]:
        """What config.json must say, given the names of the packed weights."""
        # Engines build routers as linear layers too, so every dense matrix is listed, in both spellings.
        matrices = {
            name: tensor
            for name, tensor in self._shapes.items()
            if name.endswith(".weight") and tensor.ndim == 2 and name not in packed
            if not isinstance(self._twin.get_submodule(name.removesuffix(".weight")), nn.Embedding)
        }
        dense = sorted({name.removesuffix(".weight") for name in (*matrices, *self.dense(matrices))})
        if self.layout == "compressed-tensors":
            return {"quantization_config": _compressed_tensors_config(dense)}
        if self.layout == "gpt-oss":
            kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
            return {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
        return _deepseek_config(self._twin.config, dense) if self.layout == "deepseek-v4" else {}

    def _stored_names(self, name: str) -> list[str]:
        return list(self.dense({name: self._shapes[name]}))

    def _is_granite(self, name: str) -> bool:
        return self._stored_names(name)[0].endswith((".input_linear.weight", ".output_linear.weight"))

    def _matrices(self, name: str, weight: MXFP4Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        if self.layout == "gpt-oss" or weight.codes.ndim == 2:
            yield self._stored_names(name)[0].removesuffix(".weight"), weight.codes, weight.scales
            return
        module, _, attribute = name.rpartition(".")
        stored = self._stored_names(f"{module}.down_proj")[0]
        if match := re.fullmatch(r"(.+)\.0\.(down_proj|w2)\.weight", stored):
            module, projections = match[1], PROJECTIONS[match[2] == "w2"][attribute]
        elif self._is_granite(name):
            projections = PROJECTIONS[1][attribute]
        else:
            raise ValueError(f"no serving engine has a known packed layout for {name}; pass layout='dense'")
        for expert, (codes, scales) in enumerate(zip(weight.codes, weight.scales, strict=True)):
            stems = (f"{module}.{expert}.{projection}" for projection in projections)
            yield from zip(stems, codes.chunk(len(projections)), scales.chunk(len(projections)), strict=True)


def _compressed_tensors_config(dense: list[str]) -> dict[str, Any]:
    weights = {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": TILE,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    }
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": PACKED_FORMAT}
    return {
        "quant_method": "compressed-tensors",
        "format": PACKED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": dense,
    }


def _deepseek_config(config: Any, dense: list[str]) -> dict[str, Any]:
    return {
        "expert_dtype": "fp4",
        # DeepSeek's own spellings of what transformers keeps as layer_types and mlp_layer_types
        "compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        "num_hash_layers": config.mlp_layer_types.count("hash_moe"),
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "expert_dtype": "fp4",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": dense,
        },
    }
