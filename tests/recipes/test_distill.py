import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from posttrain.recipes import distill, estimate_memory
from posttrain.training.run import Run
from tests import hub
from tests.recipes.conftest import PROMPTS
from tests.recipes.support import assert_follows_plain_loop, assert_same_run, column, trained_logits, weights
from tests.saved_models import TOKENS, save_tiny, tiny_tokenizer
from tests.teachers.support import VOCAB, load, plain_logits

END = TOKENS.index("<end>")


def plain_loss(student, teachers, samples, direction="reverse", temperature=1.0, view=lambda name, sample: sample):
    total = 0
    for sample in samples:
        log_p = (trained_logits(student, sample) / temperature).log_softmax(1)
        for name, weight in sample.teachers.items():
            log_q = (plain_logits(teachers[name], view(name, sample))[:, :VOCAB].double() / temperature).log_softmax(1)
            first, second = (log_p, log_q) if direction == "reverse" else (log_q, log_p)
            total = total + weight * (first.exp() * (first - second)).sum()
    return total / sum(sample.trained_tokens for sample in samples)


@pytest.mark.parametrize(
    "options", [{}, {"kl_direction": "forward", "kl_temperature": 2.0, "temperature": 0.7}], ids=str
)
def test_steps_equal_a_plain_training_loop(config, models, seen, options):
    run = config(micro_batch_tokens=30, max_new_tokens=40, **options)
    trained = load(distill(run))
    teachers = {name: load(models[name]) for name in "ab"}
    assert_follows_plain_loop(
        run,
        models["student"],
        seen,
        lambda student, samples: plain_loss(student, teachers, samples, run.kl_direction, run.kl_temperature),
    )
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert max(column(run, "logprob_gap")) < 1e-4

    completions = [[sample.token_ids[sample.loss_mask].tolist() for sample in samples] for samples in seen]
    assert column(run, "tokens") == [sum(map(len, step)) for step in completions]
    assert column(run, "truncated") == [sum(ids[-1] != END for ids in step) for step in completions]
    every = [ids for step in completions for ids in step]
    assert all(END not in ids[:-1] and (ids[-1] == END or len(ids) == 40) and max(ids) < VOCAB for ids in every)
    assert 0 < sum(ids[-1] == END for ids in every) < len(every)


@pytest.mark.parametrize(
    "change",
    [
        {"micro_batch_tokens": 1},
        {"gradient_checkpointing": True},
        {"teacher_memory_gb": 0, "resident_heads": 1, "teacher_cache_gb": 0},
    ],
    ids=str,
)
def test_memory_settings_do_not_change_the_result(config, change):
    distill(usual := config("usual"))
    distill(changed := config("changed", **change))
    assert_same_run(usual, changed, exact=False)


def test_weights_of_rows_and_defaults(config, seen):
    distill(config(steps=1, batch_size=5, teacher_weights={"b": 3.0}))
    by_row = {sample.metadata["number"]: dict(sample.teachers) for sample in seen[0]}
    assert [by_row[index] for index in range(4)] == [{"b": 3.0}, {"a": 1.0}, {"a": 0.25, "b": 2.0}, {"b": 1.0}]


