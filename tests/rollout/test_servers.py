import time
from itertools import islice

import pytest

from posttrain.rollout import Preempted, Request, RolloutClient, ServerError, SGLangEngine, VLLMEngine
from posttrain.rollout.servers.engine import derived_seed
from tests.rollout.fake_servers import CONTEXT, END_TOKEN, FakeIncrementalSGLang, FakeSGLang, FakeVLLM
from tests.rollout.toy import next_token, some_requests


@pytest.fixture(params=[FakeVLLM, FakeSGLang, FakeIncrementalSGLang])
def kind(request):
    return request.param


def engine_for(*servers, **options):
    engine = VLLMEngine if isinstance(servers[0], FakeVLLM) else SGLangEngine
    return engine([server.url for server in servers], **{"backoff": 0.001} | options)


def assert_right(rollouts, weights_by_version=("first",)):
    for rollout in rollouts:
        request, context = rollout.request, list(rollout.request.prompt_ids)
        for token, logprob, version in zip(rollout.token_ids, rollout.logprobs, rollout.policy_versions, strict=True):
            assert (token, logprob) == next_token(weights_by_version[version], context)
            context.append(token)
        assert not set(rollout.token_ids[:-1]) & set(request.stop_ids)
        stopped = rollout.token_ids[-1] in request.stop_ids
        assert rollout.finish_reason == ("stop" if stopped else "length")
        assert stopped or len(rollout.token_ids) == request.max_new_tokens


def test_requests_spread_over_replicas_and_pass_the_end_token(kind, serve, tmp_path):
    servers = serve(kind), serve(kind)
    with RolloutClient(engine_for(*servers, api_key="key", retries=0), tmp_path) as client:
        rollouts = client.generate(some_requests(12))
    assert_right(rollouts)
    assert any(END_TOKEN in rollout.token_ids[:-1] for rollout in rollouts)
    assert all(server.generations() for server in servers)
    assert {key for server in servers for _, _, key in server.calls} == {"Bearer key"}


@pytest.mark.parametrize("fault", ["cut", "abort", "done", "error", "skip", "stall", 503, 429])
def test_a_broken_stream_is_resumed_and_never_taken_for_an_end(kind, serve, tmp_path, fault):
    server = serve(kind, [fault] * 2)
    with RolloutClient(engine_for(server, timeout=0.2 if fault == "stall" else 60), tmp_path) as client:
        assert_right(client.generate(some_requests(1, stop_ids=())))
    assert len(server.generations()) > 1 or (kind, fault) == (FakeSGLang, "skip")  # the next event makes up for it


def test_a_resume_sends_the_tokens_so_far_and_fresh_noise(kind, serve, tmp_path):
    server, request = serve(kind, ["cut"]), Request("a", [1, 2], 10)
    with RolloutClient(engine_for(server), tmp_path) as client:
        (rollout,) = client.generate([request])
    first, second = server.generations()
    if kind is FakeVLLM:
        assert (second["prompt"], second["max_tokens"]) == ([1, 2, *rollout.token_ids[:3]], 7)
        assert second["seed"] != first["seed"]
    else:
        assert second["input_ids"] == [1, 2, *rollout.token_ids[:3]]
        assert second["sampling_params"] == first["sampling_params"] | {"max_new_tokens": 7}


def test_requests_move_off_a_dead_replica(kind, serve, tmp_path):
    dying, healthy = serve(kind, ["die"]), serve(kind)
    with RolloutClient(engine_for(dying, healthy, retries=1, backoff=60), tmp_path) as client:
        assert_right(client.generate(some_requests(8, stop_ids=())))
    assert dying.dead


def test_retries_are_bounded_backed_off_and_renewed_by_progress(kind, serve, tmp_path):
    server, requests = serve(kind, ["cut"] * 4 + [503] * 4), some_requests(1, stop_ids=())
    with RolloutClient(engine_for(server, retries=3, backoff=0.02), tmp_path) as client:
        start = time.monotonic()
        with pytest.raises(ServerError, match=r"4 failures.*503"):
            client.generate(requests)
        assert time.monotonic() - start >= (0.02 + 0.04 + 0.08) / 2
        assert (len(server.generations()), len(client.logged("r0").token_ids)) == (8, 12)
        assert_right(client.generate(requests))


def test_a_refusal_is_not_retried(kind, serve, tmp_path):
    server = serve(kind, [400])
    with RolloutClient(engine_for(server), tmp_path) as client, pytest.raises(ValueError, match="not now"):
        client.generate(some_requests(1))
    assert len(server.generations()) == 1


def test_a_rollout_spans_a_weight_update(kind, serve, tmp_path):
    server, requests = serve(kind, ["stall"]), some_requests(1, stop_ids=())
    engine = engine_for(server)
    with RolloutClient(engine, tmp_path) as client:
        stream = client.stream(requests)
        next(stream)
        with client.paused():
            engine.update_weights("/weights/1", version=1)
        list(stream)
        (rollout,) = client.generate(requests)
    assert_right([rollout], ["first", "/weights/1"])
    assert set(rollout.policy_versions) == {0, 1}


def test_a_replica_that_missed_an_update_or_restarted_catches_up(kind, serve, tmp_path):
    steady, flaky = serve(kind), serve(kind)
    engine, requests = engine_for(steady, flaky), some_requests(8)
    with RolloutClient(engine, tmp_path) as client:
        flaky.dead = True
        engine.update_weights("/weights/1", version=1)
        flaky.dead, steady.dead = False, True
        assert_right(client.generate(requests[:4]), {1: "/weights/1"})
        flaky.restart()
        assert_right(client.generate(requests[4:]), {1: "/weights/1"})


