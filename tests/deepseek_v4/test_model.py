import copy

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from posttrain.models import deepseek_v4
from posttrain.models.activations import measure_activations
from posttrain.models.architecture import text_model
from posttrain.models.backbone import Backbone
from posttrain.models.deepseek_v4 import hidden_states, layer
from posttrain.models.deepseek_v4.hyper_connection import hyper_connection
from posttrain.models.lora import add_lora
from posttrain.models.training import checkpoint_layer
from posttrain.quant import enable_qat
from posttrain.quant.indexer import attach_indexer, indexer_loss
from posttrain.quant.indexer.scores import select_unrounded
from tests.data.samples import grouped
from tests.deepseek_v4.support import (
    HEAVY,
    SLIDING,
    SPARSE,
    LargestTensor,
    assert_same_gradients,
    dense,
    gradients,
    packed_row,
    scattered,
    small_model,
)
from tests.tiny_models import tiny_config

# Samples shorter than a group, and prefixes that end inside one, at its end, and at the end of a sample.
LENGTHS, SHARED = [43, 1, 3, 50, 37, 29, 29, 8], [0, 0, 0, 0, 21, 16, 29, 0]


def assert_equals_each_sample_alone(model, plain, trains_indexer=False, device="cpu"):
    token_ids, segments, samples = packed_row(LENGTHS, SHARED, device)
    ours = hidden_states(model, token_ids, segments)[np.concatenate(segments.paths)]
    our_loss = indexer_loss(model, reduction="sum") if trains_indexer else 0
    pieces, their_loss = [], 0
    for sample in samples:
        pieces.append(dense(plain, sample))
        their_loss += indexer_loss(plain) * len(sample) if trains_indexer else 0
    theirs = torch.cat(pieces)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(our_loss, their_loss)
    assert_same_gradients(
        gradients(model, (ours * scattered(ours)).sum() + our_loss),
        gradients(plain, (theirs * scattered(theirs)).sum() + their_loss),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layer_types": [SLIDING], "sliding_window": 2},
        {"compress_rates": {SPARSE: 3, HEAVY: 7}, "index_topk": 64},
        {"layer_types": [SPARSE, HEAVY], "compress_rates": {SPARSE: 1, HEAVY: 1}, "sliding_window": 1, "index_topk": 1},
        {"layer_types": [HEAVY, SPARSE], "compress_rates": {SPARSE: 8, HEAVY: 128}, "index_head_dim": 24, "hc_mult": 1},
    ],
)
def test_a_packed_row_equals_transformers(options, hardware):
    model = small_model(**options).to(hardware)
    assert_equals_each_sample_alone(model, copy.deepcopy(model), device=hardware)


@pytest.mark.parametrize("loss", [None, "sparse", "dense"])
def test_with_qat_checkpointing_and_the_indexer_in_mxfp4(loss, hardware, monkeypatch):
    monkeypatch.setattr(layer, "_CPU_PAIRS", 400)
    model = small_model([SPARSE, SPARSE]).to(hardware)
    enable_qat(model)
    attach_indexer(model, loss)
    plain = copy.deepcopy(model)
    for own in model.model.layers:
        checkpoint_layer(own)
    assert_equals_each_sample_alone(model, plain, loss is not None, hardware)


