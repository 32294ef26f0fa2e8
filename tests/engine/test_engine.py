import copy
import gc
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from posttrain.cpu import linear
from posttrain.cpu import matmul as cpu_matmul
from posttrain.memory import GIB
from posttrain.models.decoding import decoder as decoding_model
from posttrain.models.decoding import pages
from posttrain.rollout import RolloutClient
from posttrain.rollout.local import LocalEngine
from posttrain.rollout.request import Request
from tests.engine.driving import Transcript, assert_sampled_from, mixed_requests, prompt, run
from tests.tiny_models import VOCAB_SIZE, tiny_model

PAGE_GB = 64 * 2 * 2 * 32 * 4 / GIB  # of the tiny Llama: tokens, layers, keys and values, width, bytes

both_decoders = pytest.mark.parametrize("architecture", ["llama", "lfm2"])


@pytest.fixture
def model():
    return tiny_model("llama")


@both_decoders
def test_a_sample_does_not_depend_on_its_neighbours(architecture):
    engine, requests = LocalEngine(tiny_model(architecture)), mixed_requests()
    together = run(engine, requests).tokens
    assert together == run(engine, requests[::-1]).tokens
    assert together == {request.id: run(engine, [request]).tokens[request.id] for request in requests}
    assert together["r2"] != together["r3"][:5]


@both_decoders
def test_any_order_of_arrivals_cancellations_and_interruptions(architecture, tmp_path_factory):
    model, requests = tiny_model(architecture), mixed_requests()
    expected = run(LocalEngine(model), requests).tokens
    engines = [
        LocalEngine(model, prefill_tokens=25),
        LocalEngine(model, max_batch_size=3),
        LocalEngine(model, memory_gb=5 * PAGE_GB, prefill_tokens=64),
    ]
    actions = st.sampled_from([*range(len(requests))] * 2 + ["step"] * 10 + ["suspend", "recompute"])

    @settings(max_examples=12)
    @given(st.sampled_from(engines), st.lists(actions, min_size=10, max_size=30))
    def check(engine, actions):
        transcript, submitted, folder = Transcript(), set(), tmp_path_factory.mktemp("caches")
        engine.restore(folder)
        for action in actions:
            if action == "step":
                transcript.step(engine)
            elif action == "recompute":
                engine.weights_changed(0)
            elif action == "suspend":
                engine.suspend(folder)
                transcript.submit(engine, [requests[index] for index in submitted])
            elif action in submitted:
                engine.cancel(requests[action].id)
                submitted.remove(action)
            else:
                transcript.submit(engine, [requests[action]])
                submitted.add(action)
        transcript.finish(engine)
        for index, request in enumerate(requests):
            tokens = transcript.tokens[request.id]
            assert tokens == expected[request.id][: None if index in submitted else len(tokens)]

    check()


def test_a_stop_id_is_kept_and_ends_the_row_at_once(model):
    request = Request("a", prompt(5), 20)
    tokens = run(LocalEngine(model), [request]).tokens["a"]
    engine, end = LocalEngine(model), tokens.index(tokens[4]) + 1
    stopping = replace(request, stop_ids=(tokens[4], request.prompt_ids[-1]))
    assert run(engine, [stopping]).tokens["a"] == tokens[:end]
    assert engine.statistics.computed_tokens == 5 + end - 1


@both_decoders
def test_a_shared_prompt_or_prefix_is_computed_once(architecture):
    engine, system = LocalEngine(tiny_model(architecture)), prompt(100)
    run(engine, [Request(str(index), system, 1) for index in range(8)])
    assert (engine.statistics.computed_tokens, engine.statistics.passes) == (100, 1)
    run(engine, [Request(str(index), [*system, index % 4, 5, 6], 1) for index in range(8)])
    assert engine.statistics.computed_tokens == 100 + 100 + 4 * 3


@both_decoders
def test_a_long_prompt_is_taken_in_chunks_while_others_decode(architecture):
    model = tiny_model(architecture)
    engine = LocalEngine(model, prefill_tokens=50)
    requests = [Request("short", prompt(1), 9), Request("long", prompt(300), 2)]
    transcript = Transcript().submit(engine, requests).step(engine, 5)
    assert (len(transcript.tokens["short"]), engine.statistics.computed_tokens) == (5, 255)
    assert_sampled_from(model, requests, transcript.finish(engine))


def test_rows_give_way_under_the_memory_budget_and_nothing_is_held_when_idle(model):
    requests = [Request(str(index), prompt(60, index), 75) for index in range(3)]
    engine = LocalEngine(model, memory_gb=4 * PAGE_GB)
    transcript = Transcript().submit(engine, requests).step(engine)
    pool = engine._decoder.pool
    memory, address = weakref.ref(pool.planes[0]), pool.planes[0].data_ptr()
    while engine.pending:
        assert (pool.capacity, pool.planes[0].data_ptr()) == (4, address)
        transcript.step(engine)
    assert engine.statistics.evictions
    assert_sampled_from(model, requests, transcript)
    assert memory() is None


