import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from posttrain.data import Sample
from posttrain.data.micro_batches import bundle_prefixes
from posttrain.models.attention import packed as packed_attention
from posttrain.models.backbone import Backbone, common_prefixes
from posttrain.models.head import last_hidden_states
from posttrain.models.routing import replay_routing
from tests.data.samples import grouped
from tests.data.test_backbone import LEAKY, alone, assert_agree, counting
from tests.tiny_models import ARCHITECTURES, tiny_model


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(packed_attention, "_BLOCK", 24)


def computed(model, backbone, samples):
    with counting(model) as calls, torch.no_grad():
        backbone(samples)
    return [call.numel() for call in calls]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_states_and_gradients_match_each_sample_alone(architecture, hardware):
    options = {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"} if architecture == "gemma2" else {}
    options |= {"index_n_heads": 16} if architecture == "deepseek_v4" else {}
    model, samples = tiny_model(architecture, **options).to(hardware), grouped()
    plain, backbone = copy.deepcopy(model), Backbone(model)
    assert backbone.shares == (architecture not in LEAKY)
    if backbone.shares:
        assert computed(model, backbone, samples) == [10 + 9 + 30 + 2 * (2 + 11 + 49)]
    whole = samples[-1]
    part = Sample("part", whole.token_ids[:45], torch.arange(45) > 3)  # it trains positions that others only read
    assert_agree(model, plain, [*samples, replace(whole, id="twin"), part, *grouped(3, [2], [4])], backbone)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("gpt2", {}), ("llama", {"attention_dropout": 0.5}), ("mixtral", {"router_jitter_noise": 0.1})],
)
def test_each_sample_draws_its_own_dropout(architecture, options):
    model, (sample,) = tiny_model(architecture, **options), grouped(10, [9], [5])
    backbone = Backbone(model)
    assert torch.equal(*backbone([sample, sample]).chunk(2))
    model.train()
    assert not backbone.shares and not torch.allclose(*backbone([sample, sample]).chunk(2), atol=1e-4)


def test_a_model_that_ignores_its_positions_packs_without_sharing():
    model = tiny_model("llama")
    plain = copy.deepcopy(model)
    rotary = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda hidden, position_ids: rotary(hidden, torch.arange(hidden.shape[1])[None])
    backbone = Backbone(model)
    assert backbone.packs and not backbone.shares
    assert_agree(model, plain, grouped(), backbone)


def test_a_model_that_is_compiled_later_stops_sharing():
    model, samples = tiny_model("llama", num_hidden_layers=1), grouped()
    expected, backbone = alone(model, samples), Backbone(model)
    model.model.compile(backend="eager", dynamic=True)
    torch.testing.assert_close(backbone(samples), expected, rtol=1e-4, atol=1e-4)
    assert not backbone.shares


def test_what_is_kept_for_the_backward_pass_follows_the_computed_tokens():
    def kept(samples):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = backbone(samples)
        return sum(storages.values()), hidden

    backbone = Backbone(tiny_model("llama"))
    assert kept(grouped(300, [10], [3] * 50))[0] < 1.1 * kept(grouped(300, [10], [101]))[0]


def test_a_split_keeps_groups_whole_and_counts_their_prefixes_once():
    model, samples = tiny_model("llama"), grouped(40, [20] * 6, [10] * 4)
    backbone = Backbone(model)
    groups = [[samples[index] for index in group] for group in backbone.split(samples, 40 + 2 * (20 + 4 * 10))]
    assert [len(group) for group in groups] == [8, 8, 8]
    for group in groups:
        assert len({sample.id.split("/")[0] for sample in group}) == 2
        assert backbone.tokens(group) == 160 and computed(model, backbone, group) == [160 - 8]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=16), st.integers(1, 120))
def test_any_tree_is_split_within_the_limit(words, limit):
    texts = [np.array(each, np.int32).repeat(8) for each in words]
    order, shared = common_prefixes(texts, [None] * len(texts))
    passes = bundle_prefixes(np.array([len(texts[index]) + 1 for index in order]), shared, limit).samples

    def distinct(chosen):
        return 8 * len({tuple(words[index][: end + 1]) for index in chosen for end in range(len(words[index]))})

    assert sum(map(len, texts)) - sum(shared) == distinct(order)
    assert sorted(index for each in passes for index in each) == list(range(len(words)))
    assert all(len(each) == 1 or distinct(order[index] for index in each) + len(each) <= limit for each in passes)
    assert len(passes) <= 1 or distinct(order) + len(words) > limit


@pytest.mark.parametrize(("architecture", "options"), [("qwen3_moe", {}), ("deepseek_v4", {"index_topk": 16})])
def test_routing_is_replayed_and_shared_only_where_it_agrees(architecture, options):
    model, samples = tiny_model(architecture, **options), grouped(10, [20], [5, 7, 9, 11])
    prompt = torch.rand(30, 2, 4).topk(2).indices
    routings = [torch.cat([prompt, torch.rand(len(each) - 30, 2, 4).topk(2).indices]).short() for each in samples]
    routings[1][12] = -1
    routings[3].fill_(-1)
    routed = [replace(each, fields={"routing": routing}) for each, routing in zip(samples[:3], routings, strict=False)]
    expected = []
    for sample, routing in zip(samples, routings, strict=True):
        with replay_routing(model, routing[:-1]):
            expected.append(last_hidden_states(model, sample.token_ids[None, :-1].long(), use_cache=False)[0, 29:])
    backbone, free = Backbone(model), alone(model, samples)
    torch.testing.assert_close(backbone([*routed, samples[3]]), torch.cat(expected), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(torch.cat(expected), free, atol=1e-2)
    ignoring = Backbone(model, replays_routing=False)
    torch.testing.assert_close(ignoring([*routed, samples[3]]), free, rtol=1e-4, atol=1e-4)
    if backbone.shares:
        assert [backbone.tokens([routed[0], other]) for other in (*routed[1:], samples[3])] == [72 - 12, 74 - 30, 76]
    with pytest.raises(ValueError, match="sample '0/1': routing"):
        backbone([routed[0], replace(samples[1], fields={"routing": routings[1][:, :1]})])


def test_a_dense_model_trains_on_samples_that_a_mixture_of_experts_routed():
    model, samples = tiny_model("llama"), grouped(10, [9], [3, 5])
    routed = [replace(each, fields={"routing": torch.randint(4, (len(each), 2, 2))}) for each in samples]
    assert torch.equal(Backbone(model)(routed), Backbone(model)(samples))
