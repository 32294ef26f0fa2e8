import pickle
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from posttrain.quant import disable_qat, enable_qat, fp8_linear, headroom_report
from tests.qat.oracle import assert_close, assert_equal, gradients, logits, rounded, rounded_model
from tests.tiny_models import MOE_ARCHITECTURES, tiny_model


@pytest.mark.parametrize("backend", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
def test_logits_and_gradients_are_those_of_rounded_experts(architecture, backend):
    model = tiny_model(architecture)
    model.set_experts_implementation(backend)
    expected, plain = rounded_model(model), logits(model)
    enable_qat(model)
    assert_equal(logits(model), logits(expected))
    assert_equal(gradients(model), gradients(expected))
    assert (logits(model) - plain).abs().max() > 0.1


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "deepseek_v3", "deepseek_v4"])
def test_linear_layers_by_choice(architecture, hardware):
    plain = tiny_model(architecture).to(hardware)
    model = deepcopy(plain)
    names = enable_qat(model, linears=True, scale_rule="floor")
    assert "lm_head" not in names and any(name.endswith(("o_proj", "o_b_proj")) for name in names)
    assert_close(gradients(model), gradients(rounded_model(plain, names, "floor")))


def test_patterns_match_the_ends_of_names():
    model = tiny_model("mixtral", num_hidden_layers=12)
    names = enable_qat(model, experts="layers.1.*", linears=["layers.0.*.o_proj", "lm_head"])
    assert names == ["model.layers.1.mlp.experts", "model.layers.0.self_attn.o_proj", "lm_head"]


def test_linears_leave_routers_and_attention_that_reads_its_own_weight():
    layers = {"gate": nn.Linear(32, 4), "gate_proj": nn.Linear(32, 32), "attention": nn.MultiheadAttention(32, 2)}
    assert enable_qat(nn.ModuleDict(layers), linears=True) == ["gate_proj"]


def test_parameters_and_keys_stay_and_it_switches_off(tmp_path):
    model = tiny_model("qwen3_moe")
    parameters, state, plain = list(model.parameters()), deepcopy(model.state_dict()), logits(model)
    attributes = [set(vars(module)) for module in model.modules()]
    enable_qat(model, scale_rule="floor")
    names = enable_qat(model, linears=True)
    gradients(model)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    model.save_pretrained(tmp_path)
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state)
    assert sorted(disable_qat(model)) == sorted(names)
    assert_equal(logits(model), plain)
    assert not any(
        {"forward", "_patches"} & (set(vars(m)) - old) for m, old in zip(model.modules(), attributes, strict=True)
    )


