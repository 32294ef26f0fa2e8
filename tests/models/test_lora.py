"""New adapters, on experts above all, against peft's own forward pass."""

import os
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from posttrain.models.lora import add_lora
from posttrain.recipes import SFTConfig, sft
from tests.ranks import on_ranks
from tests.recipes.support import column
from tests.saved_models import save_tiny
from tests.tiny_models import VOCAB_SIZE, tiny_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

FULL_SWEEPS = os.getenv("POSTTRAIN_FULL_SWEEPS") == "1"


def trained_shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_experts_give_pefts_values_and_gradients_without_a_copy_of_their_weights(architecture):
    ours = tiny_model(architecture)
    plain = deepcopy(ours)
    wrapped = add_lora(ours, 3, [], seed=0)
    theirs = peft.get_peft_model(plain, deepcopy(wrapped.active_peft_config))
    with torch.no_grad():
        for name in trained_shapes(ours):
            plain.get_parameter(name).copy_(ours.get_parameter(name).normal_(std=0.1))
    stacks = [weight for name, weight in ours.named_parameters() if weight.ndim == 3 and "experts" in name]
    ids, kept = torch.randint(VOCAB_SIZE, (2, 9)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        loss = ours(input_ids=ids, labels=ids).loss
    expected = theirs(input_ids=ids, labels=ids).loss
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert any(".experts." in name for name in trained_shapes(ours))
    for name in trained_shapes(ours):
        torch.testing.assert_close(ours.get_parameter(name).grad, plain.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
    shapes = {shape for stack in stacks for shape in (stack.shape, stack.mT.shape)}
    assert {tensor.data_ptr() for tensor in kept if tensor.shape in shapes} <= {stack.data_ptr() for stack in stacks}


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "deepseek_v3", "granitemoe", "falcon"])
def test_the_default_holds_all_of_all_linear(architecture):
    """Checkpoints that were trained with it must find a place for each of their tensors."""
    ours, plain = tiny_model(architecture), tiny_model(architecture)
    add_lora(ours, 4, [], seed=0)
    peft.get_peft_model(plain, peft.LoraConfig(r=4, target_modules="all-linear"))
    assert trained_shapes(plain).items() <= trained_shapes(ours).items()


@pytest.mark.parametrize(
    ("targets", "reached"),
    [
        (["q_proj"], set()),
        (["down_proj"], {"down_proj"}),
        (["q_proj", "gate_proj", "up_proj"], {"gate_up_proj"}),
        (["w1", "w2", "w3"], {"gate_up_proj", "down_proj"}),
    ],
)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
def test_targets_name_experts_too(architecture, targets, reached):
    names = add_lora(tiny_model(architecture), 2, targets, seed=0).base_model.targeted_parameter_names
    assert {name.rpartition(".")[2] for name in names} == reached


def test_targets_that_name_no_layer_are_reported_and_all_linear_is_the_default():
    with pytest.warns(UserWarning, match="name no layer of the text model: q_proj$"):
        add_lora(tiny_model("phi3"), 2, ["o_proj", "q_proj"], seed=0)
    named, default = (add_lora(tiny_model("phi3"), 2, targets, seed=0) for targets in (["all-linear"], []))
    assert trained_shapes(named) == trained_shapes(default)


def train(rank, *configs):
    for config in configs:
        sft(config)


@pytest.mark.parametrize("architecture", ["gpt_oss", *["qwen3_moe", "llama4"] * FULL_SWEEPS])
def test_experts_train_alike_sharded_recomputed_and_in_bf16(architecture, tmp_path):
    rows = [{"prompt": "Tide" * count, "completion": " at six"} for count in (1, 2)]
    student = save_tiny(tmp_path / "student", architecture)
    plain = SFTConfig(student=student, data=rows, out=tmp_path / "plain", steps=2, batch_size=2, lora_rank=2, lr=1e-3)
    sharded, sharded_bf16, bf16 = (
        replace(plain, out=tmp_path / str(index), gradient_checkpointing=True, dtype=dtype)
        for index, dtype in enumerate(["float32", "bfloat16", "bfloat16"])
    )
    on_ranks(2, train, sharded, sharded_bf16)
    train(0, plain, bf16)
    for config, tolerance in ((sharded, 1e-4), (sharded_bf16, 0.1), (bf16, 0.1)):
        for name in ("loss", "grad_norm"):
            assert column(config, name) == pytest.approx(column(plain, name), rel=tolerance)
