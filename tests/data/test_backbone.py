import copy
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from posttrain.data import Loader, Plan, Store
from posttrain.models.attention import packed as packed_attention
from posttrain.models.backbone import Backbone
from posttrain.models.head import last_hidden_states
from tests.data.samples import grouped, random_samples
from tests.hub import BASE, download
from tests.tiny_models import ARCHITECTURES, tiny_model

LEAKY = {"qwen3_5_text", "lfm2"}
LENGTHS = [21, 2, 70, 1, 9, 66]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(packed_attention, "_BLOCK", 24)


def alone(model, samples):
    """Each sample through the plain model, by itself."""
    inputs = [(each.token_ids[None, :-1].long().to(model.device), each.loss_mask[1:]) for each in samples]
    return torch.cat([last_hidden_states(model, ids, use_cache=False)[0, mask] for ids, mask in inputs if len(mask)])


def gradients(model, hidden):
    model.zero_grad()
    (hidden * torch.linspace(-1, 1, hidden.numel()).view_as(hidden).mul(99).sin().to(hidden)).sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_agree(model, plain, samples, backbone):
    hidden, expected = backbone(samples), alone(plain, samples)
    torch.testing.assert_close(hidden, expected, rtol=1e-4, atol=1e-4)
    ours, theirs = gradients(model, hidden), gradients(plain, expected)
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-4, name


@contextmanager
def counting(model):
    calls = []
    with model.register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs["input_ids"]), with_kwargs=True):
        yield calls


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_states_and_gradients_match_each_sample_alone(architecture, hardware):
    options = {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"} if architecture == "gemma2" else {}
    model = tiny_model(architecture, **options).to(hardware)
    plain = copy.deepcopy(model)
    with counting(model) as calls:
        backbone = Backbone(model)
    assert (len(calls), backbone.packs) == (1, architecture not in LEAKY)
    assert_agree(model, plain, random_samples(LENGTHS), backbone)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss"])
def test_gradient_checkpointing_with_another_row_in_between(architecture, reentrant):
    model = tiny_model(architecture).train()
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    backbone = Backbone(model)
    assert backbone.shares and all(module.training for module in model.modules())
    samples = random_samples(LENGTHS) + grouped(60)
    assert_agree(model, plain, samples, lambda samples: [backbone(samples), backbone(samples[:8])][0])


def test_longrope_keeps_short_samples_from_long_ones():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
    model = tiny_model("llama", rope_parameters=rope | {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8})
    plain, backbone, samples = copy.deepcopy(model), Backbone(model), random_samples([33, 34, 5, 60])
    assert_agree(model, plain, samples, backbone)
    assert backbone.split_length == 33
    for micro_batch in (samples[::2], samples[1::2]):
        assert_agree(model, plain, micro_batch, backbone.forward)
    with pytest.raises(ValueError, match="cannot share a forward pass"):
        backbone.forward(samples)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_forward_is_one_pass_over_whatever_it_is_given(architecture):
    model = tiny_model(architecture)
    plain, backbone = copy.deepcopy(model), Backbone(model)
    with counting(model) as calls:
        assert_agree(model, plain, random_samples(LENGTHS), backbone.forward)
        assert backbone.forward([]).shape == (0, model.config.hidden_size)
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "leak",
    [
        lambda hidden: hidden + 1e-6 * hidden.cumsum(1),  # far below what bf16 resolves
        lambda hidden: hidden + 0.01 * torch.arange(hidden.shape[1], dtype=hidden.dtype)[:, None],
    ],
)
def test_the_probe_finds_a_leak_that_the_config_does_not_show(leak, dtype):
    model = tiny_model("llama").to(dtype)
    assert Backbone(copy.deepcopy(model)).packs
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: leak(output))
    assert not Backbone(model).packs
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("change", [lambda mask: {"attention_mask": mask.clone()}, lambda _: {"bias": torch.ones(1)}])
def test_attention_that_is_given_more_than_is_understood_runs_unpacked(change):
    model = tiny_model("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, rest, inputs: (rest, inputs | change(inputs["attention_mask"])), with_kwargs=True
    )
    assert not Backbone(model).packs


