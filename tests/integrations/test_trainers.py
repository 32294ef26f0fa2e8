"""The oracle is the stock trainer: two steps and an evaluation, with and without the call."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, LlamaForSequenceClassification

from posttrain import matmul
from posttrain.integrations import use_fused_loss
from tests.integrations.support import KINDS, Case, assert_equals_stock, peft, rows, run, tiny_model, trl
from tests.tiny_models import PUBLISHED_ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore")

OFF_POLICY = {"num_iterations": 2, "learning_rate": 0.3, "epsilon": 0.05}
ON_HEAD = {"target_modules": ["q_proj", "lm_head"]}
ROUTER = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def with_sampler(mode=None, support=False):
    """Gives the batches what they have with vLLM: its log-probabilities, or the tokens that it could draw."""

    def adjust(trainer):
        generate = trainer._generate_and_score_completions

        def generate_as_vllm(inputs):
            trainer.use_vllm = False
            batch = generate(inputs)
            ids = batch["completion_ids"]
            if mode:
                trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, mode
                batch["sampling_per_token_logps"] = -4.2 + torch.randn(ids.shape) / 10
            if support:
                batch["sampling_mask"] = torch.stack([ids, (ids + 5) % 128, ids * 0 - 1, (ids + 9) % 128], 2)
            return batch

        trainer._generate_and_score_completions = generate_as_vllm

    return adjust


def with_flat_head(trainer):
    """All logits are equal, and the first token is the label at times."""
    torch.nn.init.zeros_(trainer.model.lm_head.weight)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": [*row["labels"][:-1], 0]})


def with_unlabelled_batches(trainer):
    """Some micro-batches have no label."""
    trainer.args.train_sampling_strategy = "sequential"
    unlabelled = {"labels": [-100] * 3, "input_ids": [4, 5, 6]}
    trainer.train_dataset = trainer.train_dataset.map(lambda row, i: unlabelled if i < 4 else row, with_indices=True)


def with_frozen_backbone(trainer):
    trainer.model.model.requires_grad_(False)


def with_two_teachers():
    torch.manual_seed(1)
    teachers = {"a": tiny_model("granite", logits_scaling=3.0), "b": tiny_model("gemma2", hidden_size=32)}
    prompts = rows("distillation").add_column("teacher_id", list("aababbbaaaaabbab"))
    return {"teacher_model": teachers, "train_dataset": prompts, "eval_dataset": prompts.select(range(4))}


QUICK = {
    "trainer": Case("trainer", architecture="granitemoe", model=ROUTER),
    "trainer, LoRA with dropout on the head": Case("trainer", lora=ON_HEAD | {"lora_dropout": 0.3}),
    "sft": Case("sft", {"loss_type": "dft"}, "gemma2", {"final_logit_softcapping": 2.0}),
    "grpo": Case("grpo", OFF_POLICY | {"temperature": 0.7}),
    "distillation": Case("distillation", {"beta": 0.3, "temperature": 0.8}, "granitemoe", teacher="cohere2"),
    "gkd": Case("gkd", {"lmbda": 0.5}, "cohere2", teacher="granitemoe"),
}
SWEEP = {
    "trainer, bias": Case("trainer", architecture="phi"),
    "trainer, DoRA elsewhere": Case("trainer", lora={"use_dora": True}),
    "trainer, LoRA on a tied head": Case("trainer", architecture="granitemoe", lora=ON_HEAD),
    "trainer, trainable tokens": Case("trainer", architecture="gemma2", lora={"trainable_token_indices": [5, 9, 70]}),
    "trainer, dropout": Case("trainer", architecture="gpt2"),
    "trainer, multimodal": Case("trainer", architecture="gemma3"),
    "trainer, metrics": Case("trainer", arguments={"compute_metrics": lambda out: {"mean": out.predictions.mean()}}),
    "sft, metrics": Case("sft", arguments={"compute_metrics": lambda out: {"mean": out.predictions.mean()}}),
    "gkd, metrics": Case("gkd", arguments={"compute_metrics": lambda out: {"mean": out.predictions.mean()}}),
    "sft, packing": Case("sft", {"packing": True, "max_length": 32, "per_device_train_batch_size": 2}),
    "sft, wrapped packing": Case("sft", {"packing": True, "packing_strategy": "wrapped", "max_length": 16}),
    "sft, padding-free": Case("sft", {"padding_free": True, "max_length": None}),
    "sft, router": Case("sft", {"router_aux_loss_coef": 0.5}, "qwen3_moe"),
    "sft, no labels": Case("sft", adjust=with_unlabelled_batches),
    "trainer, no labels": Case("trainer", adjust=with_unlabelled_batches),
    "grpo, truncated replies masked": Case("grpo", {"mask_truncated_completions": True, "max_completion_length": 60}),
    "sft, ties": Case("sft", adjust=with_flat_head),
    "sft, only the head": Case("sft", adjust=with_frozen_backbone),
    "grpo, router": Case("grpo", {"router_aux_loss_coef": 0.5}, "qwen3_moe"),
    "grpo, KL": Case("grpo", OFF_POLICY | {"beta": 0.2}, lora={"modules_to_save": ["lm_head"]}),
    "grpo, sequence ratios": Case("grpo", OFF_POLICY | {"importance_sampling_level": "sequence", "loss_type": "grpo"}),
    "grpo, off-policy mask": Case("grpo", OFF_POLICY | {"off_policy_mask_threshold": 0.01, "delta": 1.02}),
    "grpo, top entropy": Case("grpo", {"top_entropy_quantile": 0.5}),
    "grpo, entropy bonus": Case("grpo", {"entropy_coef": 0.3, "temperature": 0.7}, "gemma2"),
    "grpo, adaptive entropy": Case("grpo", {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9}),
    "grpo, entropy bonus with LoRA": Case("grpo", {"entropy_coef": 0.3}, lora={}),
    "grpo, fp32 head": Case("grpo", {"cast_lm_head_to_fp32": True}),
    "grpo, vLLM's sequences": Case("grpo", adjust=with_sampler("sequence_truncate")),
    "grpo, vLLM's tokens": Case("grpo", adjust=with_sampler("token_mask")),
    "grpo, support": Case("grpo", {"entropy_coef": 0.3}, adjust=with_sampler(support=True)),
    "distillation, forward KL": Case("distillation", {"beta": 0.0}),
    "gkd, reverse KL": Case("gkd", {"beta": 1.0, "seq_kd": True, "lmbda": 0.2}),
}
for loss_type in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"):
    SWEEP[f"grpo, {loss_type}"] = Case("grpo", OFF_POLICY | {"loss_type": loss_type})
for kind in KINDS:
    SWEEP[f"{kind}, LoRA, checkpointing"] = Case(kind, {"gradient_checkpointing": True}, "granitemoe", lora={})
    SWEEP[f"{kind}, modules_to_save"] = Case(kind, lora={"modules_to_save": ["lm_head"]})
    SWEEP[f"{kind}, softcap"] = Case(kind, {}, "gemma2", {"final_logit_softcapping": 2.0}, teacher="gemma2")


def sweep(value, name):
    return pytest.param(value, id=name, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    "case", [*(pytest.param(case, id=name) for name, case in QUICK.items()), *map(sweep, SWEEP.values(), SWEEP)]
)
def test_gradients_and_logs_equal_the_stock_trainers(case, tmp_path):
    assert_equals_stock(case, tmp_path)


@pytest.mark.sweep
def test_a_grpo_loss_that_cannot_be_rehearsed(tmp_path, monkeypatch):
    stock = trl.GRPOTrainer._compute_loss

    def compute_loss(trainer, model, inputs):
        trainer.accelerator.wait_for_everyone()
        return stock(trainer, model, inputs)

    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", compute_loss)
    assert_equals_stock(Case("grpo"), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_with_weights_in_bf16(kind, tmp_path):
    case = Case(kind, {"learning_rate": 0.0}, adjust=lambda trainer: trainer.model.bfloat16())
    assert_equals_stock(case, tmp_path, tolerance=5e-2)


@pytest.mark.sweep
def test_several_teachers(tmp_path):
    assert_equals_stock(Case("distillation", arguments=with_two_teachers()), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", KINDS)
def test_under_autocast(kind, tmp_path):
    """The stock trainers round their logits to bf16. With no update, both runs sample the same replies."""
    assert_equals_stock(Case(kind, {"bf16": True, "learning_rate": 0.0}), tmp_path, tolerance=3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_gpu(kind, tmp_path):
    assert_equals_stock(Case(kind, {"use_cpu": False, "learning_rate": 0.0}), tmp_path, tolerance=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["sft", "grpo", "distillation"])
def test_with_torch_compile(kind, tmp_path):
    assert_equals_stock(Case(kind, {"torch_compile": True, "torch_compile_backend": "eager"}), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_with_the_triton_kernels(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_BACKEND", "torch" if torch.cuda.is_available() else "triton")
    assert_equals_stock(Case(kind, {"max_steps": 1, "gradient_accumulation_steps": 1}), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", PUBLISHED_ARCHITECTURES)
def test_trainer_takes_every_published_architecture(architecture, tmp_path):
    trainer = Case("trainer", architecture=architecture).build(tmp_path)
    model, batch = trainer.model.eval(), next(iter(trainer.get_train_dataloader()))
    expected = trainer.compute_loss(model, dict(batch))
    use_fused_loss(trainer)
    torch.testing.assert_close(trainer.compute_loss(model, dict(batch)), expected)


@pytest.fixture
def matmuls(monkeypatch):
    """Counts the tokens that go through each of the head's three matmuls."""
    counts = Counter()

    def counted(name, position, function):
        def call(*arguments, **options):
            counts[name] += len(arguments[position])
            return function(*arguments, **options)

        return call

    for name, position in (("project", 0), ("input_gradient", 0), ("add_weight_gradient", 1)):
        monkeypatch.setattr(matmul, name, counted(name, position, getattr(matmul, name)))
    return counts


