from dataclasses import replace

import pytest

from posttrain.rollout import LlamaCppEngine, Request, RolloutClient, VLLMEngine, read_wal, to_sample
from tests.rollout.fake_servers import FakeIncrementalSGLang, FakeSGLang, FakeTokenVLLM, experts_of, support_of
from tests.rollout.test_servers import assert_right, engine_for
from tests.rollout.toy import some_requests
from tests.tiny_models import tiny_model

every_server = pytest.mark.parametrize("kind", [FakeTokenVLLM, FakeSGLang, FakeIncrementalSGLang])


@pytest.fixture(scope="module")
def model():
    return tiny_model("deepseek_v3", num_hidden_layers=3)


@every_server
def test_support_and_routing_stay_with_their_tokens_across_broken_streams(kind, serve, model, tmp_path):
    server, requests = serve(kind, ["cut", "abort", "skip"]), [replace(each, top_k=2) for each in some_requests(6)]
    server.ties = 3
    with RolloutClient(engine_for(server, keep_support=2, keep_routing=True, model=model), tmp_path) as client:
        assert_right(client.generate(requests))
    assert len(server.generations()) > len(requests)
    for rollout in read_wal(tmp_path).values():
        sample = to_sample("a", [rollout])
        supports = [row[row >= 0].tolist() for row in sample.fields["support"][sample.loss_mask]]
        assert supports == [support_of(token, 3) for token in rollout.token_ids]
        assert sample.fields["routing"][:-1].tolist() == experts_of(sample.token_ids.tolist())[:, 1:].tolist()


def test_sglang_gives_the_whole_vocabulary_to_a_request_that_cuts_nothing(serve, tmp_path):
    with RolloutClient(engine_for(serve(FakeSGLang), keep_support=2), tmp_path) as client:
        (rollout,) = client.generate([Request("a", [1], 4)])
    assert_right([rollout])
    assert len(rollout.fields["support"]) == 4 and (rollout.fields["support"] == -1).all()


@every_server
@pytest.mark.parametrize(
    ("options", "changes", "request_options", "message"),
    [
        ({"keep_support": 2}, {}, {"top_k": 3}, "top_k within"),
        ({"keep_support": 2}, {}, {"top_p": 0.5}, "top_k within"),
        ({"keep_support": 2}, {"keeps": False}, {"top_k": 2}, "no sampling masks"),
        ({"keep_support": 2}, {"ties": 40}, {"top_k": 2}, "ties left 42"),
        ({"keep_routing": True}, {"keeps": False}, {}, "enable-return-routed-experts"),
        ({"keep_routing": True}, {}, {"stop_strings": ["."]}, "instead of stop_strings"),
    ],
)
def test_what_cannot_be_kept_is_refused(kind, serve, model, tmp_path, options, changes, request_options, message):
    vars(server := serve(kind)).update(changes)
    with RolloutClient(engine_for(server, model=model, **options), tmp_path, tokenizer=object()) as client:
        with pytest.raises(ValueError, match=message):
            client.generate([Request("a", [1], 4, **request_options)])
        assert not any(client.logged(id).finish_reason for id in client.request_ids())


def test_routing_of_another_model_is_refused(serve, tmp_path):
    engine = engine_for(serve(FakeTokenVLLM), keep_routing=True, model=tiny_model("mixtral"))
    with RolloutClient(engine, tmp_path) as client, pytest.raises(ValueError, match="model of 2 layers"):
        client.generate([Request("a", [1], 4)])


def test_options_that_cannot_work_are_refused(serve):
    url = serve(FakeTokenVLLM).url
    with pytest.raises(ValueError, match="needs model="):
        VLLMEngine(url, keep_routing=True)
    with pytest.raises(ValueError, match="vLLM needs a top_k"):
        VLLMEngine(url, keep_support=4).check(Request("a", [1]))
    with pytest.raises(ValueError, match=r"not llama\.cpp"):
        LlamaCppEngine(url, keep_support=4)
