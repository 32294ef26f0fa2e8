import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch

from posttrain.rollout import LocalEngine, Preempted, Request, RolloutClient, read_wal
from tests.rollout.kills import kill_campaign
from tests.rollout.toy import ToyEngine, assert_unbroken, some_requests
from tests.tiny_models import tiny_model

REQUESTS = [Request(f"r{i}", range(3 + i, 23 + 2 * i), 24) for i in range(3)]


@pytest.fixture
def model():
    return tiny_model("llama")


def tokens(model, folder):
    """The completions, and what the engine did for them."""
    engine = LocalEngine(model)
    with RolloutClient(engine, folder) as client:
        return [rollout.token_ids for rollout in client.generate(REQUESTS)], engine.statistics


def preempt_midway(engine, folder):
    with RolloutClient(engine, folder) as client:
        for _ in islice(client.stream(REQUESTS), 15):
            pass
        client.preempt()


def test_real_kills_lose_double_and_change_no_token(model, tmp_path):
    counts = kill_campaign(model, tmp_path, kills=12)
    assert counts.pop("acknowledged") > 100
    assert counts == {"kills": 12, "lost": 0, "doubled": 0, "different": 0}


def test_after_sigterm_a_new_process_goes_on_without_prefill(model, tmp_path):
    def work():
        torch.set_num_threads(1)
        with RolloutClient(LocalEngine(model), tmp_path, handle_sigterm=True) as client, pytest.raises(Preempted):
            for count, _ in enumerate(client.stream(REQUESTS)):
                if count == 14:
                    os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(7)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join()
    assert worker.exitcode == 7
    assert [path.suffix for path in (tmp_path / "caches").iterdir()] == [".safetensors"] * 3
    resumed, statistics = tokens(model, tmp_path)
    assert resumed == tokens(model, tmp_path / "unbroken")[0]
    assert statistics.computed_tokens == statistics.sampled_tokens == 3 * 24 - 15
    assert not (tmp_path / "caches").exists()


@pytest.mark.parametrize("trouble", ["damaged", "cannot be saved"])
def test_without_a_sound_cache_the_log_is_prefilled(model, tmp_path, trouble):
    if trouble == "cannot be saved":
        (tmp_path / "caches").touch()
    preempt_midway(LocalEngine(model), tmp_path)
    for path in tmp_path.glob("caches/*"):
        path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    resumed, statistics = tokens(model, tmp_path)
    assert resumed == tokens(model, tmp_path / "unbroken")[0]
    assert (statistics.restored_tokens, statistics.sampled_tokens) == (0, 3 * 24 - 15)


def test_new_weights_go_on_from_the_old_tokens_but_not_from_their_caches(model, tmp_path):
    preempt_midway(LocalEngine(model), tmp_path)
    newer = tiny_model("llama")
    with RolloutClient(LocalEngine(newer, policy_version=1), tmp_path) as client:
        rollouts = client.generate(REQUESTS)
    for rollout in rollouts:
        assert rollout.policy_versions == [0] * 5 + [1] * 19
        logits = newer(torch.tensor([[*rollout.request.prompt_ids, *rollout.token_ids]])).logits[0, -20:-1]
        expected = logits.log_softmax(1)[range(19), rollout.token_ids[5:]]
        torch.testing.assert_close(torch.tensor(rollout.logprobs[5:]), expected, atol=1e-4, rtol=0)


def test_a_signal_inside_a_step_takes_effect_after_it(tmp_path):
    requests, heard = some_requests(stop_ids=()), []
    engine = ToyEngine(before_step=lambda engine: engine.steps == 3 and signal.raise_signal(signal.SIGTERM))
    original = signal.signal(signal.SIGTERM, own_handler := lambda *_: heard.append(True))
    try:
        with RolloutClient(engine, tmp_path):
            assert signal.getsignal(signal.SIGTERM) is own_handler
        with RolloutClient(engine, tmp_path, handle_sigterm=True) as client:
            for _ in range(2):
                with pytest.raises(Preempted):
                    client.generate(requests)
            assert client.preempted and heard == [True]
            assert {len(rollout.token_ids) for rollout in read_wal(tmp_path).values()} == {4}
            client.resume()
            assert_unbroken(client.generate(requests), requests)
        assert signal.getsignal(signal.SIGTERM) is own_handler
    finally:
        signal.signal(signal.SIGTERM, original)


def test_another_thread_can_preempt(tmp_path):
    started = threading.Event()
    engine = ToyEngine(before_step=lambda _: started.set())
    with RolloutClient(engine, tmp_path) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.generate, [Request("endless", [1], 10**9)])
        started.wait()
        client.preempt()
        assert not engine.running
        assert isinstance(running.exception(), Preempted)
        assert len(client.logged("endless").token_ids) == engine.sampled