def test_each_step_of_a_fused_optimizer_is_seen():
    model = tiny_model("gpt_oss")
    enable_qat(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, fused=True)
    bias = model.model.layers[0].mlp.experts.down_proj_bias.clone()
    for _ in range(2):
        gradients(model)
        optimizer.step()
    actual = logits(model)
    disable_qat(model)
    assert_equal(actual, logits(rounded_model(model)))
    assert not torch.equal(model.model.layers[0].mlp.experts.down_proj_bias, bias)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny_model("qwen3_moe").train()
    expected = gradients(rounded_model(model))
    enable_qat(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equal(gradients(model), expected)
    assert all(isinstance(layer.mlp.experts.down_proj, nn.Parameter) for layer in model.model.layers)


def test_autocast_rounds_the_master_and_not_its_bf16_copy():
    model = tiny_model("mixtral")
    expected = rounded_model(model, enable_qat(deepcopy(model), linears=True))
    enable_qat(model, linears=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(logits(model), logits(expected))


def test_compiles_whole_and_follows_the_switch():
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")  # transformers 5.17 cannot compile grouped_mm's backward in fp32
    plain, expected = logits(model), rounded_model(model, ["model.layers.0.self_attn.o_proj"])
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_close(logits(model), plain)
    enable_qat(model, linears="o_proj")
    assert_close(logits(model), logits(expected))
    assert_close(gradients(model), gradients(expected))
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    disable_qat(model)
    assert_close(logits(model), plain)


def test_copies_use_their_own_weights():
    layer, inputs = nn.Linear(64, 8), torch.randn(3, 64)
    enable_qat(layer, linears=True)
    for copy in (deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        nn.init.normal_(copy.weight)
        assert_equal(copy(inputs), nn.functional.linear(inputs, rounded(copy.weight), copy.bias))


def test_other_wrappers_of_forward_survive():
    layer, inputs = nn.Linear(32, 8), torch.randn(3, 32)
    plain, inner = layer(inputs), layer.forward
    layer.forward = lambda x: inner(x) * 2
    enable_qat(layer, linears=True)
    ours = layer.forward
    layer.forward = lambda x: ours(x) + 1
    assert_equal(layer(inputs), nn.functional.linear(inputs, rounded(layer.weight), layer.bias) * 2 + 1)
    disable_qat(layer)
    assert_equal(layer(inputs), plain * 2 + 1)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_fp8_compute_is_fp8_linear_for_each_routed_expert(architecture, device):
    model = tiny_model(architecture, num_hidden_layers=1).to(device)
    enable_qat(model, compute="fp8")
    experts = model.model.layers[0].mlp.experts
    hidden = torch.randn(5, 64, device=device, requires_grad=True)
    chosen = torch.tensor([[0, 3], [3, 1], [1, 0], [3, 0], [0, 1]], device=device)
    shares = torch.rand(5, 2, device=device, requires_grad=True)

    def project(rows, name, expert):
        weight = getattr(experts, name)[expert]
        if architecture == "gpt_oss":
            return fp8_linear(rows, weight.T) + getattr(experts, f"{name}_bias")[expert]
        return fp8_linear(rows, weight)

    expected = sum(
        project(experts._apply_gate(project(hidden, "gate_up_proj", expert)), "down_proj", expert)
        * (shares * (chosen == expert)).sum(1, keepdim=True)
        for expert in range(4)
    )
    actual, leaves = experts(hidden, chosen, shares), [hidden, shares, *experts.parameters()]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (actual, expected)))


def test_fp8_compute_differs_only_by_the_rounding_of_inputs():
    layer = nn.Linear(128, 16)
    exact = torch.randn(4, 128).to(torch.float8_e4m3fn).float()
    enable_qat(layer, linears=True, compute="fp8")
    assert_close(layer(exact), nn.functional.linear(exact, rounded(layer.weight), layer.bias))
    assert_equal(layer(exact * 1.01), layer(exact))


def test_headroom_report_puts_the_tightest_weight_first():
    model = tiny_model("gpt_oss")
    enable_qat(model, linears="q_proj", compute="fp8")
    model.model.layers[1].mlp.experts.down_proj.data[2, :32, 5] *= 2.0**-20
    report = headroom_report(model)
    assert [row.lossless for row in report] == [False] + [True] * 5
    assert (report[0].name, report[0].worst_block) == ("model.layers.1.mlp.experts.down_proj", (2, 0, 0))


@pytest.mark.parametrize(
    ("architecture", "config", "options", "message"),
    [
        ("llama", {}, {}, "nothing to quantize.*linears=True"),
        ("mixtral", {}, {"experts": False}, "nothing to quantize"),
        ("mixtral", {}, {"linears": ["o_proj", "o_prj"]}, "'o_prj' matches none"),
        ("mixtral", {}, {"linears": 3}, "linears must be"),
        ("mixtral", {}, {"scale_rule": "ceil"}, "scale_rule"),
        ("mixtral", {}, {"compute": "fp4"}, "compute"),
        ("mixtral", {"intermediate_size": 48}, {}, "multiple of 32.*layers.0.mlp.experts.down_proj"),
        ("granitemoe", {}, {"linears": "lm_head"}, "lm_head.weight: it is tied"),
    ],
)
def test_a_bad_call_changes_nothing(architecture, config, options, message):
    model = tiny_model(architecture, **config)
    with pytest.raises(ValueError, match=message):
        enable_qat(model, **options)
    assert disable_qat(model) == []


def test_importing_loads_neither_transformers_nor_triton():
    check = "import sys, posttrain.quant.indexer; assert not {'transformers', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