def test_with_adapters():
    model = small_model([SPARSE, HEAVY])
    add_lora(model, 4, [], seed=0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    assert_equals_each_sample_alone(model, copy.deepcopy(model))


@torch.no_grad()
def test_ties_are_broken_as_transformers_breaks_them():
    """With two heads, a quarter of the scores are exactly 0."""
    model = small_model([SPARSE], index_n_heads=2, index_topk=2, max_position_embeddings=1024)
    token_ids, segments, samples = packed_row([96, 800])
    expected = torch.cat([dense(model, sample) for sample in samples])
    torch.testing.assert_close(hidden_states(model, token_ids, segments), expected, rtol=1e-4, atol=1e-4)


def test_unrounded_selection_on_every_path(device):
    queries, keys = torch.randn(2, 3, 24, 32).bfloat16(), torch.randn(2, 40, 32).bfloat16()
    weights, visible = torch.randn(2, 3, 24), torch.tensor([[5, 6, 40], [17, 33, 39]])
    scores = (torch.einsum("bshd,btd->bsht", queries.double(), keys.double()).relu() * weights[..., None]).sum(2)
    expected = scores.masked_fill(torch.arange(40) >= visible[..., None], -torch.inf).topk(5).indices
    got = select_unrounded(queries.to(device), keys.to(device), weights.to(device), 5, visible.to(device))
    assert torch.equal(got.cpu().sort().values, expected.sort().values)


@pytest.mark.parametrize(("streams", "rounds"), [(4, 20), (3, 1)])
def test_hyper_connections_on_every_path(device, streams, rounds):
    model = small_model([SLIDING], hc_mult=streams, hc_sinkhorn_iters=rounds).to(device)
    module, inputs = model.model.layers[0].attn_hc, torch.randn(2, 35, streams, 64).to(device)
    ours, theirs = hyper_connection(module, inputs), module(inputs)
    torch.testing.assert_close(ours, theirs)
    assert_same_gradients(*(gradients(module, (mixing * scattered(mixing)).sum()) for _, mixing, _ in (ours, theirs)))


def test_a_checkpointed_layer_selects_only_once(monkeypatch):
    model, calls = small_model([SPARSE]), []
    checkpoint_layer(model.model.layers[0])
    monkeypatch.setattr(layer, "select_unrounded", lambda *arguments: calls.append(1) or select_unrounded(*arguments))
    hidden_states(model, *packed_row([40])[:2]).sum().backward()
    assert calls == [1]


@pytest.mark.parametrize("casts", [False, True])
def test_in_bfloat16(casts, hardware):
    model = small_model(index_topk=64).to(hardware)
    token_ids, segments, _ = packed_row([70], device=hardware)
    exact = dense(model, token_ids)
    model.to(torch.float32 if casts else torch.bfloat16)
    with torch.autocast(hardware.type, torch.bfloat16, enabled=casts):
        assert Backbone(model).packs
        ours, theirs = hidden_states(model, token_ids, segments), dense(model, token_ids)
    assert (ours - exact).norm(dim=1).median() <= 1.5 * (theirs - exact).norm(dim=1).median()
    assert all(grad.isfinite().all() for grad in gradients(model, (ours * scattered(ours)).sum()).values())


@pytest.mark.parametrize("loss", [None, "sparse", "dense"])
def test_no_tensor_grows_with_the_square(loss):
    model = small_model(index_n_heads=4).to("meta")
    attach_indexer(model, loss)
    model.config._experts_implementation = "batched_mm"
    largest = []
    for length in (1 << 13, 1 << 14):
        with LargestTensor() as seen:
            hidden = hidden_states(model, *packed_row([length], device="meta")[:2])
            (hidden.sum() + (indexer_loss(model) if loss else 0)).backward()
        largest.append(seen.values)
    assert largest[1] <= 2 * largest[0]


def test_the_plan_sees_linear_growth():
    model = text_model(tiny_config("deepseek_v4", max_position_embeddings=4096), torch.float32).requires_grad_()
    activations = measure_activations(model, model.model.layers, expands_kv=False)
    assert [growth.per_pair for growth in activations] == [0] * len(activations)
    streams = 2 * model.config.hc_mult * model.config.hidden_size * 4
    assert streams <= activations.layer_inputs.per_token <= streams + deepseek_v4.selection_bytes(model.config)


def test_it_runs_on_fake_tensors():
    model = small_model()
    model.config._experts_implementation = "batched_mm"
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        for module in model.modules():
            module._parameters = {
                name: own if own is None else mode.from_tensor(own) for name, own in module._parameters.items()
            }
        token_ids, segments, _ = packed_row([300, 50])
        hidden_states(model, token_ids, segments).sum().backward()
    assert model.model.layers[1].self_attn.compressor.kv_proj.weight.grad is not None


def test_a_backbone_packs_shares_and_leaves_other_calls_alone():
    model, samples = small_model(), grouped()
    token_ids = samples[-1].token_ids.long()
    before, backbone = dense(model, token_ids), Backbone(model)
    assert backbone.packs and backbone.tokens(samples) < sum(map(len, samples))
    assert torch.equal(dense(model, token_ids), before)


def test_prefixes_are_shared_only_if_ties_cannot_change_them():
    model = small_model([SPARSE], index_n_heads=4)
    assert not deepseek_v4.can_share_prefixes(model)
    attach_indexer(model)
    assert deepseek_v4.can_share_prefixes(model)


def test_a_model_that_attends_in_another_way_is_not_packed(caplog):
    model = small_model()
    compressor = model.model.layers[2].self_attn.compressor
    compressor.register_forward_hook(lambda _, __, output: (1.1 * output[0], output[1]))
    assert not deepseek_v4.probe(model, torch.device("cpu"))
    assert "square" in caplog.text


@pytest.mark.parametrize("places", [[[0, 1, 1]], [[0, 1]], [[0, 1], [2]]])
def test_a_wrong_split_is_refused(places):
    with pytest.raises(ValueError, match="places must"):
        hidden_states(small_model([SLIDING]), *packed_row([3])[:2], places)
