import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from posttrain.models.head import last_hidden_states, probe_head
from tests.tiny_models import ARCHITECTURES, tiny_config, tiny_model

IDS = torch.tensor([[5, 9, 33, 7, 21]])


def assert_reproduces_logits(model):
    head = probe_head(model)
    torch.testing.assert_close(head.logits(last_hidden_states(model, IDS)), model(IDS).logits, rtol=1e-4, atol=1e-5)
    return head


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_head_of_hidden_equals_the_models_logits(architecture):
    model = tiny_model(architecture)
    assert assert_reproduces_logits(model).weight is model.get_output_embeddings().weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "options", "scale", "softcap"),
    [
        ("llama", {}, 1.0, None),
        ("granitemoe", {"logits_scaling": 6.0}, 1 / 6, None),
        # The logits are far too small to show this cap.
        ("gemma2", {"final_logit_softcapping": 30.0, "initializer_range": 1e-3}, 1.0, 30.0),
    ],
)
def test_scale_and_softcap_are_measured_exactly(architecture, options, scale, softcap, dtype):
    head = probe_head(tiny_model(architecture, **options).to(dtype))
    assert head.scale == pytest.approx(scale, rel=2e-7)
    assert head.softcap == softcap


@pytest.mark.parametrize(("architecture", "options"), [("cohere", {"logit_scale": 0.0625}), ("phi", {})])
def test_a_logit_scale_and_a_bias(architecture, options):
    sizes = {name: getattr(tiny_config("llama"), name) for name in ("vocab_size", "hidden_size", "num_attention_heads")}
    config = AutoConfig.for_model(architecture, **sizes, **options, num_hidden_layers=1, intermediate_size=32)
    model = AutoModelForCausalLM.from_config(config).eval()
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    assert_reproduces_logits(model)


def test_an_adapter_on_the_head_is_included_and_trains():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    )
    assert assert_reproduces_logits(model).weight.requires_grad


def test_an_unknown_wrapper_on_the_head_is_refused():
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda _, inputs, output: output + inputs[0][..., :1])
    with pytest.raises(ValueError, match="not the linear map"):
        probe_head(model)


@pytest.mark.parametrize(
    "change", [lambda x: x.clamp(-30, 30), lambda x: x.log_softmax(-1), lambda x: x + torch.arange(128)]
)
def test_any_other_change_to_the_logits_is_refused(change):
    model = tiny_model("llama")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))
    with pytest.raises(ValueError, match="more than a scale and a softcap"):
        probe_head(model)
