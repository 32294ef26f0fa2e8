"""Where a checkpoint says that it is quantized, which scales belong to which weight, and the values that they give."""

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posttrain.models.loading.checkpoint import Checkpoint, Encoded, StoredTensor
from posttrain.quant.layouts import PACKED_FORMAT, SUFFIXES
from posttrain.quant.mxfp4 import MXFP4Tensor
from posttrain_kernels.mxfp4_format import FP8_BLOCK, TILE

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
DENSE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_BYTE_DTYPES = (torch.uint8, torch.int8, torch.float8_e8m0fnu)
_FP8_FORMATS = {"float-quantized", "naive-quantized", "mxfp8-quantized", "dense"}
_FP8_SCALES = (
    ".weight_scale_inv",
    ".weight_scale",
    ".scale",
    ".qscale_weight",
    "_scale_inv",
    "_weight_scale",
    "_scale",
)
# These round activations or the cache while serving. The weights' values do not depend on them.
_SERVING_SCALES = re.compile(
    r"(\.|_proj_)(input|output|activation|[qkv]|kv|prob)_(scale(_ub)?|zero_point)$|\.qscale_act$"
)
_ANY_SCALE = re.compile(r"scale|zero_point|zeros|absmax|quant_|g_idx|SCB")


class Quantization(NamedTuple):
    method: str  # as declared
    mxfp4_layout: str | None  # the one of `SUFFIXES` that its MXFP4 weights have, if it has any
    blocks: list[tuple[int, ...]]  # that one FP8 scale may cover, besides a row or a whole matrix


def read_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """From wherever it is declared. Kinds that cannot be read exactly are refused."""
    sections = config_sections(checkpoint.read_json("config.json"))
    declarations = [section.get(key) for section in sections for key in QUANTIZATION_KEYS]
    declared = next(filter(None, declarations), None) or next(
        filter(None, map(checkpoint.read_json, QUANTIZATION_FILES)), None
    )
    if declared is None:
        return None
    if not isinstance(declared, Mapping):
        raise _unsupported(str(declared))
    settings = {**declared, **declared.get("quantization", {})}  # ModelOpt's own file nests them
    method = str(
        settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "an unnamed kind")
    ).lower()
    blocks = [tuple(settings.get("weight_block_size") or (FP8_BLOCK, FP8_BLOCK))]
    if method == "mxfp4":
        return Quantization(method, "gpt-oss", blocks)
    if method in ("fp8", "fbgemm_fp8", "mxfp8"):
        has_codes = any(tensor.dtype == torch.int8 for tensor in checkpoint.stored.values())
        return Quantization(method, "deepseek-v4" if has_codes else None, [*blocks, (1, TILE)])
    if method == "modelopt":
        if "FP8" not in (algorithm := settings.get("quant_algo") or "FP8") or "4" in algorithm:
            raise _unsupported(f"{method} ({algorithm})")
        return Quantization(method, None, [*blocks, (1, TILE)])
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    raise _unsupported(method)


def config_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config.json, and those of its sub-models at any depth."""
    inner = [value for key, value in config.items() if key.endswith("_config") and key not in QUANTIZATION_KEYS]
    return [config, *(section for value in inner if isinstance(value, dict) for section in config_sections(value))]


def dequantize_on_read(checkpoint: Checkpoint, quantization: Quantization, keep_mxfp4: bool) -> None:
    """From now on the checkpoint shows its quantized weights as dense ones, and no scales of theirs."""
    stored, layout = checkpoint.stored, quantization.mxfp4_layout
    weights = {key: _fp8(key, stored, quantization.blocks) for key in stored if stored[key].dtype in _FP8_DTYPES}
    if layout is not None and not keep_mxfp4:
        weights |= dict(_mxfp4(stem, layout, stored) for stem in mxfp4_stems(layout, stored))
    checkpoint.decode_on_read(weights, hidden=set(filter(_SERVING_SCALES.search, stored)))
    if layout is None and (odd := [key for key in checkpoint.tensors if key.endswith(("_packed", "_blocks"))]):
        raise ValueError(f"the checkpoint is quantized as {quantization.method}, which does not explain {odd[0]}")


def mxfp4_stems(layout: str, stored: Mapping[str, Any]) -> list[str]:
    """The keys of the MXFP4 weights, without the layout's endings."""
    codes, _ = SUFFIXES[layout]
    return [
        key.removesuffix(codes)
        for key, tensor in stored.items()
        if key.endswith(codes) and (layout != "deepseek-v4" or tensor.dtype == torch.int8)
    ]