@pytest.mark.parametrize(
    ("case", "projections"),
    [
        *((Case(kind), 2 if kind in ("distillation", "gkd") else 1) for kind in KINDS),
        (Case("sft", {"loss_type": "dft"}), 1),
        (Case("grpo", adjust=with_sampler("sequence_truncate")), 1),
    ],
    ids=[*KINDS, "dft", "vLLM"],
)
def test_a_trained_token_is_projected_once_and_no_logits_are_made(case, projections, matmuls, tmp_path):
    trainer = case.build(tmp_path)
    use_fused_loss(trainer, workspace_bytes=40_000)
    model = trainer.model
    trainer.current_gradient_accumulation_steps = 2
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    tokens = int(batch["completion_mask"].sum() if "completion_mask" in batch else (batch["labels"] != -100).sum())
    made = []
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.numel()))
    matmuls.clear()
    trainer.compute_loss(model, batch).backward()
    assert matmuls["project"] == projections * tokens
    assert 0 < matmuls["input_gradient"] == matmuls["add_weight_gradient"] <= tokens
    assert not any(made)


def test_other_trainers_and_the_model_stay_as_they_were(matmuls, tmp_path):
    for kind in ("sft", "trainer"):
        fused, stock = (Case(kind, {"max_steps": 1}).build(tmp_path) for _ in range(2))
        use_fused_loss(fused)
        use_fused_loss(fused)
        fused.train()
        matmuls.clear()
        run(stock)
        tokens = torch.tensor([[3, 4, 5]])
        for model in (fused.model, copy.deepcopy(fused.model)):
            assert model(tokens, labels=tokens).logits.shape == (1, 3, 128)
        assert not matmuls