def test_a_generation_config_is_not_inherited_and_does_not_stop_the_save(config, models, tmp_path):
    folder = shutil.copytree(models["student"], tmp_path / "greedy")
    settings = {"top_k": 1, "repetition_penalty": 9.0, "temperature": 0.1, "do_sample": False, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    distill(usual := config("usual"))
    distill(changed := config("changed", student=folder))
    assert_same_run(usual, changed)


def test_a_base_student_takes_its_teachers_template_and_end_token(config, tmp_path, seen, capsys):
    base = save_tiny(
        tmp_path / "base", tokenizer=tiny_tokenizer(template=None, eos="<s>"), eos_token_id=1, initializer_range=1.0
    )
    folder = distill(config(student=base, prompts=PROMPTS[1:2], steps=1, chat_template_args={"enable_thinking": True}))
    sample = seen[0][0]
    assert [TOKENS[each] for each in sample.token_ids[~sample.loss_mask]] == [
        "<user>",
        *"Three?",
        "<end>",
        "<bot>",
        "?",
    ]
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert load(folder).generation_config.eos_token_id == [1, END]
    assert "the student gives <end>, the end token of teacher 'a'" in capsys.readouterr().err


def test_a_teacher_alone_reads_its_system_prompt(config, models, seen):
    distill(run := config(steps=1, prompts=[{"prompt": PROMPTS[1]["prompt"]}], teacher_system_prompts={"a": "Hi"}))
    system = tiny_tokenizer().encode("system:Hi<end>")

    def view(name, sample):
        ids = sample.token_ids.tolist()
        prompt = len(ids) - sample.trained_tokens
        return type(sample).from_completion("", (system if name == "a" else []) + ids[:prompt], ids[prompt:])

    expected = plain_loss(load(models["student"]), {name: load(models[name]) for name in "ab"}, seen[0], view=view)
    assert seen[0][0].token_ids[0] == TOKENS.index("<user>")
    assert column(run, "loss") == pytest.approx([expected.item()], rel=1e-5)


@pytest.mark.parametrize("budget", [None, 0.00048], ids=["resident", "streamed"])
def test_the_warm_up_is_forward_kl_on_given_or_teachers_completions(config, models, seen, budget):
    prompts = [{"prompt": "ab", "teacher": "a"}, {"prompt": "cd", "teacher": "b", "completion": "yes"}]
    distill(
        run := config(
            prompts=prompts, steps=2, batch_size=2, teacher_warmup_steps=1, temperature=0, teacher_memory_gb=budget
        )
    )
    teachers = {name: load(models[name]) for name in "ab"}
    by_row = {sample.metadata["number"]: sample for sample in seen[0]}
    assert [TOKENS[each] for each in by_row[1].token_ids] == [*"cdyes", "<end>"]
    assert plain_logits(teachers["a"], by_row[0])[:, :VOCAB].argmax(1).tolist() == by_row[0].token_ids[2:].tolist()
    expected = plain_loss(load(models["student"]), teachers, seen[0], "forward")
    assert column(run, "loss")[0] == pytest.approx(expected.item(), rel=1e-5)
    assert [gap is None for gap in column(run, "logprob_gap")] == [True, True]
    assert all(sample.fields["logprobs"].isfinite().all() for sample in seen[1])


def test_held_out_kl_falls_and_evaluating_changes_nothing(config):
    options = {"steps": 8, "steps_per_rollout": 3, "lr": 3e-3}
    distill(plain := config("plain", **options))
    distill(evaluated := config("evaluated", eval_prompts=PROMPTS * 4, eval_every=4, **options))
    assert_same_run(plain, evaluated)
    for name in "ab":
        curve = column(evaluated, f"eval_kl/{name}")
        assert [step for step, kl in enumerate(curve, 1) if kl] == [4, 8]
        assert curve[-1] < column(evaluated, f"initial_eval_kl/{name}")[0]
    gaps = column(plain, "logprob_gap")
    assert gaps[3] < 1e-4 < gaps[4]


def test_bf16_compute_keeps_fp32_masters(config, hardware):
    distill(exact := config("exact", steps=1, lr=1e-6))
    distill(run := config(steps=2, lr=1e-6, dtype="bfloat16", save_dtype="float32", device=hardware.type))
    assert column(run, "loss")[0] == pytest.approx(column(exact, "loss")[0], rel=0.2)
    assert max(column(run, "logprob_gap")) < 0.1
    # A step of 1e-6 would vanish in a bf16 weight of about 1.
    assert 0 < (weights(run)["model.norm.weight"] - 1).abs().max() < 3e-6


@pytest.mark.parametrize("options", [{}, {"qat": True, "gradient_checkpointing": True}], ids=str)
def test_experts_multiply_in_the_compute_dtype(config, models, hardware, monkeypatch, options):
    grouped_mm, dtypes = torch.nn.functional.grouped_mm, set()

    def watched(rows, weight, **more):
        dtypes.update([weight.dtype] if weight.requires_grad else [])
        return grouped_mm(rows, weight, **more)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watched)
    distill(run := config(student=models["moe"], steps=2, dtype="bfloat16", device=hardware.type, **options))
    assert dtypes == {torch.bfloat16}
    assert max(column(run, "logprob_gap")) < 0.1
    before, after = load(models["moe"]), load(run.out / "model")
    assert not torch.equal(*(each.model.layers[0].mlp.experts.down_proj for each in (before, after)))


def test_lora_trains_only_adapters_and_saves_both_forms(config, models):
    peft = pytest.importorskip("peft")
    folder = distill(run := config(lora_rank=4, lora_targets=["q_proj", "down_proj"]))
    base, merged = load(models["student"]), load(folder)
    changed = {
        name.split(".")[-2]
        for name, each in merged.named_parameters()
        if not torch.equal(each, base.get_parameter(name))
    }
    assert changed == {"q_proj", "down_proj"}
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        peft.AutoPeftModelForCausalLM.from_pretrained(run.out / "adapter")(ids).logits, merged(ids).logits
    )
    distill(config("again", teachers={"a": run.out / "adapter"}, prompts=PROMPTS[1:2], steps=1))


@pytest.mark.parametrize("fp8", [False, True])
def test_qat_samples_trains_and_exports_the_same_weights(config, models, hardware, fp8):
    folder = distill(run := config(student=models["moe"], qat=True, fp8=fp8, device=hardware.type))
    assert max(column(run, "logprob_gap")) < (0.3 if fp8 else 1e-4)
    # As a teacher, the packed export is the very model that the dense one describes.
    packed = {"a": run.out / "model-mxfp4"}
    distill(
        again := config("again", student=folder, teachers=packed, prompts=PROMPTS[1:2], steps=1, teacher_memory_gb=0)
    )
    assert column(again, "loss")[0] < 1e-6


