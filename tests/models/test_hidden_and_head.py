import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from posttrain.losses import fused_cross_entropy
from posttrain.models.head import hidden_and_head
from tests.ranks import on_ranks
from tests.tiny_models import tiny_model

peft = pytest.importorskip("peft")

IDS = torch.tensor([[5, 9, 33, 7, 21], [8, 8, 100, 3, 4]])
ADAPTERS = {
    "none": None,
    "LoRA": peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_dropout=0.2),
    "saved head": peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("architecture", ["granitemoe", "gemma2"])
def test_it_follows_the_model_through_training(architecture, adapter):
    model = tiny_model(architecture)
    model = (peft.get_peft_model(model, ADAPTERS[adapter]) if ADAPTERS[adapter] else model).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for step in range(2):
        torch.manual_seed(step)
        expected = model(input_ids=IDS).logits[:, -IDS.shape[1] :]
        torch.manual_seed(step)
        hidden, head = hidden_and_head(model, IDS)
        torch.testing.assert_close(logits := head.logits(hidden), expected, rtol=1e-4, atol=1e-5)
        ours, theirs = (torch.autograd.grad(side.square().mean(), weights) for side in (logits, expected))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
        with torch.no_grad():
            for weight, grad in zip(weights, ours, strict=True):
                weight -= grad


def test_a_model_that_drops_the_padding_of_its_vocabulary():
    model = tiny_model("llama")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits[..., :100]))
    hidden, head = hidden_and_head(model, IDS)
    torch.testing.assert_close(head.logits(hidden), model(IDS).logits)


def gradients_when_wrapped(rank):
    def loss(model, ids):
        hidden, head = hidden_and_head(model, ids)
        return fused_cross_entropy(hidden[:, :-1].flatten(0, 1), head, ids[:, 1:].flatten()).loss

    def build():
        torch.manual_seed(0)
        return tiny_model("granite", logits_scaling=6.0)

    plain, replicated, sharded, in_one_piece, rounded = (build() for _ in range(5))
    plain(IDS, labels=IDS).loss.backward()
    replicated = torch.nn.parallel.DistributedDataParallel(replicated)
    loss(replicated, IDS[rank, None]).backward()
    mesh = init_device_mesh("cpu", (2,))
    for module in (sharded.lm_head, *sharded.model.layers, sharded):  # so that the head is freed after its call
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    fully_shard(in_one_piece, mesh=mesh, reshard_after_forward=True)
    expected = [weight.grad for weight in plain.parameters()]
    torch.testing.assert_close([weight.grad for weight in replicated.parameters()], expected)
    for model in (sharded, in_one_piece):
        loss(model, IDS[rank, None]).backward()
        torch.testing.assert_close([weight.grad.full_tensor() for weight in model.parameters()], expected)

    fully_shard(rounded, mesh=mesh, mp_policy=MixedPrecisionPolicy(*[torch.bfloat16] * 3))
    assert hidden_and_head(rounded, IDS)[1].scale == pytest.approx(1 / 6, rel=1e-6)


@pytest.mark.sweep
def test_under_ddp_and_fsdp():
    on_ranks(2, gradients_when_wrapped)