def test_dropout_does_not_look_like_a_leak():
    assert Backbone(tiny_model("gpt2").train()).packs


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_no_tensor_is_as_large_as_a_mask_for_the_row(architecture):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    backbone = Backbone(tiny_model(architecture))
    with Sizes():
        backbone(random_samples([100] * 15)).sum().backward()
    assert max(sizes) < 1500**2 / 4


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_each_group_of_a_split_takes_one_pass(architecture):
    model, samples = tiny_model(architecture), random_samples([*torch.randint(1, 120, (25,)).tolist(), 300])
    backbone = Backbone(model)
    groups = backbone.split(samples, 256)
    assert sorted(index for group in groups for index in group) == list(range(26))
    for group in groups:
        with counting(model) as calls, torch.no_grad():
            backbone([samples[index] for index in group])
        assert len(calls) == 1 and (calls[0].numel() <= 256 or group == [25])
    with counting(model) as calls, torch.no_grad():
        backbone(samples)
    assert len(calls) == backbone.passes(samples)
    assert sum(call.numel() for call in calls) < 1.4 * sum(map(len, samples))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_idle_passes_reach_every_parameter_and_change_nothing(architecture):
    model, samples = tiny_model(architecture), random_samples([9, 5])
    backbone = Backbone(model)
    expected, idle = gradients(model, backbone(samples)), gradients(model, backbone([]))
    assert idle.keys() == expected.keys() and not any(each.any() for each in idle.values())
    with counting(model) as calls:
        torch.testing.assert_close(gradients(model, backbone(samples, passes=3)), expected)
    assert len(calls) == 3
    with pytest.raises(ValueError, match="passes"):
        backbone(samples, passes=0)


def test_passes_can_be_interleaved_at_layer_boundaries():
    greenlet = pytest.importorskip("greenlet").greenlet
    model, rows, results = tiny_model("gemma3_text"), [random_samples([30, 4]), random_samples([7, 12, 15])], {}
    expected, backbone, main = [alone(model, row) for row in rows], Backbone(model), greenlet.getcurrent()
    for module in [model.model.embed_tokens, *model.model.layers]:
        module.register_forward_pre_hook(lambda *_: main.switch() or None)
    passes = [greenlet(lambda index=index: results.update({index: backbone(rows[index])})) for index in range(2)]
    while len(results) < 2:
        for each in passes:
            each.switch()
    torch.testing.assert_close([results[0], results[1]], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_the_model_stays_a_plain_transformers_model(architecture, tmp_path):
    model, ids = tiny_model(architecture), torch.randint(3, 128, (2, 12))
    options = {"attention_mask": torch.arange(12) >= torch.tensor([[0], [5]]), "max_new_tokens": 4, "pad_token_id": 0}
    logits, generated = model(ids).logits, model.generate(ids, **options)
    Backbone(model)(random_samples([5, 6]))
    assert torch.equal(model(ids).logits, logits) and torch.equal(model.generate(ids, **options), generated)
    assert Backbone(model).packs
    model.save_pretrained(tmp_path)
    assert "posttrain" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits)


def test_ranks_and_micro_batches_add_up_to_the_unpacked_gradient(tmp_path):
    model, store, samples = tiny_model("llama"), Store(tmp_path), random_samples([30, 12, 7, 25, 9, 18, 3])
    plain, backbone = copy.deepcopy(model), Backbone(model)
    alone(plain, samples)[:, 0].mean().backward()
    store.write(samples)
    for rank in range(2):
        for batch in Loader(store, Plan(store.metadata(), 32, world_size=2), rank):
            for micro in batch:
                (backbone(micro)[:, 0].sum() / micro.batch_trained_tokens).backward()
    for ours, theirs in zip(model.model.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.download
def test_a_real_model_packs_in_bf16_and_matches_in_fp32():
    model = AutoModelForCausalLM.from_pretrained(download(BASE), dtype=torch.bfloat16)
    backbone, samples = Backbone(model), random_samples([12, 5, 20])
    assert backbone.packs
    model.float()
    with torch.no_grad():
        torch.testing.assert_close(backbone(samples), alone(model, samples), rtol=1e-3, atol=1e-3)


def test_a_lora_model_packs():
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), adapter)
    plain, backbone = copy.deepcopy(model), Backbone(model)
    assert backbone.packs
    assert_agree(model, plain, random_samples(LENGTHS), backbone)
