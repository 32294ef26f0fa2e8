"""One of the two ranks of test_fsdp.py: python -m tests.qat.fsdp_rank RANK FOLDER"""

import sys
from copy import deepcopy
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.multiprocessing.reductions import StorageWeakRef

from posttrain.models.packed_loading import load_mxfp4
from posttrain.quant import (
    enable_qat,
    export_mxfp4,
    fake_quantize,
    headroom_report,
    pack_model,
    packed_copy,
    refresh_packed,
)
from tests.qat.oracle import TOKENS, assert_close, assert_equal, dense_state, gradients, logits, rounded_model
from tests.tiny_models import tiny_model


def shard(model, dtype, **options):
    options |= {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    for module in (model.model.layers[0].get_submodule("self_attn.o_proj"), *model.model.layers, model):
        fully_shard(module, **options)


def as_computed(plain, model, dtype):
    """`plain` with the masters of the sharded model, cast as mixed precision casts them."""
    masters = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    for name, parameter in plain.named_parameters():
        parameter.data = masters[name].to(dtype)
    return plain


def check(architecture, dtype, qat_first, folder, **options):
    torch.manual_seed(0)
    plain = tiny_model(architecture, num_local_experts=3)  # three experts do not divide evenly
    model = deepcopy(plain).train()
    if not qat_first:
        shard(model, dtype, **options)
    names = enable_qat(model, linears="o_proj")
    if qat_first:
        model.gradient_checkpointing_enable()
        shard(model, dtype, **options)

    expected = rounded_model(as_computed(plain, model, dtype), names)
    packed = packed_copy(model)  # before any forward pass, as a first rollout needs it
    assert_equal(dense_state(packed), expected.state_dict())
    actual = {name: grad.full_tensor() for name, grad in gradients(model).items()}
    assert_close(actual, {name: grad.float() for name, grad in gradients(expected).items()})
    torch.optim.AdamW(model.parameters(), lr=0.02).step()

    expected = rounded_model(as_computed(plain, model, dtype), names)
    assert_equal(logits(model), logits(expected))
    refresh_packed(packed, model)
    assert_equal(dense_state(packed), expected.state_dict())
    export_mxfp4(model, folder)
    assert_equal(dense_state(load_mxfp4(folder, dtype)), expected.state_dict())
    if dist.get_rank() == 1:  # a copy that still had FSDP's hooks would wait here for rank 0
        enable_qat(plain, linears="o_proj")
        assert_equal(logits(packed), logits(pack_model(plain)))
    return model


def check_no_rounded_weight_waits_for_backward(model):
    storages = []

    def watched(*arguments):
        rounded = fake_quantize(*arguments)
        storages.append(StorageWeakRef(rounded.untyped_storage()))
        return rounded

    model.set_experts_implementation("eager")  # which saves a view for each expert
    with patch("posttrain.quant.qat.fake_quantize", watched):
        loss = model(TOKENS, labels=TOKENS).loss
        assert len(storages) == 6 and all(storage.expired() for storage in storages)
        loss.backward()
    assert len(storages) == 12 and all(storage.expired() for storage in storages)


def check_data_parallel():
    torch.manual_seed(0)
    plain = tiny_model("mixtral", num_hidden_layers=1)
    wrapped = torch.nn.parallel.DistributedDataParallel(deepcopy(plain))
    enable_qat(wrapped)
    packed = packed_copy(wrapped)
    refresh_packed(packed, wrapped)
    assert_equal(dense_state(packed), rounded_model(plain).state_dict())


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    check("gpt_oss", torch.bfloat16, True, folder / "gpt_oss")
    check("mixtral", torch.bfloat16, False, folder / "split", shard_placement_fn=split_tiles)
    model = check("granitemoe", torch.float32, False, folder / "granite")
    check_no_rounded_weight_waits_for_backward(model)
    assert all(row.lossless for row in headroom_report(model))
    with pytest.raises(ValueError, match="use packed_copy"):
        pack_model(model)
    with pytest.raises(ValueError, match="could not export" if rank else "not a folder"):
        export_mxfp4(model, folder / "store")
    check_data_parallel()
    dist.destroy_process_group()


def split_tiles(parameter):
    return Shard(2) if parameter.ndim == 3 else None


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