@pytest.mark.parametrize("device", ["torch", "interpreter"], indirect=True)
def test_the_pool_stays_within_the_budget_while_it_grows(device, monkeypatch):
    alive, held, grow = [], [], pages.PagePool._grow

    def watched(pool, capacity):
        old = [reference() for reference in alive if reference() is not None]
        grow(pool, capacity)
        alive.append(weakref.ref(pool._stores[0]))
        held.append(sum(store.nbytes for store in [*old, pool._stores[0]]))

    model = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1)
    budget = 10 * 64 * 2 * 16 * 4  # pages, tokens, keys and values, width, bytes
    engine, transcript = LocalEngine(model, memory_gb=budget / GIB), Transcript()
    monkeypatch.setattr(pages.PagePool, "_grow", watched)
    requests = [Request(str(index), prompt(2, index), 4) for index in range(3)]
    for request in requests:
        transcript.submit(engine, [request]).step(engine)
    assert_sampled_from(model, requests, transcript.finish(engine))
    assert len(held) == 3 and max(held) == budget
    assert all(reference() is None for reference in alive)


def test_ids_past_the_vocabulary_are_never_sampled(model):
    request = Request("a", prompt(4), 40, temperature=3.0)
    transcript = run(LocalEngine(model, vocab_size=10), [request])
    tokens = transcript.tokens["a"]
    assert max(tokens) < 10
    logits = model(torch.tensor([request.prompt_ids + tokens])).logits[0, 3:-1, :10]
    assert transcript.logprobs["a"] == pytest.approx((logits / 3).log_softmax(1)[range(40), tokens].tolist(), abs=1e-4)


def test_the_generation_config_is_ignored(model):
    requests = mixed_requests()
    expected = run(LocalEngine(model), requests).tokens
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=expected["r7"][0])
    assert run(LocalEngine(model), requests).tokens == expected


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])
def test_a_model_in_training_is_left_as_it_was(architecture):
    model, requests = tiny_model(architecture).train(), mixed_requests()
    model.gradient_checkpointing_enable()
    model.get_input_embeddings().eval()

    def state():
        modules = [
            {name: copy.copy(x) if isinstance(x, dict) else x for name, x in vars(m).items()} for m in model.modules()
        ]
        return repr([sorted(each.items()) for each in modules]), model.config._attn_implementation

    before, generator = state(), torch.get_rng_state()
    engine = LocalEngine(model)
    transcript = Transcript().submit(engine, requests).step(engine, 3)
    assert state() == before
    assert torch.equal(torch.get_rng_state(), generator)
    model(torch.tensor([prompt(9)]), labels=torch.tensor([prompt(9)])).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    transcript.finish(engine)
    assert_sampled_from(model.eval(), requests, transcript)


def fused_step(model):
    model(token_ids := torch.tensor([prompt(9)], device=model.device), labels=token_ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.02, fused=True).step()


def replace_parameter(model):
    layer = model.model.layers[0].self_attn.v_proj
    layer.weight = torch.nn.Parameter(-layer.weight.detach())


def edit_one_value(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight[-1, -1] += 1


@pytest.mark.parametrize("update", [fused_step, replace_parameter, edit_one_value])
@pytest.mark.parametrize("announced", [True, False])
def test_new_weights_apply_from_the_next_token(model, update, announced):
    engine, requests = LocalEngine(model, policy_version=3), [Request(name, prompt(20), 6) for name in "ab"]
    transcript = Transcript().submit(engine, requests).step(engine, 2)
    update(model)
    if announced:
        engine.weights_changed(4)
    assert_sampled_from(model, requests, transcript.finish(engine), start=2)
    assert transcript.versions["a"] == [3] * 2 + [4 if announced else 3] * 4


def test_any_change_between_calls_needs_no_announcement(model):
    engine, requests = LocalEngine(model), mixed_requests()[:3]
    run(engine, requests)
    model.model.layers[0].self_attn.v_proj.weight.data[-1] += 1
    assert_sampled_from(model, requests, run(engine, requests))
    model.double()
    assert_sampled_from(model, requests, run(engine, requests), atol=1e-5)


def test_an_adapter_is_sampled_with(model):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        model, peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, task_type="CAUSAL_LM")
    )
    engine, requests = LocalEngine(model), mixed_requests()
    transcript = run(engine, requests)
    assert engine.decoder == "paged"
    assert_sampled_from(model.eval(), requests, transcript)


def adapt_experts(model):
    peft = pytest.importorskip("peft")
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(init_lora_weights=False, target_modules=[], target_parameters=experts)
    )


def replace_a_weight_in_every_pass(model):
    def replace(layer, _):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())

    model.lm_head.register_forward_pre_hook(replace)
    return model


@pytest.mark.parametrize("prepare", [adapt_experts, replace_a_weight_in_every_pass])
def test_a_model_that_writes_its_own_weights_keeps_its_caches_until_they_are_updated(prepare):
    model, requests = prepare(tiny_model("qwen3_moe")), [Request("a", prompt(40), 5)]
    engine = LocalEngine(model, prefill_tokens=16)
    transcript = Transcript().submit(engine, requests).step(engine, 4)
    assert engine.statistics.computed_tokens == 41
    with torch.no_grad():
        model.get_input_embeddings().weight.neg_()
    assert_sampled_from(model.eval(), requests, transcript.finish(engine), start=2)


