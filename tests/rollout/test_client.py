import asyncio
import dataclasses
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch

from posttrain.rollout import Request, RolloutClient, read_wal
from tests.rollout.toy import ToyEngine, assert_unbroken, some_requests, unbroken


@pytest.mark.parametrize("burst", [1, 3])
def test_rollouts_come_in_request_order_with_their_fields(tmp_path, burst):
    requests = [*some_requests(12), Request("none", [1], max_new_tokens=0)]
    with RolloutClient(ToyEngine(burst, with_fields=True), tmp_path) as client:
        rollouts = client.generate(iter(requests))
        assert client.generate([]) == []
    assert_unbroken(rollouts, requests)
    assert {rollout.finish_reason for rollout in rollouts[:-1]} == {"stop", "length"}
    for rollout in rollouts[:-1]:
        assert rollout.fields["experts"].tolist() == [[token, 2 * token] for token in rollout.token_ids]


@pytest.mark.parametrize("seen", [1, 17, 50])
def test_no_token_is_sampled_twice(tmp_path, seen):
    requests, first, second = some_requests(8), ToyEngine(), ToyEngine()
    with RolloutClient(first, tmp_path) as client:
        list(islice(client.stream(requests[:6]), seen))
    with RolloutClient(second, tmp_path) as client:
        rollouts = client.generate(requests)
        assert client.generate(requests) == rollouts
    assert_unbroken(rollouts, requests)
    assert first.sampled + second.sampled == sum(len(rollout.token_ids) for rollout in rollouts)


def test_finished_requests_need_nothing_from_the_engine(tmp_path):
    engine, requests = ToyEngine(), some_requests()
    with RolloutClient(engine, tmp_path) as client:
        client.generate(requests)
        engine.check = engine.submit = engine.step = None
        assert_unbroken(client.generate(requests), requests)
        with pytest.raises(ValueError, match="another temperature"):
            client.generate([dataclasses.replace(requests[0], temperature=0.5)])


def test_a_streamed_token_is_already_in_the_file(tmp_path):
    requests = some_requests()
    with RolloutClient(ToyEngine(burst=2), tmp_path) as client:
        for event in client.stream(requests):
            logged = read_wal(tmp_path)[event.request_id]
            assert logged.token_ids[event.position] == event.token_id
            assert logged.logprobs[event.position] == event.logprob
            tokens, reason = unbroken(logged.request)
            assert event.finish_reason == (reason if event.position == len(tokens) - 1 else None)


def test_a_stream_gives_new_tokens_unless_asked_to_replay(tmp_path):
    (request,) = some_requests(1, stop_ids=())
    tokens, _ = unbroken(request)
    with RolloutClient(ToyEngine(), tmp_path) as client:
        list(islice(client.stream([request]), 5))
        assert client.logged(request.id).finish_reason is None
        assert [event.token_id for event in islice(client.stream([request]), 5)] == tokens[5:10]
        assert [event.token_id for event in client.stream([request], replay=True)] == tokens
        assert list(client.stream([request])) == []
        assert list(client.stream([request], replay=True))[-1].finish_reason == "length"


def test_an_abandoned_stream_stops_its_requests(tmp_path):
    left, wanted = some_requests(2, stop_ids=())
    with RolloutClient(ToyEngine(), tmp_path) as client:
        next(client.stream([left]))
        client.generate([wanted])
        assert len(client.logged(left.id).token_ids) == 1


def test_each_token_carries_its_policy_version(tmp_path):
    (request,), engine = some_requests(1, 6, stop_ids=()), ToyEngine()
    with RolloutClient(engine, tmp_path) as client:
        for event in islice(client.stream([request]), 4):
            engine.policy_version = 7 * (event.position >= 1)
    engine.policy_version = 8
    with RolloutClient(engine, tmp_path) as client:
        assert client.generate([request])[0].policy_versions == [0, 0, 7, 7, 8, 8]


@pytest.mark.parametrize(
    "change",
    [{"prompt_ids": [9]}, {"max_new_tokens": 9}, {"temperature": 0.5}, {"seed": 1}, {"stop_ids": [3]}, {"top_k": 2}],
)
def test_an_id_cannot_change_its_meaning_until_it_is_released(tmp_path, change):
    request, other = some_requests(2)
    changed = dataclasses.replace(request, **change)
    with RolloutClient(ToyEngine(), tmp_path) as client:
        client.generate([request])
    with RolloutClient(ToyEngine(), tmp_path) as client:
        with pytest.raises(ValueError, match=next(iter(change))):
            client.generate([other, changed])
        assert client.request_ids() == [request.id]
        client.release([request.id, "unknown"])
        assert_unbroken(client.generate([changed]), [changed])