@pytest.mark.sweep
def test_predictions_keep_their_logits(tmp_path):
    trainer = Case("trainer").build(tmp_path)
    expected = trainer.predict(trainer.eval_dataset).predictions
    use_fused_loss(trainer)
    assert (trainer.predict(trainer.eval_dataset).predictions == expected).all()


@pytest.mark.sweep
def test_prompt_tuning(tmp_path):
    def tune_prompt(kind):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return lambda model, **arguments: kind(model=peft.get_peft_model(model, config), **arguments)

    for kind in ("trainer", "sft"):
        assert_equals_stock(Case(kind, subclass=tune_prompt), tmp_path)


def overriding(name):
    return lambda kind: type("Mine", (kind,), {name: lambda *_, **__: None})


def with_own_loss(trainer):
    trainer.model.loss_function = lambda logits, **_: logits.sum()


def with_z_loss(trainer):
    def add(_, __, output):
        if output.loss is not None:
            output.loss = output.loss + 1e-6 * output.logits.logsumexp(-1).square().mean()

    trainer.model.register_forward_hook(add)


def with_ia3_on_the_head(kind):
    config = peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[])
    return lambda model, **arguments: kind(model=peft.get_peft_model(model, config), **arguments)


def with_model(make):
    return lambda kind: lambda model, **arguments: kind(model=make(model.config), **arguments)


