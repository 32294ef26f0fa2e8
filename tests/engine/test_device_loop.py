"""The loop that a GPU runs, in Triton's interpreter and on recorded graphs. The plain loop in torch is its oracle."""

import random
from dataclasses import replace

import pytest
import torch

from posttrain.addresses import Arena
from posttrain.rollout import LocalEngine, Request
from posttrain.rollout.local import device_loop
from tests.engine.driving import Transcript, assert_sampled_from, prompt, run
from tests.engine.recorded_graphs import engine_with_graphs, on_kernels, slow_on_kernels
from tests.engine.test_engine import fused_step, replace_parameter
from tests.engine.test_fields import assert_as_in_a_plain_pass, generate
from tests.tiny_models import tiny_model

PAGE_GB = 64 * 2 * 16 * 4 / 2**30  # tokens, keys and values, width, bytes


@pytest.fixture(autouse=True)
def little_padding(monkeypatch):
    monkeypatch.setattr(device_loop, "_FREE_TOKENS", 4)


def small_model(device, architecture="llama", **options):
    return tiny_model(architecture, num_hidden_layers=1, num_key_value_heads=1, **options).to(device)


def plain(model, requests, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POSTTRAIN_BACKEND", "torch")
        return run(LocalEngine(model, **options), requests)


def assert_same(transcript, expected):
    assert transcript.tokens == expected.tokens
    for name, logprobs in expected.logprobs.items():
        assert transcript.logprobs[name] == pytest.approx(logprobs, abs=1e-4)


@on_kernels
def test_drafts_and_graphs_change_no_token(device, monkeypatch):
    """With three tokens to draw from, many drafts are right. Rows cross a page's end, and one waits for a place."""
    model, shared = small_model(device), prompt(122)
    requests = [Request("a", shared, 14), Request("b", shared, 9, temperature=0), Request("c", prompt(3), 7)]
    engine = engine_with_graphs(monkeypatch, model, vocab_size=3, max_batch_size=2)
    assert_same(run(engine, requests), plain(model, requests, vocab_size=3))
    counts = engine.statistics
    assert counts.accepted_tokens >= 5 and counts.drafted_tokens > counts.accepted_tokens
    assert counts.graphs_captured and not counts.graph_failures


@pytest.mark.parametrize("seed", range(1, 4))
@slow_on_kernels
def test_any_arrivals_cancellations_and_interruptions(device, monkeypatch, tmp_path, seed):
    chance, architecture = random.Random(seed), ["llama", "gpt2", "gemma2"][seed % 3]
    model = tiny_model(architecture, num_hidden_layers=1, **{"num_key_value_heads": 1} if seed % 3 != 1 else {})
    cuts = [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.7}, {"stop_ids": [1]}]
    prompts = [prompt(1), prompt(58), prompt(120), prompt(120), prompt(120)[:70] + prompt(50, 1)]
    requests = [Request(str(n), ids, chance.randint(8, 16), **chance.choice(cuts)) for n, ids in enumerate(prompts)]
    expected, submitted = plain(model.to(device), requests, vocab_size=3).tokens, set()
    budget = chance.choice([5, 7, 64]) * PAGE_GB * (4 if architecture == "gpt2" else 1)
    engine = engine_with_graphs(monkeypatch, model, vocab_size=3, memory_gb=budget, draft_tokens=seed % 4)
    transcript = Transcript()
    engine.restore(tmp_path)
    for action in chance.choices([*range(5), *range(5), "suspend", "recompute", *["step"] * 16], k=40):
        if action == "step":
            transcript.step(engine)
            assert engine._decoder.pool.capacity * engine._decoder.pool.page_bytes <= budget * 2**30
        elif action == "recompute":
            engine.weights_changed(0)
        elif action == "suspend":
            engine.suspend(tmp_path)
            transcript.submit(engine, [requests[index] for index in submitted])
        else:
            engine.cancel(requests[action].id)
            transcript.submit(engine, [requests[action]])
            submitted.add(action)
    transcript.finish(engine)
    assert transcript.tokens == {str(n): expected[str(n)] for n in submitted}


@slow_on_kernels
def test_a_row_ends_inside_its_accepted_drafts_and_at_the_end_of_the_context(device, monkeypatch):
    model = tiny_model("gpt2", num_hidden_layers=1, num_attention_heads=1, max_position_embeddings=16).to(device)
    engine = engine_with_graphs(monkeypatch, model, vocab_size=1)
    assert run(engine, [Request("a", [0] * 6, 10)]).tokens == {"a": [0] * 10}
    assert engine.statistics.accepted_tokens == 6


