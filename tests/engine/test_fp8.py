from copy import deepcopy

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from posttrain.memory import GIB
from posttrain.models.decoding import fp8
from posttrain.rollout import LocalEngine, Request
from tests.engine.driving import Transcript, assert_sampled_from, forward_logprobs, mixed_requests, prompt, run
from tests.engine.recorded_graphs import engine_with_graphs, slow_on_kernels
from tests.engine.test_kernels import as_e4m3
from tests.tiny_models import tiny_model

AttentionInterface.register(
    "rounded_cache",
    lambda module, query, key, value, *rest, **options: sdpa_attention_forward(
        module, query, as_e4m3(key), as_e4m3(value), *rest, **options
    ),
)


def rounded_copy(model, fp8_kv_cache=False, fp8_weights=False):
    """A model whose plain forward pass rounds what the engine should."""
    model = deepcopy(model)
    if fp8_kv_cache:
        model.set_attn_implementation("rounded_cache")
    for name, layer in model.named_modules():
        if fp8_weights and name.endswith("_proj"):
            layer.weight.data = as_e4m3(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: as_e4m3(inputs[0]))
    return model


def median_gap(model, requests, transcript):
    """A value at the edge between two codes may go either way, so single tokens can be off."""
    gaps = [
        forward_logprobs(model, request, transcript.tokens[request.id]) - torch.tensor(transcript.logprobs[request.id])
        for request in requests
    ]
    return float(torch.cat(gaps).abs().median())


@pytest.mark.parametrize("option", ["fp8_kv_cache", "fp8_weights"])
def test_logprobs_are_those_of_the_rounded_model(option, hardware, tmp_path):
    model, requests = tiny_model("llama", attention_bias=True).to(hardware), mixed_requests()
    engine = LocalEngine(model, prefill_tokens=48, **{option: True})
    transcript = Transcript().submit(engine, requests).step(engine, 6)
    engine.suspend(tmp_path)
    engine.restore(tmp_path)
    transcript.submit(engine, requests).finish(engine)
    assert engine.statistics.restored_tokens
    assert median_gap(rounded_copy(model, **{option: True}), requests, transcript) < 1e-4
    assert 1e-3 < median_gap(model, requests, transcript) < 0.5

    exact = LocalEngine(model)
    exact.restore(tmp_path)
    assert_sampled_from(model, requests, run(exact, requests))


@slow_on_kernels
def test_graphs_are_kept_and_follow_new_weights(device, monkeypatch):
    model, requests = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1), [Request("a", prompt(3), 3)]
    options, captured = {"fp8_kv_cache": True, "fp8_weights": True}, []
    engine = engine_with_graphs(monkeypatch, model.to(device), draft_tokens=0, **options)
    for _ in range(2):
        assert median_gap(rounded_copy(model, **options), requests, run(engine, requests)) < 1e-4
        captured.append(engine.statistics.graphs_captured)
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert captured[0] == captured[1] > 0 and not engine._fp8_arena._range.is_mapped()


def test_the_cache_takes_half_the_bytes_and_a_scale():
    model = tiny_model("llama", head_dim=128).bfloat16()
    request, budget = Request("a", [1], 127), 128 * 2 * 2 * 2 * (128 + 4) / GIB  # tokens, layers, planes, heads
    LocalEngine(model, fp8_kv_cache=True, memory_gb=budget).check(request)
    with pytest.raises(ValueError, match="memory_gb"):
        LocalEngine(model, memory_gb=1.9 * budget).check(request)


def test_routers_adapters_and_the_head_are_left_alone():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(r=16, target_modules=["q_proj"]))
    model.base_model.model.model.layers[0].mlp.gate = torch.nn.Linear(64, 16)
    names = {name.rpartition(".")[2] for name, layer in model.named_modules() if layer in fp8.roundable_linears(model)}
    assert names == {"base_layer", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("lfm2", {"fp8_kv_cache": True}, "needs the paged decoder"),
        ("gpt2", {"fp8_weights": True}, "plain linear layers"),
        ("llama", {"draft_tokens": -1}, "draft_tokens"),
    ],
)
def test_what_cannot_be_done_is_refused(architecture, options, message):
    with pytest.raises(ValueError, match=message):
        LocalEngine(tiny_model(architecture), **options)


def test_torch_accepts_the_operands_of_the_fp8_matmul(fake_cuda, monkeypatch):
    monkeypatch.setattr(fp8, "has_fp8_matmul", lambda _: True)
    model = tiny_model("llama", attention_bias=True).to(fake_cuda.device, torch.bfloat16)
    for layer, forward in fp8.fp8_forwards(model, fp8.Arena(fake_cuda.device)):
        output = forward(layer.weight.new_empty(1, 5, layer.in_features))
        assert (output.shape, output.dtype) == ((1, 5, layer.out_features), torch.bfloat16)


@pytest.mark.gpu
def test_the_fp8_matmul_sums_the_products_of_the_rounded_operands():
    model = tiny_model("llama", attention_bias=True).to("cuda", torch.bfloat16)
    for layer, forward in fp8.fp8_forwards(model, fp8.Arena(model.device)):
        inputs = torch.randn(1, 5, layer.in_features).to(layer.weight)
        expected = torch.nn.functional.linear(as_e4m3(inputs), as_e4m3(layer.weight), layer.bias)
        torch.testing.assert_close(forward(inputs), expected, atol=0.05, rtol=0.02)
