import pytest
import torch

from posttrain.models.decoding import graphs
from posttrain.models.decoding.decoder import SamplingPatch, Span
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.rollout.local import LocalEngine
from posttrain.rollout.request import Request
from tests.engine.driving import assert_sampled_from, mixed_requests, prompt, run
from tests.tiny_models import VOCAB_SIZE, tiny_model


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_step_bound_to_fixed_buffers_serves_later_steps(device, monkeypatch):
    """The step is repeated as it was first made, so like a graph it sees only what is written to its buffers."""
    monkeypatch.setattr(graphs, "capture", lambda step, _: step)
    model = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1)
    engine = LocalEngine(model, max_batch_size=3)
    engine._decoder.cuda_graphs = True
    requests = [Request(str(length), prompt(length), 2 + length) for length in (1, 2, 3, 4)]
    assert_sampled_from(model, requests, run(engine, requests))
    # One for eight tokens, which later steps fill with rows, a new prompt and padding.
    assert (engine.statistics.graphs_captured, engine.statistics.graph_failures) == (1, 0)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_a_failed_capture_is_reported_once_and_decoding_continues(device, monkeypatch, caplog):
    def fail(step, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "capture", fail)
    model, requests = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1), [Request("a", prompt(1), 3)]
    engine = LocalEngine(model)
    engine._decoder.cuda_graphs = True
    assert_sampled_from(model, requests, run(engine, requests))
    assert (engine.statistics.graphs_captured, engine.statistics.graph_failures) == (0, 1)
    assert caplog.text.count("not permitted when stream is capturing") == 1


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3_text"])
def test_steps_read_nothing_back_from_the_device(architecture, fake_cuda, monkeypatch):
    monkeypatch.setattr(graphs, "capture", lambda step, _: step)
    counts = graphs.GraphCounts()
    model = tiny_model(architecture).to(fake_cuda.device, torch.bfloat16)
    with SamplingPatch(model).applied():
        decoder = PagedDecoder(model, cuda_graphs=True, counts=counts)
        decoder.reserve([610] * 3, 1 << 30)
        lengths = [5, 600, 20]
        decoder.forward([Span(row, [1] * 610, 0, length) for row, length in enumerate(lengths)])
        logits = decoder.forward([Span(row, [1] * 610, length, length + 1) for row, length in enumerate(lengths)])
    assert logits.shape == (3, VOCAB_SIZE)
    assert counts.graphs_captured == 1
    assert fake_cuda.launches == ["_paged_attention_kernel"] * 4


@pytest.mark.gpu
def test_graphs_give_the_tokens_of_plain_steps():
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    engine, generator = LocalEngine(model), torch.cuda.get_rng_state()
    transcript = run(engine, requests)
    assert engine.statistics.graphs_captured and not engine.statistics.graph_failures
    assert transcript.tokens == run(LocalEngine(model, cuda_graphs=False), requests).tokens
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
def test_an_idle_engine_gives_its_memory_back_to_the_device():
    engine = LocalEngine(tiny_model("llama").cuda(), memory_gb=1)
    run(engine, mixed_requests())  # cuBLAS takes its workspaces
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    run(engine, [Request(str(index), prompt(400, index), 100) for index in range(256)])
    assert torch.cuda.memory_allocated() <= before[0]
    assert torch.cuda.memory_reserved() <= before[1] + (32 << 20)
