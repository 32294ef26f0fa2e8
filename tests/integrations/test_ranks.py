"""On two gloo ranks, against the stock trainer on the same two."""

import os

import pytest
import torch

from tests.integrations.support import KINDS, Case, assert_equals_stock, trl
from tests.ranks import on_ranks

ON_HEAD = {"target_modules": ["q_proj", "lm_head"]}


def shard(trainer):
    """accelerate turns FSDP on only for accelerators, but its code for it runs on a CPU too."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from torch.distributed.fsdp import MixedPrecisionPolicy

    narrow = torch.bfloat16 if trainer.args.bf16 else None
    state = trainer.accelerator.state
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        mixed_precision_policy=MixedPrecisionPolicy(narrow, narrow, narrow),
    )
    if hasattr(trainer, "teacher_models"):
        for teacher in trainer.teacher_models.values():
            trl.models.prepare_fsdp(teacher, trainer.accelerator)
    elif hasattr(trainer, "teacher_model"):
        trl.models.prepare_fsdp(trainer.teacher_model, trainer.accelerator)


def compare(rank, sharded, folder):
    from accelerate.state import AcceleratorState

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    settings, adjust = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2}, shard if sharded else None
    rounded = settings | {"bf16": True, "learning_rate": 0.0}
    cases = [Case(kind, settings, adjust=adjust) for kind in KINDS]
    cases += [Case(kind, settings, "granitemoe", adjust=adjust) for kind in ("trainer", "sft")]
    cases += [Case("trainer", settings, lora=ON_HEAD, adjust=adjust)]
    cases += [Case("grpo", settings | {"top_entropy_quantile": 0.5, "entropy_coef": 0.1}, adjust=adjust)]
    cases += [Case(kind, rounded, teacher="granite", adjust=adjust) for kind in KINDS]

    def reset(kind):
        AcceleratorState._reset_state()
        return kind

    for case in cases:
        case.subclass = reset
        try:
            assert_equals_stock(case, folder, tolerance=3e-2 if case.settings is rounded else 1e-4)
        except Exception as error:
            error.add_note(str(case))
            raise
    return AcceleratorState().num_processes


@pytest.mark.sweep
@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_equal_the_stock_trainers(sharded, tmp_path):
    assert on_ranks(2, compare, sharded, tmp_path) == [2, 2]