def masked_model(_):
    return BertForMaskedLM(BertConfig(vocab_size=128, hidden_size=12, intermediate_size=8, num_hidden_layers=1))


def with_zero_3(trainer):
    trainer.accelerator = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=SimpleNamespace(zero_stage=3)))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        *((Case(kind, subclass=overriding("compute_loss")), "Mine overrides compute_loss") for kind in KINDS),
        (Case("grpo", subclass=overriding("_compute_loss")), "overrides _compute_loss"),
        (Case("gkd", subclass=overriding("generalized_jsd_loss")), "overrides generalized_jsd_loss"),
        (Case("sft", adjust=lambda trainer: setattr(trainer, "compute_loss", print)), "overrides compute_loss"),
        (Case("sft", {"label_smoothing_factor": 0.1}), "label_smoothing_factor"),
        (Case("trainer", {"label_smoothing_factor": 0.1}), "label_smoothing_factor"),
        (Case("trainer", arguments={"compute_loss_func": print}), "compute_loss_func"),
        (Case("trainer", {"use_liger_kernel": True}), "use_liger_kernel"),
        (Case("trainer", adjust=with_own_loss), "not transformers' cross-entropy"),
        (Case("trainer", adjust=with_z_loss), "not transformers' cross-entropy"),
        (Case("trainer", lora=ON_HEAD | {"use_dora": True, "init_lora_weights": True}), "DoRA"),
        (Case("trainer", subclass=with_ia3_on_the_head), "trains ia3_l"),
        (Case("trainer", subclass=with_model(LlamaForSequenceClassification)), "no linear output layer"),
        (Case("trainer", subclass=with_model(masked_model)), "not transformers' cross-entropy"),
        (Case("trainer", subclass=with_model(lambda _: torch.nn.Linear(1, 1))), "not of transformers"),
        (Case("sft", adjust=with_zero_3), "ZeRO-3"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_the_call(case, message, tmp_path):
    trainer = case.build(tmp_path)
    before = dict(vars(trainer))
    with pytest.raises(ValueError, match=message):
        use_fused_loss(trainer)
    assert vars(trainer).keys() == before.keys()


def test_a_subclass_that_keeps_the_loss_is_taken(matmuls, tmp_path):
    trainer = Case("sft", subclass=overriding("create_model_card")).build(tmp_path)
    use_fused_loss(trainer)
    assert trainer.evaluate()["eval_loss"] > 0 and matmuls["project"]


def test_other_things_and_other_versions_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="got Linear"):
        use_fused_loss(torch.nn.Linear(1, 1))
    trainer = Case("sft").build(tmp_path)
    monkeypatch.setattr(trl.trainer.utils._ChunkedLogProbFunction, "forward", lambda ctx, hidden, other: None)
    with pytest.raises(ValueError, match=r"written for TRL 1\.21"):
        use_fused_loss(trainer)
