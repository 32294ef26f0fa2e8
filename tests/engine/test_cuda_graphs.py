"""Graphs on a real GPU. test_device_loop.py replays recordings of the same passes on a CPU."""

import pytest
import torch

from posttrain.addresses import Arena
from posttrain.rollout.local import LocalEngine
from posttrain.rollout.request import Request
from tests.engine.driving import Transcript, assert_sampled_from, mixed_requests, prompt, run
from tests.tiny_models import tiny_model


@pytest.mark.gpu
def test_graphs_give_the_tokens_of_plain_steps():
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    engine, generator = LocalEngine(model), torch.cuda.get_rng_state()
    transcript = run(engine, requests)
    assert engine.statistics.graphs_captured and not engine.statistics.graph_failures
    assert transcript.tokens == run(LocalEngine(model, cuda_graphs=False, draft_tokens=0), requests).tokens
    assert torch.equal(torch.cuda.get_rng_state(), generator)

    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert_sampled_from(model, requests, run(engine, requests))


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_runs_without_graphs(caplog):
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    model.model.norm.register_forward_hook(lambda _, __, output: output * output.isfinite().all().item())
    engine = LocalEngine(model)
    assert_sampled_from(model, requests, run(engine, requests))
    assert (engine.statistics.graphs_captured, engine.statistics.graph_failures) == (0, 1)
    assert f"waits for the GPU at {__file__}" in caplog.text


@pytest.mark.gpu
def test_graphs_outlive_the_memory_of_the_weights_and_the_cache():
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    engine, arena, captured = LocalEngine(model, memory_gb=1), Arena(model.device), []
    values = [parameter.detach().clone() for parameter in model.parameters()]
    for sign in (1, -1, 1):
        tensors = arena.allocate([(value.shape, value.dtype) for value in values])
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.data = tensors.pop(0).copy_(sign * value)
        assert_sampled_from(model, requests, run(engine, requests))
        captured.append(engine.statistics.graphs_captured)
        for parameter in model.parameters():
            parameter.data = parameter.new_empty(()).expand(parameter.shape)
    assert captured[0] == captured[2] > 0


@pytest.mark.gpu
def test_an_idle_engine_keeps_no_cache():
    engine = LocalEngine(tiny_model("llama").cuda(), memory_gb=1)
    requests = [Request(str(index), prompt(400, index), 100) for index in range(256)]
    run(engine, requests)  # cuBLAS and the graphs take their memory
    before = torch.cuda.memory_allocated()
    transcript = Transcript().submit(engine, requests).step(engine)
    addresses = engine._decoder.pool._arena._range
    assert addresses.is_mapped()
    transcript.finish(engine)
    assert not addresses.is_mapped() and torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_operator_of_a_step_waits_for_the_gpu():
    engine = LocalEngine(tiny_model("llama").cuda(), max_batch_size=3, keep_support=8)
    requests = [Request(str(index), prompt(70, index), 20 + index, top_k=5, top_p=0.9) for index in range(6)]
    run(engine, requests)
    transcript = Transcript().submit(engine, requests).step(engine)
    torch.cuda.set_sync_debug_mode("error")  # which lets the wait for an event pass
    try:
        while engine.pending > 1:
            transcript.step(engine)
    finally:
        torch.cuda.set_sync_debug_mode("default")
