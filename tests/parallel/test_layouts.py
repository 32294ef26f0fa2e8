"""Under every layout, the loss and the gradients are one rank's."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest

from examples.dpo import dpo
from posttrain.quant import export_mxfp4
from posttrain.training import TrainingConfig, open_run, read_examples
from tests.parallel.support import LAYOUT, alone, assert_same_results, train, train_all
from tests.ranks import on_ranks
from tests.recipes.conftest import PROMPTS
from tests.saved_models import save_tiny, tiny_tokenizer
from tests.tiny_models import tiny_model

# Adam makes a whole step of a gradient that is only rounding, and the next gradients would then differ.
STEADY = {"adam_eps": 1e-2, "lr_warmup_steps": 0, "lr_schedule": "constant"}
PAIRS = [{"prompt": "Say " * count, "chosen": "yes " * count, "rejected": "no"} for count in (1, 3, 4)]


def compare(ranks, runs):
    """`runs` are configs, each perhaps with its recipe. Those that differ only in their layout share a reference."""
    runs = [run if isinstance(run, tuple) else (run, None) for run in runs]
    runs = [(replace(config, out=f"{config.out} {number}", **STEADY), own) for number, (config, own) in enumerate(runs)]
    expected = {}
    for (config, recipe), results in zip(runs, on_ranks(ranks, train_all, runs)[0], strict=True):
        if (key := repr(replace(alone(config), out=""))) not in expected:
            expected[key] = train(alone(config), recipe)
        assert_same_results(results, expected[key], f"{config.out} with {[getattr(config, name) for name in LAYOUT]}")
    return list(expected.values())


def own_recipe(config):
    """Its loss takes whole pairs, and knows nothing of layouts."""
    examples = read_examples(config, PAIRS, completions=["chosen", "rejected"], teachers={"reference": config.student})
    with open_run(config, examples) as run:
        for step in run.steps():
            batch = run.distribute(examples.samples(step, run.world), whole_groups=True)
            reference = run.teacher_log_probs("reference", [batch])
            run.forward_backward(batch, partial(dpo, run, reference, len(batch.metadata) // 2))
            run.optim_step()


def test_context_and_experts_on_two_ranks(config, models):
    run = config(student=models["moe"], steps=1, teacher_memory_gb=0, gradient_checkpointing=True, load_balancing=10)
    compare(2, [replace(run, context_parallel=2, expert_parallel=2, teacher_system_prompts={"a": "Be brief."})])


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_layout(config, models, ranks):
    run = config(student=models["moe"], steps=2, batch_size=5, micro_batch_tokens=40, teacher_memory_gb=0)
    counts = [count for count in (1, 2, 4) if count <= ranks]
    layouts = [layout for layout in product(counts, repeat=3) if layout[1] * layout[2] <= ranks]
    compare(ranks, [replace(run, load_balancing=10, **dict(zip(LAYOUT, layout, strict=True))) for layout in layouts])


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "layout"), [(2, (2, 2, 1)), (4, (4, 2, 1)), (4, (2, 2, 2))])
def test_every_recipe_and_feature(config, grpo_config, sft_config, models, tmp_path, ranks, layout):
    moe = {"student": models["moe"], "steps": 2, **dict(zip(LAYOUT, layout, strict=True))}
    few = {"eval_prompts": PROMPTS[:3], "teacher_system_prompts": {"a": "Be brief."}, "teacher_warmup_steps": 1}
    warm = {"teacher_warmup_steps": 1, "teacher_memory_gb": 1}
    off_policy = {"steps_per_rollout": 2, "lr": 0.02, "delta": 0.0, "beta": 0.1, "top_k": 20}
    runs = [
        grpo_config("grpo", **moe | off_policy, replay_routing=True, gradient_checkpointing=True),
        grpo_config("shared prompts", **moe, replay_routing=False, load_balancing=10),
        config("views", **moe | few, batch_size=1),
        config("qat", **moe | {"steps": 1}, qat=True, qat_linears=["o_proj"]),
        config("teacher samples", **moe | {"steps": 1}, teachers={"b": models["b"]}, prompts=PROMPTS[:1], **warm),
        sft_config("lora", **moe, lora_rank=2, gradient_checkpointing=True),
        sft_config("frozen", **moe, freeze=["embed_tokens", "layers.0"], offload_optimizer=True),
        (TrainingConfig(out=tmp_path / "dpo", device="cpu", batch_size=6, lr=1e-3, **moe), own_recipe),
    ]
    (_, rows), *_ = compare(ranks, runs)
    assert rows[1]["off_policy"] and rows[1]["clipped_share"]


@pytest.mark.sweep
def test_coarser_arithmetic_and_packed_teachers(config, sft_config, models, tmp_path):
    export_mxfp4(tiny_model("gpt_oss"), packed := tmp_path / "packed")
    tiny_tokenizer().save_pretrained(packed)
    moe = {"student": models["moe"], "steps": 2, "context_parallel": 2, "expert_parallel": 2, **STEADY}
    compare(4, [config("packed teacher", **moe | {"steps": 1}, teachers={"a": packed}, prompts=PROMPTS[:2])])
    six = save_tiny(tmp_path / "six", "mixtral", num_local_experts=6)
    runs = [
        sft_config("bf16", **moe, dtype="bfloat16", lora_rank=2, load_balancing=1),
        sft_config("fp8", **moe, dtype="bfloat16", qat=True, fp8=True),
        sft_config("muon", **moe, optimizer="muon"),
        sft_config("muon on rows", **moe | {"student": six}, optimizer="muon"),
    ]
    for run, (_, rows) in zip(runs, on_ranks(4, train_all, [(run,) for run in runs])[0], strict=True):
        for row, expected in zip(rows, train(alone(run))[1], strict=True):
            assert row["loss"] == pytest.approx(expected["loss"], rel=1e-2 if run.dtype else 1e-4), run.out
            assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=5e-2 if run.dtype else 1e-3), run.out


@pytest.mark.sweep
def test_every_kind_of_attention_and_of_experts(sft_config, tmp_path):
    def run(name, architecture, layout, balancing=0, **changes):
        student = save_tiny(tmp_path / name, architecture, **changes)
        settings = {"student": student, "steps": 2, "load_balancing": balancing}
        return sft_config(f"{name} run", **settings, **dict(zip(LAYOUT, layout, strict=False)))

    runs = [
        run("one key head", "llama", [4], num_key_value_heads=1),
        run("odd heads", "llama", [4], num_attention_heads=6, num_key_value_heads=3, hidden_size=48),
        run("one head", "llama", [4], num_attention_heads=1, num_key_value_heads=1),
        run("softcap and window", "gemma2", [4], num_attention_heads=2),
        run("sinks and biases", "gpt_oss", [4, 2], 0.1),
        run("latent attention", "deepseek_v3", [2, 4], 50),
        run("compressed attention", "deepseek_v4", [4, 2], 50),
        # Its scores are not scaled. Even on one rank, other micro-batches move a second step's gradient by 1.4e-5.
        replace(run("heads that differ by layer", "gemma4_text", [2, 2]), steps=1),
        replace(run("shared keys", "gemma4_text", [2], num_hidden_layers=4, num_kv_shared_layers=2), steps=1),
        run("learnt positions", "gpt2", [4]),
        run("wrapped", "qwen3_vl_moe", [1, 2]),
        run("recurrent", "qwen3_next", [1, 2]),
        run("rows of experts", "mixtral", [1, 2], num_local_experts=6),
    ]
    compare(4, runs)
