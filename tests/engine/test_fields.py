"""The support and the routing that the engine keeps."""

from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch

from posttrain.models.decoding.general import UncachedDecoder
from posttrain.models.routing import Recorder, replay_routing
from posttrain.rollout import LocalEngine, Request, RolloutClient, read_wal, to_sample
from posttrain.rollout.local.sampler import Sampler
from tests.engine.driving import mixed_requests, prompt
from tests.engine.test_sampler import DRAWS, chi_squared_p, reference, settings
from tests.rollout import kills
from tests.tiny_models import VOCAB_SIZE, tiny_model


def generate(engine, requests, folder):
    with RolloutClient(engine, folder) as client:
        return client.generate(requests)


def logits_of(model, sample):
    return model(sample.token_ids[None, :-1].long().to(model.device), use_cache=False).logits[0].cpu()


def logprob_error(logits, sample):
    """Against the sampler's, over its support."""
    if "support" in sample.fields:
        inside = (sample.fields["support"][1:, :, None] == torch.arange(VOCAB_SIZE)).any(1)
        logits = logits.masked_fill(~inside, -1e9)
    logprobs = logits.log_softmax(1).gather(1, sample.token_ids[1:, None].long())[:, 0]
    return float((logprobs - sample.fields["logprobs"][1:])[sample.loss_mask[1:]].abs().max())


@torch.no_grad()
def assert_as_in_a_plain_pass(model, rollouts):
    for rollout in rollouts:
        sample = to_sample("a", [rollout])
        logits, routing = Recorder(model)(partial(logits_of, model, sample))
        assert torch.equal(sample.fields["routing"][:-1].sort().values, routing.sort().values.cpu())
        assert logprob_error(logits, sample) < 1e-3


def truncating():
    return [replace(request, top_k=5, top_p=0.9) for request in mixed_requests()]


@pytest.mark.parametrize(
    ("architecture", "decoder"),
    [("deepseek_v3", "paged"), ("gpt_oss", "paged"), ("deepseek_v4", "compressed"), ("granitemoe", "uncached")],
)
def test_every_decoder_records_every_position(architecture, decoder, hardware, tmp_path):
    model = tiny_model(architecture, **{"index_topk": 64} if decoder == "cached" else {}).to(hardware)
    engine = LocalEngine(model, keep_support=8, keep_routing=True, prefill_tokens=50, max_batch_size=6)
    if decoder == "uncached":
        engine._decoder = UncachedDecoder(model)
    assert engine.decoder == decoder
    assert_as_in_a_plain_pass(model, generate(engine, truncating(), tmp_path))
    assert engine.statistics.shared_tokens


@torch.no_grad()
def test_replay_gives_the_samplers_logprobs_where_free_routing_does_not(tmp_path):
    """The bias only steers the choice, so it stands for any difference between the sampler's and the trainer's."""
    model = tiny_model("deepseek_v3", num_hidden_layers=3)
    with RolloutClient(LocalEngine(model, keep_routing=True), tmp_path) as client:
        first = client.generate([Request(name, prompt(70), 6) for name in "ab"])[1]
        (second,) = client.generate([Request("c", [*prompt(70), *first.token_ids, 5, 6], 6)])
    sample = to_sample("a", [first, second])
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.neg_()
    assert logprob_error(logits_of(model, sample), sample) > 1e-2
    with replay_routing(model, sample.fields["routing"][:-1]):
        assert logprob_error(logits_of(model, sample), sample) < 1e-4