@on_kernels
def test_graphs_outlive_a_rollout_and_the_memory_that_it_used(device, monkeypatch):
    model, requests, arena = small_model(device), [Request("a", prompt(3), 3)], Arena(device)
    engine, captured = engine_with_graphs(monkeypatch, model, draft_tokens=0), []
    values = [parameter.detach().clone() for parameter in model.parameters()]
    for sign in (1, -1):
        tensors = arena.allocate([(value.shape, value.dtype) for value in values])
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data = tensors.pop(0).copy_(sign * value)
        assert_sampled_from(model, requests, run(engine, requests))
        captured.append(engine.statistics.graphs_captured)
        engine.close()
        for parameter in model.parameters():
            parameter.data = parameter.new_empty(()).expand(parameter.shape)
        assert not arena._range.is_mapped() and not engine._decoder.pool._arena._range.is_mapped()
    assert captured[0] == captured[1] > 0


def add_hook(model):
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: -output)


def change_attention_scale(model):
    model.model.layers[0].self_attn.scaling = 2.0


def replace_a_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 3


@on_kernels
def test_no_graph_survives_a_change_that_it_would_miss(device, monkeypatch):
    model, requests = small_model(device), [Request("a", prompt(3), 2)]
    engine, gains = engine_with_graphs(monkeypatch, model, draft_tokens=0), [torch.ones((), device=device)]
    model.model.layers[0].register_forward_hook(lambda _, __, output: output * gains[-1] + gains[-1])
    run(engine, requests)
    for change in (replace_parameter, add_hook, change_attention_scale, replace_a_buffer, None):
        change(model) if change else gains.append(-gains[0])
        assert_sampled_from(model, requests, run(engine, requests))


@pytest.mark.parametrize("update", [fused_step, replace_parameter])
@on_kernels
def test_a_pass_that_ran_ahead_of_an_update_is_dropped(device, monkeypatch, update):
    model, requests = small_model(device), [Request("a", prompt(4), 5)]
    engine = engine_with_graphs(monkeypatch, model, draft_tokens=0)
    transcript = Transcript().submit(engine, requests).step(engine, 3)
    assert (len(transcript.tokens["a"]), engine.statistics.passes) == (2, 3)
    update(model)
    assert_sampled_from(model, requests, transcript.finish(engine), start=2)


@slow_on_kernels
def test_drafted_tokens_have_their_support_and_routing(device, monkeypatch, tmp_path):
    monkeypatch.setattr(device_loop, "drafts_for", lambda rows, most, *_: most)
    model = small_model(device, "mixtral")
    engine = engine_with_graphs(monkeypatch, model, keep_routing=True, keep_support=2, vocab_size=3)
    request = Request("a", [1], 8, top_k=2)
    assert_as_in_a_plain_pass(model, generate(engine, [request, replace(request, id="b", prompt_ids=[2])], tmp_path))
    assert engine.statistics.accepted_tokens


@on_kernels
def test_a_failed_capture_is_reported_once_and_decoding_continues(device, monkeypatch, caplog):
    model, requests = small_model(device), [Request("a", prompt(1), 3)]
    model.model.norm.register_forward_hook(lambda _, __, output: output * output.isfinite().all().item())
    engine = engine_with_graphs(monkeypatch, model)
    assert_sampled_from(model, requests, run(engine, requests))
    assert (engine.statistics.graphs_captured, engine.statistics.graph_failures) == (0, 1)
    assert caplog.text.count("could not be captured") == 1


@slow_on_kernels
def test_logits_that_are_not_numbers_raise_and_lose_no_token(device, monkeypatch):
    model, requests, poison = small_model(device), [Request("a", prompt(2), 5)], torch.ones((), device=device)
    model.lm_head.register_forward_hook(lambda _, __, output: output * poison)
    engine = engine_with_graphs(monkeypatch, model, draft_tokens=1)
    transcript = Transcript().submit(engine, requests).step(engine)
    poison.fill_(torch.nan)
    with pytest.raises(ValueError, match="'a' are NaN"):
        transcript.step(engine, 3)
    poison.fill_(1)
    assert_sampled_from(model, requests, transcript.finish(engine))