def test_an_engine_that_stops_advancing_raises(model):
    engine, requests = LocalEngine(model, prefill_tokens=16), [Request("a", prompt(20), 2)]
    transcript = Transcript().submit(engine, requests)
    with pytest.raises(RuntimeError, match="stopped advancing"):
        for _ in range(100):
            transcript.step(engine)
            replace_parameter(model)
    assert_sampled_from(model, requests, transcript.finish(engine))


def test_autocast():
    model, requests = tiny_model("llama", initializer_range=0.05), mixed_requests()
    engine = LocalEngine(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_sampled_from(model, requests, run(engine, requests), atol=0.1)
    assert engine.decoder == "paged"


@pytest.mark.skipif(not cpu_matmul.HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize("preferred", [True, False], ids=["oneDNN", "MKL"])
@pytest.mark.parametrize("free", [0, 1 << 40], ids=["no room to pack", "packed"])
def test_decoding_from_reordered_weights(free, preferred, monkeypatch):
    packed, pack = [], cpu_matmul.reorder
    monkeypatch.setattr(cpu_matmul, "reorder", lambda weight: packed.append(weight) or pack(weight))
    monkeypatch.setattr(cpu_matmul, "PREFERS_ONEDNN", preferred)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(linear, "free_bytes", lambda _: free)
    model, requests = tiny_model("llama", attention_bias=True), mixed_requests()
    engine = LocalEngine(model)
    assert engine.decoder == "paged"
    packed.clear()
    assert_sampled_from(model, requests, run(engine, requests))
    assert bool(packed) == bool(free)


@both_decoders
def test_a_pass_that_breaks_off_loses_nothing(architecture):
    model, requests = tiny_model(architecture), mixed_requests()
    engine = LocalEngine(model)
    transcript = Transcript().submit(engine, requests).step(engine, 4)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    assert_sampled_from(model, requests, transcript.finish(engine))


@pytest.mark.parametrize(
    ("prompt_ids", "new", "options", "message"),
    [
        ([1] * 500, 13, {}, "context of 512 tokens: it has 500 prompt tokens and up to 13 new"),
        ([1] * 9, 2, {"max_context": 10}, "context of 10"),
        ([1] * 60, 5, {"memory_gb": PAGE_GB}, "memory_gb"),
        ([VOCAB_SIZE], 1, {}, "outside the model's range"),
    ],
)
def test_requests_that_cannot_be_served_are_refused(model, prompt_ids, new, options, message):
    engine = LocalEngine(model, **options)
    with pytest.raises(ValueError, match=message):
        engine.submit(Request("a", prompt_ids, new))
    assert not engine.pending


def test_a_row_may_fill_the_context():
    model, request = tiny_model("gpt2"), Request("a", prompt(509), 3)
    assert_sampled_from(model, [request], run(LocalEngine(model), [request]))


def test_yarn_stretches_the_context():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 4.0}
    model, request = tiny_model("llama", rope_parameters=rope, max_position_embeddings=32), Request("a", prompt(125), 3)
    engine = LocalEngine(model)
    assert engine.max_context == 128
    assert_sampled_from(model, [request], run(engine, [request]))


def test_longrope_is_limited_to_where_its_frequencies_hold():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 16.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32} | factors
    assert LocalEngine(tiny_model("llama", rope_parameters=rope)).max_context == 32


@pytest.mark.parametrize(
    "options", [{"vocab_size": VOCAB_SIZE + 1}, {"vocab_size": 0}, {"memory_gb": -1}, {"max_batch_size": 1.5}], ids=str
)
def test_bad_options_are_refused(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LocalEngine(model, **options)


def test_an_idle_engine_holds_no_copy_of_the_weights(tmp_path, monkeypatch):
    made, forwards = [], decoding_model.decoding_forwards

    def watched(model):
        layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        stand_ins = forwards(model) or [(layer, partial(torch.nn.Linear.forward, layer)) for layer in layers]
        made.extend(weakref.ref(forward) for _, forward in stand_ins)
        return stand_ins

    monkeypatch.setattr(decoding_model, "decoding_forwards", watched)
    with RolloutClient(LocalEngine(tiny_model("llama")), tmp_path) as client:
        gc.collect()
        gc.disable()  # a cycle would keep them through the training that follows
        try:
            made.clear()
            client.generate([Request("a", [1, 2, 3], 8)])
            assert made and not any(each() for each in made)
        finally:
            gc.enable()


def test_a_log_takes_later_weights_of_its_model_but_no_other_model(model, tmp_path):
    with RolloutClient(LocalEngine(model), tmp_path) as client:
        client.generate([Request("a", prompt(3), 2)])
    fused_step(model)
    with RolloutClient(LocalEngine(model, policy_version=1), tmp_path) as client:
        client.generate([Request("b", prompt(3), 2)])
    other = LocalEngine(tiny_model("llama"), policy_version=1)
    with RolloutClient(other, tmp_path) as client, pytest.raises(ValueError, match="another model"):
        client.generate([Request("c", prompt(3), 2)])