@pytest.mark.parametrize("saved", [True, False], ids=["suspended", "prefilled again"])
def test_fields_survive_an_interruption(saved, tmp_path):
    model, requests = tiny_model("mixtral"), [*truncating(), Request("long", prompt(300), 2, top_k=2)]
    engine = LocalEngine(model, keep_support=5, keep_routing=True, prefill_tokens=100)
    with RolloutClient(engine, tmp_path) as client:
        stream = client.stream(requests)
        list(islice(stream, 14))
        assert not client.logged("long").token_ids
        if saved:
            client.preempt()
    assert_as_in_a_plain_pass(model, generate(engine, requests, tmp_path))
    assert bool(engine.statistics.restored_tokens) == saved


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fields_survive_kills(tmp_path):
    model, requests = tiny_model("mixtral"), [replace(each, max_new_tokens=8) for each in truncating()]
    engine = LocalEngine(model, keep_support=5, keep_routing=True)
    for events in (0, 3, 9):
        kills.run_worker(engine, tmp_path, requests, events, 0.002)
    generate(engine, requests, tmp_path)
    assert_as_in_a_plain_pass(model, read_wal(tmp_path).values())


def test_keeping_changes_no_token_and_nothing_is_kept_by_default(tmp_path):
    model, requests = (
        tiny_model("mixtral"),
        [*truncating(), Request("all", [1], 3), Request("greedy", [1], 3, 0, top_k=9)],
    )
    plain = generate(LocalEngine(model), requests, tmp_path / "plain")
    kept = generate(LocalEngine(model, keep_support=5, keep_routing=True), requests, tmp_path / "kept")
    assert [each.token_ids for each in kept] == [each.token_ids for each in plain]
    assert not any(each.fields or each.prompt_fields for each in plain)
    assert all((each.fields["support"] == -1).all() for each in kept[-2:])


@pytest.mark.parametrize("options", [{"top_k": 6}, {"top_k": 20, "top_p": 0.7, "temperature": 1.5}], ids=str)
def test_the_support_is_what_the_warpers_leave(options, hardware):
    logits, request = torch.randn(101).to(hardware), settings(**options)
    drawn = Sampler(101, hardware, 20)(logits.expand(DRAWS, -1), [request] * DRAWS, range(DRAWS), [0] * DRAWS)
    expected = reference(logits, request)
    assert set(drawn.support.ravel().tolist()) - {-1} == set(expected.isfinite().nonzero()[:, 0].tolist())
    assert chi_squared_p(torch.tensor(drawn.token_ids), expected.exp()) > 1e-3


@pytest.mark.parametrize(("kept", "size"), [(3, 3), (5, 5), (9, 7)])
def test_ties_at_the_edge_are_recorded_or_not_sampled(kept, size):
    logits = torch.tensor([0.0, 1, 0, 0, -1, 0, 0, 0, -2, -3])
    drawn = Sampler(10, logits.device, kept)(logits.expand(500, -1), [settings(top_k=3)] * 500, range(500), [0] * 500)
    assert (drawn.support == drawn.support[0]).all()
    support = [token for token in drawn.support[0].tolist() if token >= 0]
    assert set(drawn.token_ids) == set(support) and len(support) == size
    expected = logits[drawn.token_ids] - logits[support].logsumexp(0)
    assert drawn.logprobs == pytest.approx(expected.tolist(), abs=1e-6)


def test_the_vocabulary_caps_the_support(tmp_path):
    model = tiny_model("llama")
    (rollout,) = generate(LocalEngine(model, keep_support=10**9), [Request("a", [1], 4, top_p=0.8)], tmp_path)
    assert rollout.fields["support"].shape == (4, VOCAB_SIZE)
    sample = to_sample("a", [rollout])
    assert logprob_error(logits_of(model, sample).detach(), sample) < 1e-4


def test_what_cannot_be_kept_is_refused():
    engine = LocalEngine(model := tiny_model("llama"), keep_support=5)
    engine.check(Request("a", [1], top_k=VOCAB_SIZE))
    for options in ({"top_k": 6}, {"top_p": 0.9}, {"top_k": VOCAB_SIZE, "top_p": 0.9}):
        with pytest.raises(ValueError, match="keep_support is 5"):
            engine.check(Request("a", [1], **options))
    for options, message in [({"keep_routing": True}, "no MoE layers"), ({"keep_support": True}, "positive integer")]:
        with pytest.raises(ValueError, match=message):
            LocalEngine(model, **options)