def check_bytes(key: str, stored: Mapping[str, Any]) -> None:
    if key not in stored:
        raise ValueError(f"the checkpoint lacks {key}")
    if stored[key].dtype not in _BYTE_DTYPES:
        raise ValueError(f"{key} must hold bytes, but it is {stored[key].dtype}")


def check_no_scale_is_left(stored: Collection[str], used: Collection[str]) -> None:
    """A model has no place for a scale of one of its weights, and without it the weight would be noise."""
    stems = {key.removesuffix(".weight") for key in used}
    for key in stored:
        if key not in used:
            for separator in re.finditer("[._]", key):
                if key[: separator.start()] in stems and _ANY_SCALE.search(key, separator.end()):
                    raise ValueError(f"{key} looks like a scale, but no quantization that is declared explains it")


def _compressed_tensors(settings: Mapping[str, Any]) -> Quantization:
    if settings.get("transform_config"):
        raise ValueError("compressed-tensors checkpoints with transforms are not supported")
    groups = [group if isinstance(group, Mapping) else {} for group in (settings.get("config_groups") or {}).values()]
    formats = {str(group.get("format") or settings.get("format")) for group in groups}
    if formats - _FP8_FORMATS - {PACKED_FORMAT}:
        raise _unsupported(f"compressed-tensors ({', '.join(sorted(formats))})")
    schemes = [group.get("weights") or {} for group in groups]
    blocks = [tuple(scheme.get("block_structure") or (1, scheme.get("group_size") or TILE)) for scheme in schemes]
    return Quantization("compressed-tensors", "compressed-tensors" if PACKED_FORMAT in formats else None, blocks)


def _unsupported(method: str) -> ValueError:
    return ValueError(f"the checkpoint is quantized as {method}; of quantized checkpoints, only FP8 and MXFP4 are read")


def _fp8(key: str, stored: Mapping[str, StoredTensor], blocks: list[tuple[int, ...]]) -> Encoded:
    stem, shape = key.removesuffix(".weight"), stored[key].shape
    scales = next((stem + ending for ending in _FP8_SCALES if stem + ending in stored), None)
    if scales is None or len(shape) < 2:
        raise ValueError(f"{key} is in FP8, but the checkpoint lacks its scales")
    *experts, rows, columns = shape
    found = stored[scales].shape
    line = (rows, 1) if found[-2:] == (1, columns) else (1, columns)
    grids = {
        block: (*experts, -(-rows // block[0]), -(-columns // block[1])) for block in (line, *blocks, (rows, columns))
    }
    # Writers differ in which axes of length 1 they keep. The exact shape goes first, since a narrow matrix may have
    # as many rows as blocks.
    fitting = [block for block, grid in grids.items() if grid == found]
    fitting += [block for block, grid in grids.items() if _squeezed(grid) == _squeezed(found)]
    if not fitting:
        raise ValueError(f"{scales} has shape {list(found)}, which fits no declared block of {list(shape)}")
    return Encoded((key, scales), shape, partial(_from_fp8, grids[fitting[0]], fitting[0]))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _from_fp8(grid: tuple[int, ...], block: tuple[int, ...], tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    weight, scales = tensors
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    scales = scales.reshape(*weight.shape[:-2], *grid[-2:])  # a rank may read only some of a stack of experts
    for axis, side in zip((-2, -1), block, strict=True):
        if scales.shape[axis] > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, weight.shape[axis])
    return weight.float().mul_(scales).to(dtype)


def _mxfp4(stem: str, layout: str, stored: Mapping[str, StoredTensor]) -> tuple[str, Encoded]:
    codes, scales = (stem + ending for ending in SUFFIXES[layout])
    for key in (codes, scales):
        check_bytes(key, stored)
    *leading, tiles = stored[scales].shape
    if stored[codes].shape not in ((*leading, tiles * TILE // 2), (*leading, tiles, TILE // 2)):
        raise ValueError(f"{scales} does not have one scale for each {TILE} values of {codes}")
    if layout != "gpt-oss":
        return f"{stem}.weight", Encoded((codes, scales), (*leading, tiles * TILE), _from_mxfp4)
    # gpt-oss packs its experts as [E, out, in], and keeps dense ones as [E, in, out].
    shape = (*leading[:-1], tiles * TILE, leading[-1])
    return stem, Encoded((codes, scales), shape, lambda tensors, dtype: _from_mxfp4(tensors, dtype).mT.contiguous())


def _from_mxfp4(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    codes, scales = (tensor.view(torch.uint8) for tensor in tensors)
    return MXFP4Tensor(codes.flatten(scales.ndim - 1), scales).dequantize(dtype)
