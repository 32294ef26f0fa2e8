"""Writes a transformers model as an MXFP4 checkpoint whose weights are those that training and rollouts used."""

import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from posttrain.quant.layouts import Layout, Writer, native_layout
from posttrain.quant.selection import input_dim, is_experts, join, named_modules, own_class, unwrapped
from posttrain.quant.weights import Dense, Quantized, is_sharded, list_weights

_VERSION_KEY = "posttrain_mxfp4_version"
_METADATA = {"format": "pt", _VERSION_KEY: "1"}
_INDEX = "model.safetensors.index.json"


def export_mxfp4(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    layout: Layout | None = None,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = 5 << 30,
) -> None:
    """Write config and safetensors in the layout that serving engines expect of the architecture.

    The weights that have QAT on or are packed (without any, the experts) are stored in MXFP4. One that the layout
    cannot pack is stored dense, with its MXFP4 values; with `layout="dense"` all are. Other parameters take `dtype`, or
    else the one that the model computes with. An earlier export in `folder` is replaced, and other weights never are.
    If the model is sharded, every rank must make the call; rank 0 writes.
    """
    model = _transformers_model(model)
    if layout not in (None, "dense", native := native_layout(model.config)):
        raise ValueError(f"layout must be {native!r} or 'dense' for this architecture, got {layout!r}")
    weights = list_weights(model, dtype)
    dtype = dtype or _usual_dtype(weights)
    config = deepcopy(model.config)
    for key in ("quantization_config", "expert_dtype"):  # of the checkpoint that the model came from
        vars(config).pop(key, None)
    with torch.device("meta"):
        twin: Any = own_class(model)(deepcopy(config))
    _check_plain(twin, weights)

    writer = Writer(twin, layout or native)
    packed = {name for name, weight in weights.items() if isinstance(weight, Quantized) and writer.can_pack(name)}
    if writer.layout != "dense":
        _check_experts(twin, packed, writer.layout)
    config.update({"dtype": dtype, "architectures": [type(twin).__name__], **writer.config_entries(packed)})
    descriptions = [config, *([model.generation_config] if model.can_generate() else [])]

    tensors = _stored_tensors(writer, weights, packed, dtype)
    sharded = next(filter(is_sharded, model.parameters()), None)
    if sharded is None:
        _write(Path(folder), descriptions, tensors, max_shard_bytes)
        return
    failed = torch.tensor(int(dist.get_rank() == 0), device=sharded.device_mesh.device_type)
    try:
        if dist.get_rank() == 0:
            _write(Path(folder), descriptions, tensors, max_shard_bytes)
            failed.zero_()
    finally:
        deque(tensors, maxlen=0)  # every rank takes part in every gather, even after a failure to write
        dist.broadcast(failed, src=0)
    if failed:
        raise ValueError(f"rank 0 could not export to {folder}; its error says why")


def _transformers_model(model: nn.Module) -> Any:
    model = unwrapped(model)
    if any("base_layer" in module._modules for _, module in named_modules(model)):
        raise ValueError("cannot export a model with adapters; merge them first, with merge_and_unload()")
    if "config" not in vars(model) or not hasattr(type(model), "save_pretrained"):
        raise ValueError(f"export_mxfp4 takes a transformers model, got {type(model).__name__}")
    return model


def _usual_dtype(weights: Mapping[str, Dense | Quantized]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        if isinstance(weight, Dense) and weight.dtype.is_floating_point:
            sizes[weight.dtype] += weight.shape.numel()
    return sizes.most_common(1)[0][0]


def _check_plain(twin: Any, weights: Mapping[str, Dense | Quantized]) -> None:
    expected = twin.state_dict().keys()
    if odd := (weights.keys() - expected) | (expected - weights.keys() - twin.all_tied_weights_keys.keys()):
        raise ValueError(f"cannot export: the model and the one that its config describes differ in {min(odd)}")


def _check_experts(twin: Any, packed: set[str], layout: str) -> None:
    for name, module in named_modules(twin):
        if is_experts(module) and join(name, "down_proj") not in packed:
            raise ValueError(
                f"readers of the {layout} layout expect all experts to be packed, and {name} is not quantized; "
                "enable QAT on it, or pass layout='dense'"
            )


def _stored_tensors(
    writer: Writer, weights: Mapping[str, Dense | Quantized], packed: set[str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    dense = {}
    for name, weight in weights.items():
        if isinstance(weight, Dense):
            dense[name] = weight.read().cpu()
        elif name in packed:
            yield from writer.packed(name, weight.read().to("cpu"))
        else:
            dense[name] = weight.read().dequantize(dtype).movedim(-1, input_dim(weight.module)).cpu()
    # All at once, because a checkpoint may join several of a model's tensors into one.
    yield from writer.dense(dense).items()


def _write(folder: Path, descriptions: list[Any], tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """The folder's content changes only when every file is complete."""
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"cannot export to {folder}: it is not a folder")
    earlier = sorted(folder.glob("model*.safetensors"))
    for path in (*earlier, *folder.glob("pytorch_model*.bin")):
        if not _is_export(path):
            raise ValueError(f"cannot export to {folder}: it holds other weights ({path.name}), which would be lost")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as temporary:
        stage = Path(temporary)
        for description in descriptions:
            description.save_pretrained(stage)
        _write_shards(stage, tensors, shard_bytes)
        # Without a config, a folder that a crash leaves half replaced cannot be loaded by mistake.
        for path in (folder / "config.json", folder / _INDEX, *earlier):
            path.unlink(missing_ok=True)
        for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(folder / path.name)


def _is_export(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _VERSION_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(tensors, shard_bytes)):
        save_file(shard, folder / str(number), _METADATA)
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        path = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(contents):05}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared memory
        size += tensor.nbytes
    yield shard