def test_qat_trains_the_indexer(config, tmp_path):
    student = save_tiny(tmp_path / "v4", "deepseek_v4")
    folder = distill(run := config(student=student, qat=True, steps=2, max_new_tokens=24, gradient_checkpointing=True))
    before, after = load(student), load(folder)
    moved = [
        not torch.equal(each, before.get_parameter(name))
        for name, each in after.named_parameters()
        if "indexer" in name
    ]
    assert moved
    assert all(moved)
    assert max(column(run, "logprob_gap")) < 0.1


def test_a_loss_that_is_not_finite_stops_before_the_update(config, monkeypatch):
    distill(short := config("short", steps=1))
    update = Run.optim_step
    monkeypatch.setattr(Run, "optim_step", lambda run, _: update(run, {"loss": torch.nan} if run.step else {}))
    with pytest.raises(FloatingPointError, match="step 2: the loss is nan"):
        distill(config("broken"))
    distill(stopped := config("broken", steps=1))
    assert_same_run(short, stopped)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": [{"prompt": "a"}, {"prompt": "b", "teacher": "z"}]}, "row 2: unknown teacher 'z'"),
        ({"student": "./nowhere"}, "nowhere: there is no such folder"),
        ({"max_new_tokens": 510}, r"row 1: 7 prompt tokens and up to 510 new ones do not fit .* the student \(512"),
        ({"teacher_system_prompts": {"b": "x" * 500}}, "row 1: .* context of teacher 'b'"),
        ({"teacher_weights": {"z": 1}}, "teacher_weights: unknown teacher 'z'"),
        ({"qat": True}, "no MoE experts"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
    ],
)
@pytest.mark.parametrize("call", [distill, estimate_memory])
def test_bad_inputs_stop_a_run_and_a_dry_run_before_any_training(config, call, change, message):
    with pytest.raises(ValueError, match=message):
        call(run := config(**change))
    assert not list(run.out.glob("*"))


def test_a_dry_run_counts_the_weights(config, models):
    sizes = estimate_memory(run := config())
    assert sizes["master weights"] * 2**30 == sum(each.nbytes for each in load(models["student"]).parameters())
    assert sizes["teachers"] * 2**30 >= sum(each.nbytes for name in "ab" for each in load(models[name]).parameters())
    assert (
        estimate_memory(replace(run, lora_rank=2))["gradients and Adam moments"]
        < sizes["gradients and Adam moments"] / 5
    )
    assert not run.out.exists()


@pytest.mark.download
def test_real_models(config):
    teachers = {"base": hub.download(hub.BASE)}
    prompts = [{"prompt": [{"role": "user", "content": "Why is the sky blue?"}]}]
    run = config(student=hub.download(hub.INSTRUCT), teachers=teachers, prompts=prompts, batch_size=1, max_new_tokens=8)
    run = replace(run, steps=2, lr=2e-5, temperature=0)
    model = AutoModelForCausalLM.from_pretrained(distill(run))
    first, second = column(run, "loss")
    assert 0 < second < first
    assert model.generation_config.eos_token_id == [0, 2]
    shutil.rmtree(run.out)


def test_one_sample_of_32768_tokens(config, tmp_path):
    shape = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 32768}
    student, teacher = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1, **shape) for seed in (0, 1))
    prompts = [{"prompt": "ab", "completion": "long " * 6553}]
    options = {"steps": 1, "batch_size": 1, "teacher_warmup_steps": 1, "gradient_checkpointing": True}
    distill(run := config(student=student, teachers={"a": teacher}, prompts=prompts, **options))
    assert column(run, "tokens") == [32768 - 2]
    assert column(run, "grad_norm")[0] > 0


def test_a_prompt_need_fit_only_its_own_teachers(config):
    long_for_b = {"teacher_system_prompts": {"b": "x" * 500}}
    assert estimate_memory(config(prompts=[{"prompt": "one two", "teacher": "a"}], **long_for_b))["total"] > 0


def test_a_loss_that_is_not_finite_names_its_row_and_teacher(config, models, tmp_path):
    broken = shutil.copytree(models["a"], tmp_path / "broken")
    stored = load_file(broken / "model.safetensors")
    stored["model.embed_tokens.weight"][TOKENS.index("~")] = torch.nan
    save_file(stored, broken / "model.safetensors")
    prompts, teachers = [{"prompt": "fine"}, {"prompt": "a~b"}], {"a": broken, "b": models["b"]}
    with pytest.raises(FloatingPointError, match=r"the loss is nan.* first in row 2, scored by teacher 'a';"):
        distill(config(prompts=prompts, teachers=teachers, batch_size=2, max_new_tokens=2, micro_batch_tokens=1))
