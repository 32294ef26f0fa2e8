"""Graphs on a real GPU, and their capture on stand-ins. test_device_loop.py replays recordings of passes on a CPU."""

import gc
import itertools
import warnings
from contextlib import contextmanager, nullcontext
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch

from posttrain.addresses import Arena
from posttrain.models.decoding import graphs
from posttrain.rollout.local import LocalEngine
from posttrain.rollout.request import Request
from tests.engine.driving import Transcript, assert_sampled_from, mixed_requests, prompt, run
from tests.tiny_models import tiny_model


class Stream(NamedTuple):
    device: torch.device
    number: int

    def wait_stream(self, other):
        pass


@pytest.fixture
def captures(monkeypatch):
    """Stands in for torch.cuda. Gets each capture's stream, and whether garbage could be collected during it."""
    numbers, seen = itertools.cycle([0, 0, 0, 1]), []  # other users of torch's pool take streams in between

    @contextmanager
    def graph(graph, pool, stream, capture_error_mode):
        seen.append((stream.number, gc.isenabled()))
        yield

    monkeypatch.setattr(graphs, "_stream_owners", {})
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(device, next(numbers)))
    monkeypatch.setattr(torch.cuda, "graph", graph)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    for name in ("CUDAGraph", "current_stream", "graph_pool_handle", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    return seen


def new_graphs():
    return graphs.Graphs(torch.device("cpu"), True, graphs.GraphCounts())


def test_graphs_that_may_be_deleted_apart_are_captured_on_different_streams(captures):
    student = new_graphs()
    for key in range(2):
        student.run(key, list)
        new_graphs().run(key, list)
    assert captures == [(0, False), (1, False)] * 2 and gc.isenabled()


@pytest.mark.parametrize(("waits", "is_captured"), [(1, True), (2, False)])
def test_only_a_wait_that_repeats_rules_out_graphs(waits, is_captured, captures):
    calls = itertools.count()

    def step():
        if next(calls) < waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return "output"

    assert (own := new_graphs()).run("key", step) == "output"
    assert own.enabled == bool(captures) == is_captured


@pytest.mark.gpu
def test_graphs_outlive_another_engines():
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    tokens = run(engine := LocalEngine(model), requests).tokens
    run(LocalEngine(model), requests)
    gc.collect()
    torch.cuda.empty_cache()
    assert run(engine, requests).tokens == tokens and not engine.statistics.graph_failures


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
