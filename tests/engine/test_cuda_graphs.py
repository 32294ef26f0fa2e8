import pytest
import torch

from posttrain.models.decoding import graphs
from posttrain.models.decoding.model import Borrowed, Span
from posttrain.models.decoding.paged import PagedDecoder
from posttrain.rollout.local import LocalEngine
from posttrain.rollout.request import Request
from tests.engine.driving import assert_sampled_from, mixed_requests, prompt, run
from tests.tiny_models import VOCAB_SIZE, tiny_model


def record_captures(monkeypatch, capture):
    results = []

    def recorded(step, device):
        results.append(capture(step, device))
        return results[-1]

    monkeypatch.setattr(graphs, "capture", recorded)
    return results


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("capturable", [True, False])
def test_a_step_bound_to_fixed_buffers_serves_later_steps(device, monkeypatch, capturable):
    """The step is repeated as it was first made, so like a graph it sees only what is written to its buffers."""
    captures = record_captures(monkeypatch, lambda step, _: step if capturable else None)
    model = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1)
    engine = LocalEngine(model, max_batch_size=3)
    engine._decoder.cuda_graphs = True
    requests = [Request(str(length), prompt(length), 2 + length) for length in (1, 2, 3, 4)]
    requests = requests if capturable else requests[:1]
    assert_sampled_from(model, requests, run(engine, requests))
    assert len(captures) == 1  # for eight tokens, which later steps fill with rows, a new prompt and padding


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3_text"])
def test_steps_read_nothing_back_from_the_device(architecture, fake_cuda, monkeypatch):
    captures = record_captures(monkeypatch, lambda step, _: step)
    model = tiny_model(architecture).to(fake_cuda.device, torch.bfloat16)
    with Borrowed(model).sampling():
        decoder = PagedDecoder(model, cuda_graphs=True)
        decoder.reserve([610] * 3, 1 << 30)
        lengths = [5, 600, 20]
        decoder.forward([Span(row, [1] * 610, 0, length) for row, length in enumerate(lengths)])
        logits = decoder.forward([Span(row, [1] * 610, length, length + 1) for row, length in enumerate(lengths)])
    assert logits.shape == (3, VOCAB_SIZE)
    assert len(captures) == 1
    assert fake_cuda.launches == ["_paged_attention_kernel"] * 4


@pytest.mark.gpu
def test_graphs_give_the_tokens_of_plain_steps(monkeypatch):
    captures = record_captures(monkeypatch, graphs.capture)
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    engine, generator = LocalEngine(model), torch.cuda.get_rng_state()
    transcript = run(engine, requests)
    assert captures and all(captures)
    assert transcript.tokens == run(LocalEngine(model, cuda_graphs=False), requests).tokens
    assert torch.equal(torch.cuda.get_rng_state(), generator)

    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert_sampled_from(model, requests, run(engine, requests))


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_runs_without_graphs(monkeypatch):
    captures = record_captures(monkeypatch, graphs.capture)
    model, requests = tiny_model("llama").cuda(), mixed_requests()
    model.model.norm.register_forward_hook(lambda _, __, output: output * output.isfinite().all().item())
    assert_sampled_from(model, requests, run(LocalEngine(model), requests))
    assert captures == [None]