def test_any_string_is_an_id(tmp_path):
    ids = ["", "../x", "a/b", "\0", "\n", "é", "e\u0301", "\U0001f600", "\ud83d" + "\ude00", "\udc80", "x" * 100_000]
    requests = [Request(id, [1], 3) for id in ids]
    with RolloutClient(ToyEngine(), tmp_path) as client:
        client.generate(requests)
    assert list(read_wal(tmp_path)) == ids
    assert_unbroken(list(read_wal(tmp_path).values()), requests)


def test_refused_calls_log_nothing(tmp_path):
    good = Request("good", [1])
    refused = {
        "twice": good,
        "vocabulary": Request("a", [1000]),
        "tokenizer": Request("a", [1], stop_strings=["x"]),
        "expected a Request": "text",
    }
    with RolloutClient(ToyEngine(), tmp_path) as client:
        for message, bad in refused.items():
            with pytest.raises(ValueError, match=message):
                client.generate([good, bad])
        assert client.request_ids() == []
        with pytest.raises(ValueError, match="list of ids"):
            client.release("good")
        stream = client.stream([good])
        next(stream)
        with pytest.raises(ValueError, match="waiting"):
            client.release(["good"])
    for use in (lambda: next(stream), lambda: client.generate([good])):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize(
    "bad",
    [
        {"id": 1},
        *({"prompt_ids": ids} for ids in ([], [-1], [1.5], [[1]], "text", [1 << 31], None, torch.ones(1, 2).int())),
        *({"max_new_tokens": count} for count in (-1, 1.5, None)),
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "1")),
        *({"top_p": value} for value in (0, 1.1)),
        *({"stop_strings": value} for value in ("stop", [""], [1])),
        *({"stop_ids": value} for value in (2, [None])),
        {"top_k": 0},
        {"seed": 0.5},
    ],
)
def test_bad_requests_name_the_field(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Request(**{"id": "a", "prompt_ids": [1]} | bad)


def test_arrays_and_tensors_make_the_same_request():
    plain = Request("a", [1, 2], 3, 0.5, 4, [5, 6])
    assert Request("a", torch.tensor([1, 2]), np.int64(3), np.float32(0.5), np.int32(4), np.array([6, 5])) == plain


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_client_outlives_an_exception_in_the_engine(tmp_path, error):
    def fail_once(engine):
        if engine.steps == 3:
            engine.before_step = None
            for _, generated in engine.running.values():
                generated.append(1)  # ahead of the log
            raise error

    requests = some_requests()
    with RolloutClient(ToyEngine(before_step=fail_once), tmp_path) as client:
        with pytest.raises(error):
            client.generate(requests)
        assert_unbroken(client.generate(requests), requests)


def test_threads_share_the_batch_and_the_samples(tmp_path):
    requests, engine = some_requests(8, 200, stop_ids=()), ToyEngine()
    all_started = threading.Barrier(4)

    def work(first):
        stream = client.stream(requests[first : first + 5], replay=True)
        events = [next(stream)]
        all_started.wait()
        return [event.token_id for event in [*events, *stream] if event.request_id == requests[first].id]

    with RolloutClient(engine, tmp_path) as client, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [unbroken(request)[0] for request in requests[:4]]
    assert (engine.sampled, engine.widest_batch) == (8 * 200, 8)


def test_tasks_share_the_batch_and_can_be_cancelled(tmp_path):
    requests, engine = some_requests(20, 60, stop_ids=()), ToyEngine()
    endless = Request("endless", [1], 10**9)

    async def stream(request):
        return [event.token_id async for event in client.astream([request])]

    async def main():
        doomed = asyncio.create_task(client.agenerate([endless]))
        tokens, *rollouts = await asyncio.gather(stream(requests[0]), *(client.agenerate([r]) for r in requests[1:]))
        assert tokens == unbroken(requests[0])[0]
        assert_unbroken([rollout for (rollout,) in rollouts], requests[1:])
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        await client.agenerate([Request("last", [1], 3)])
        assert not engine.running

    with RolloutClient(engine, tmp_path) as client:
        asyncio.run(main())
    assert engine.widest_batch > 10


def test_every_task_hears_of_an_engine_failure(tmp_path):
    async def main():
        return await asyncio.gather(*(client.agenerate([r]) for r in some_requests(3)), return_exceptions=True)

    with RolloutClient(ToyEngine(before_step=lambda _: 1 / 0), tmp_path) as client:
        assert [type(result) for result in asyncio.run(main())] == [ZeroDivisionError] * 3


def test_the_package_loads_neither_torch_nor_transformers():
    code = "import sys, posttrain.rollout; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
