"""Writes a stream of tensors as transformers' safetensors files, holding one file's worth at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

INDEX = "model.safetensors.index.json"


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int, **metadata: str) -> None:
    """The tensors may be on any device. One that is larger than `shard_bytes` gets a file of its own."""
    contents, total = [], 0
    for number, shard in enumerate(_shards(tensors, shard_bytes)):
        write_tensors(folder / f"shard-{number}", shard, **metadata)
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "shard-0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(contents):
        name = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"shard-{number}").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    try:
        save_file(tensors, path, {"format": "pt", **metadata})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error


def _shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors refuses shared memory, and a view would keep a larger tensor alive.
        shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
        del tensor  # before the next one arrives
    yield shard