def test_after_a_failed_update_nothing_is_sampled_with_the_old_weights(kind, serve, tmp_path):
    server = serve(kind)
    engine = engine_for(server, retries=1)
    with RolloutClient(engine, tmp_path) as client:
        for call in (lambda: engine.update_weights("/missing", version=1), lambda: client.generate(some_requests(1))):
            with pytest.raises((ValueError, ServerError), match="no such folder"):
                call()
        assert not server.generations()
        engine.update_weights("/weights/2", version=2)
        assert_right(client.generate(some_requests(1)), {2: "/weights/2"})


def test_preemption_does_not_wait_for_a_silent_server(kind, serve, tmp_path):
    server, requests = serve(kind, ["stall"]), some_requests(1, stop_ids=())
    with RolloutClient(engine_for(server), tmp_path) as client:
        stream = client.stream(requests)
        list(islice(stream, 3))
        client.preempt()
        with pytest.raises(Preempted):
            next(stream)
    with RolloutClient(engine_for(server), tmp_path) as client:
        assert_right(client.generate(requests))


@pytest.mark.parametrize(
    ("kind", "mode", "settings", "refusal"),
    [
        (FakeVLLM, "raw_logprobs", {"temperature": 0.7}, "before temperature"),
        (FakeVLLM, "raw_logprobs", {"top_k": 5}, "before top_k"),
        (FakeVLLM, "raw_logprobs", {"temperature": 0, "top_k": 5}, None),
        (FakeVLLM, "processed_logprobs", {"temperature": 0.7, "top_p": 0.9}, None),
        (FakeSGLang, None, {"temperature": 0.7}, None),
        (FakeSGLang, None, {"top_p": 0.9}, "before top_k"),
    ],
)
def test_settings_whose_log_probabilities_would_be_wrong_are_refused(kind, serve, tmp_path, mode, settings, refusal):
    server, requests = serve(kind), some_requests(1, **settings)
    server.logprobs_mode = mode
    if refusal:
        with RolloutClient(engine_for(server), tmp_path) as client:
            with pytest.raises(ValueError, match=refusal):
                client.generate(requests)
            assert client.request_ids() == []
    with RolloutClient(engine_for(server, exact_logprobs=not refusal), tmp_path) as client:
        assert_right(client.generate(requests))
    sent = server.generations()[0]
    assert sent.get("sampling_params", sent).items() >= settings.items()


def test_a_request_must_fit_the_context(kind, serve):
    engine = engine_for(serve(kind))
    engine.check(Request("a", [1], CONTEXT - 1))
    with pytest.raises(ValueError, match=f"context of {CONTEXT}"):
        engine.check(Request("a", [1], CONTEXT))
    engine.close()


def test_vllm_outside_its_development_mode_samples_but_takes_no_weights(serve, tmp_path):
    server = serve(FakeVLLM)
    server.dev_mode = False
    engine = engine_for(server, logprobs_mode="processed_logprobs")
    with RolloutClient(engine, tmp_path) as client:
        assert_right(client.generate(some_requests(2, temperature=0.5)))
        with pytest.raises(ValueError, match="VLLM_SERVER_DEV_MODE"):
            engine.update_weights("/weights/1", version=1)


def test_a_padding_row_is_ruled_out_and_otherwise_drawn_again(kind, serve, tmp_path):
    server, request = serve(kind), Request("a", [1, 2], 10)
    sample = server.sample

    def with_padding_at_first(*arguments):
        for count, (burst, reason) in enumerate(sample(*arguments)):
            is_spoilt = count == 1 and len(server.generations()) == 1
            yield [burst[0], (2000, -9.0)] if is_spoilt else burst, reason

    server.sample = with_padding_at_first
    with RolloutClient(engine_for(server, padding_ids=range(16, 2048)), tmp_path) as client:
        assert_right(client.generate([request]))
    first, second = (body.get("sampling_params", body) for body in server.generations())
    assert first["logit_bias"] == {str(token): -100 for token in range(16, 16 + 1024)}
    assert second.get("max_tokens", second.get("max_new_tokens")) == 8
    assert second.get("seed", second.get("sampling_seed")) not in {derived_seed(request, offset) for offset in (0, 2)}


def test_a_server_that_sends_masks_is_not_asked_what_it_cannot_answer(serve, tmp_path):
    server = serve(FakeVLLM)
    server.logprobs_mode, server.settings = "processed_logprobs", {"return_sampling_mask": True}
    with RolloutClient(engine_for(server), tmp_path) as client:
        for request in (Request("a", [1], 4), Request("b", [1], 4, temperature=0, top_k=5)):
            with pytest.raises(ValueError, match="--return-sampling-mask"):
                client.generate([request])
        assert not server.generations()
        assert_right(client.generate([Request("c", [1], 4, top_k=5)]))


def test_a_log_refuses_a_server_of_another_model_and_answers_without_one(kind, serve, tmp_path):
    server, requests = serve(kind), some_requests(2)
    server.settings = {"model": "one", "model_path": "one"}
    with RolloutClient(engine_for(server), tmp_path) as client:
        client.generate(requests)
    server.settings = {"model": "other", "model_path": "other"}
    with RolloutClient(engine_for(server), tmp_path) as client, pytest.raises(ValueError, match="another model"):
        client.generate(requests)
    server.dead = True
    with RolloutClient(engine_for(server, backoff=60), tmp_path) as client:
        assert_right(client.generate(requests))
