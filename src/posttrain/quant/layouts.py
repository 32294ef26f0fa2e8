"""The three checkpoint layouts that serving engines read, and a dense one: tensor names, dtypes and config entries."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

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
# Linear layers that engines join into one, so that all of a group are packed or none.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_STACK = re.compile(r"(.+\.experts)\.\w+")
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


def stored_key(layout: Layout, key: str) -> str:
    """The layout's spelling of a key of a dense checkpoint."""
    if layout == "deepseek-v4":
        for pattern, replacement in _DEEPSEEK_NAMES:
            key = re.sub(pattern, replacement, key)
    return key


def packable(layout: Layout, quantized: Mapping[str, Sequence[str]], shapes: Mapping[str, Tensor]) -> set[str]:
    """Those weights that readers of the layout take packed. `quantized` gives each one's keys in a dense checkpoint."""
    if layout == "dense":
        return set()
    experts = {name for name in quantized if shapes[name].ndim == 3}
    if layout != "compressed-tensors":
        return experts
    linears = {name for name, keys in quantized.items() if name not in experts and len(keys) == 1}
    return experts | {name for name in linears if fused_with(name, shapes) <= linears}


def must_pack(layout: Layout, key: str) -> bool:
    """Whether it is one expert's matrix, in a layout whose config has one format for all experts."""
    return layout == "deepseek-v4" and bool(re.search(r"\.experts\.\d+\.w[123]\.weight$", key))


def fused_with(name: str, names: Container[str]) -> set[str]:
    """The weights that engines join with this one into one matrix."""
    parent, _, module = name.removesuffix(".weight").rpartition(".")
    siblings = {f"{parent}.{sibling}.weight" for group in _FUSED if module in group for sibling in group}
    return {sibling for sibling in siblings if sibling in names}


def packed_tensors(layout: Layout, name: str, key: str, weight: MXFP4Tensor) -> Iterator[tuple[str, Tensor]]:
    """`key` is the weight's first in a dense checkpoint."""
    if layout == "gpt-oss" or weight.codes.ndim == 2:
        matrices: Iterable[tuple[str, Tensor, Tensor]] = [(key.removesuffix(".weight"), weight.codes, weight.scales)]
    else:
        matrices = _expert_matrices(name, key, weight)
    for stem, codes, scales in matrices:
        if layout == "gpt-oss":
            codes = codes.unflatten(-1, (-1, TILE // 2))
        elif layout == "deepseek-v4":
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        yield from zip((stem + suffix for suffix in SUFFIXES[layout]), (codes, scales), strict=True)


def expert_spelling(name: str, key: str) -> tuple[str, tuple[str, ...]]:
    """The module under which engines seek these experts one by one, and the names of each expert's matrices."""
    attribute = name.rpartition(".")[2]
    if match := re.fullmatch(r"(.+\.experts)\.0\.(?:(w[123])|(?:gate|up|down)_proj)\.weight", key):
        return match[1], PROJECTIONS[bool(match[2])][attribute]
    if match := re.fullmatch(rf"(.+)\.(?:experts\.{attribute}|(?:input|output)_linear\.weight)", key):
        return f"{match[1]}.experts", PROJECTIONS[0][attribute]
    raise ValueError(f"no serving engine has a known packed layout for {name}, which is stored as {key}")


def is_matrix(key: str, tensor: Tensor) -> bool:
    """Whether engines would take it for quantized, unless told otherwise. They build routers as linear layers too."""
    return (tensor.ndim == 2 and key.endswith(".weight")) or (tensor.ndim == 3 and bool(_STACK.fullmatch(key)))


def config_entries(layout: Layout, config: Any, dense: Iterable[str]) -> dict[str, Any]:
    """What config.json must say. `dense` are the keys of the unpacked matrices, in each spelling that readers use."""
    modules = sorted({module for key in dense for module in _engine_modules(key)})
    if layout == "compressed-tensors":
        return {"quantization_config": _compressed_tensors_config(modules)}
    if layout == "gpt-oss":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    return _deepseek_config(config, modules) if layout == "deepseek-v4" else {}


def _engine_modules(key: str) -> list[str]:
    if stack := _STACK.fullmatch(key):  # engines go by the first expert
        return [f"{stack[1]}.0.{projection}" for projection in ("gate_proj", "up_proj", "down_proj")]
    module = key.removesuffix(".weight")
    return [module, module.replace(".mamba.", ".mixer.")]


def _expert_matrices(name: str, key: str, weight: MXFP4Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    module, projections = expert_spelling(name, key)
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
        "topk_method": "noaux_tc",  # without it, vLLM's routers have no place for their biases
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
            # SGLang has names of its own for the matrices inside each attention.
            "modules_to_not_convert": [
                *dense,
                *(f"model.layers.{n}.self_attn" for n in range(len(config.layer_types))),
            ],
        },
    }
