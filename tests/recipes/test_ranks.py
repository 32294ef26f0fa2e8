import signal
from dataclasses import replace

import pytest
import transformers

from posttrain.recipes import Stopped, distill
from posttrain.rollout import LocalEngine, RolloutClient
from posttrain.training.policy import Policy
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import assert_same_run, column, signal_at
from tests.saved_models import save_tiny


def train(rank, *configs):
    for config in configs:
        distill(config)


def test_two_ranks_give_what_one_does(config, models, tmp_path):
    compressed = save_tiny(tmp_path / "v4", "deepseek_v4")
    cases = {
        "tied": {"batch_size": 5, "micro_batch_tokens": 30, "eval_prompts": PROMPTS[:3], "teacher_memory_gb": 0},
        "idle rank": {"batch_size": 1, "gradient_checkpointing": True, "teacher_warmup_steps": 1},
        "lora": {"lora_rank": 2, "steps_per_rollout": 2},
        "qat": {"student": models["moe"], "qat": True, "steps": 2},
        "unpacked": {"student": compressed, "batch_size": 1, "steps": 2},
    }
    on_ranks(2, train, *(config(f"two {name}", **options) for name, options in cases.items()))
    for name, options in cases.items():
        distill(one := config(f"one {name}", **options))
        two = config(f"two {name}", **options)
        assert_same_run(one, two, exact=False)
        if one.eval_prompts:
            assert column(two, "eval_kl/b")[-1] == pytest.approx(column(one, "eval_kl/b")[-1], rel=1e-4)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its DeepSeek-V4 norms return fp32 in bf16")
def test_bf16_and_the_indexer_on_two_ranks(config, tmp_path):
    student = save_tiny(tmp_path / "v4", "deepseek_v4")
    run = config(student=student, qat=True, dtype="bfloat16", batch_size=1, steps=2, gradient_checkpointing=True)
    on_ranks(2, train, run)
    assert all(0 < norm < 1e3 for norm in column(run, "grad_norm"))
    assert max(column(run, "logprob_gap")) < 0.3


def fail_in_three_ways(rank, config):
    def failure(run):
        with pytest.raises((OSError, ValueError)) as caught:
            distill(run)
        return str(caught.value)

    def broken(*_):
        raise OSError("no space")

    messages = [failure(replace(config, seed=rank)), failure(replace(config, out=config.out / f"disk {rank}"))]
    if rank == 1:
        pytest.MonkeyPatch().setattr(RolloutClient, "generate", broken)
    return [*messages, failure(replace(config, out=config.out / "shared"))]


def test_ranks_that_disagree_or_fail_stop_together(config):
    first, second = on_ranks(2, fail_in_three_ways, config(max_new_tokens=2))
    assert first[0] == second[0] == "the ranks were given different settings, models or prompts"
    assert all("sees 2 of 4 samples; all ranks must share the folder" in each[1] for each in (first, second))
    assert (first[2], second[2]) == ("rank 0 stops because rank 1 failed", "no space")


def stop_one_rank(rank, config):
    if rank == 1:
        signal_at(pytest.MonkeyPatch(), [(Policy, "backward")], 2, signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 2"):
        distill(config)


def test_a_run_goes_on_with_another_number_of_ranks(config, monkeypatch):
    distill(whole := config("whole", steps=6, steps_per_rollout=3))
    moving = config("moving", steps=6, steps_per_rollout=3)
    on_ranks(2, stop_one_rank, moving)
    with monkeypatch.context() as patch:
        patch.setattr(LocalEngine, "submit", None)  # both ranks' samples are in the logs
        distill(replace(moving, steps=3))
    on_ranks(3, train, moving)
    assert_same_run(whole, moving, exact=False)
