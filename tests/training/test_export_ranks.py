"""What an export holds in memory, counted on two ranks, and what it writes there."""

import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import posttrain.export
from posttrain.models.packed_loading import load_mxfp4
from posttrain.quant import export_mxfp4, shards
from posttrain.training.checkpoints import export, export_names
from posttrain.training.distributed import World
from tests.ranks import on_ranks
from tests.saved_models import save_tiny
from tests.training.test_export import FULL, TOKENS, assert_close, changed_student, logits

LAYERS = 6
SHARD_BYTES = 150_000


class LiveBytes(TorchDispatchMode):
    """The peak of the memory that operators allocate. On a CPU, that is the host's and the device's together."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **options or {})
        given = {StorageWeakRef(storage) for storage in storages(arguments)}
        self._sizes = {reference: size for reference, size in self._sizes.items() if not reference.expired()}
        for storage in storages(results):
            if StorageWeakRef(storage) not in given:
                self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return results


def storages(values):
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    plain = (getattr(tensor, "_local_tensor", getattr(tensor, "elem", tensor)) for tensor in tensors)
    return [tensor.untyped_storage() for tensor in plain if not tensor.is_meta]


@contextmanager
def counted(peaks, name):
    with LiveBytes() as live:
        yield
    peaks[name] = live.peak


def export_each_kind(rank, source, out):
    world, peaks, expected = World(rank, dist.get_world_size(), torch.device("cpu"), distributed=True), {}, {}
    posttrain.export.SHARD_BYTES = SHARD_BYTES
    for kind, settings in {"dense": {}, "lora": {"lora_rank": 2}, "qat": {"qat": True}}.items():
        student, inputs, config = changed_student(source, world, **settings)
        expected[kind] = student._without_gradients(lambda model=student.model: model(input_ids=TOKENS).logits).tolist()
        for name in export_names(config):
            (out / kind / name).mkdir(parents=True, exist_ok=True)
            with counted(peaks, f"{kind}/{name}"):
                export(name, out / kind / name, student, inputs, student.dtype, world)
    with counted(peaks, "export_mxfp4"):
        export_mxfp4(student.model, out / "alone", layout="dense", max_shard_bytes=SHARD_BYTES)

    full_disk = patch.object(shards, "save_file", side_effect=OSError("no space left"))
    with full_disk, pytest.raises(OSError, match="rank 0 failed" if rank else "no space left"):
        export("model", out, student, inputs, student.dtype, world)
    return peaks, expected


@pytest.mark.parametrize("ranks", [2, *[1] * FULL])
def test_one_rank_holds_one_shard_and_no_rank_the_model(ranks, tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe", num_hidden_layers=LAYERS, initializer_range=0.05)
    (first, expected), *others = on_ranks(ranks, export_each_kind, source, tmp_path)
    layer = (source / "model.safetensors").stat().st_size / LAYERS
    assert len(first) == 6
    assert first["dense/model"] > SHARD_BYTES / 2  # the count sees the shard
    assert all(peak <= SHARD_BYTES + layer for peak in first.values()), first
    assert all(0 < peak <= layer for peaks, _ in others for peak in peaks.values()), others
    for kind, values in expected.items():
        folder = tmp_path / kind / "model"
        assert len(set(json.loads((folder / shards.INDEX).read_text())["weight_map"].values())) >= LAYERS
        assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), torch.tensor(values))
    assert_close(logits(load_mxfp4(tmp_path / "qat" / "model-mxfp4", torch.float32)), torch.tensor(expected["qat"]))
