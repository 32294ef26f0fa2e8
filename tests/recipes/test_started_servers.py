"""Runs that start their own servers, with commands that stand in for vLLM's and SGLang's."""

import base64
import json
import os
import pickle
import signal
import threading
import time
from itertools import groupby
from pathlib import Path

import pytest
import torch

from posttrain.recipes import distill, grpo
from posttrain.rollout.servers import transfer
from posttrain.training import Stopped, serving
from tests.ranks import on_ranks
from tests.recipes.support import column, weights
from tests.rollout.fake_command import install, option
from tests.rollout.test_launch import have_ended
from tests.training import without_gpus


@pytest.fixture
def starts(tmp_path, monkeypatch):
    return install(tmp_path / "bin", monkeypatch)


def calls(start):
    return [json.loads(line) for line in Path(start["calls"]).read_text().splitlines()]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_one_command_starts_uses_and_stops_a_server(engine, config, starts):
    distill(run := config(engine=engine, steps=2, server_args="--seed 3 --note 'two words'"))
    (start,) = starts()
    assert str(run.student) in start["arguments"]
    assert (option(start["arguments"], "--dtype"), option(start["arguments"], "--note")) == ("float32", "two words")
    assert all(tokens > 0 for tokens in column(run, "tokens"))
    assert (run.out / "serving" / "server-0.log").exists()
    assert have_ended(start["pids"])


def test_a_failed_start_ends_the_run_with_its_cause_and_the_run_resumes(config, starts):
    with pytest.raises(OSError, match="vllm has ended: ValueError: no room"):
        distill(config(engine="vllm", steps=1, server_args="--say-and-exit 'ValueError: no room'"))
    distill(run := config(engine="vllm", steps=1))
    assert column(run, "step") == [1]


def test_sigterm_does_not_wait_for_a_slow_start(config, starts):
    def stop():
        while not starts():
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(Stopped):
        distill(config(engine="vllm", server_args="--hang"))
    assert have_ended(starts()[0]["pids"])


def test_the_server_is_started_for_what_the_run_asks(grpo_config, models, starts):
    run = grpo_config(
        student=models["moe"], engine="vllm", qat=True, top_k=4, kv_cache_gb=0.5, server_args="--say-and-exit x"
    )
    with pytest.raises(OSError, match="vllm has ended"):
        grpo(run)
    arguments = starts()[0]["arguments"]
    assert arguments[0] == str(run.out / "serving" / "start")
    assert "mxfp4" in Path(arguments[0], "config.json").read_text()
    assert {"--return-sampling-mask", "--enable-return-routed-experts"} <= set(arguments)
    assert option(arguments, "--kv-cache-memory-bytes") == str(1 << 29)
    context = json.loads((models["moe"] / "config.json").read_text())["max_position_embeddings"]
    assert run.max_new_tokens < int(option(arguments, "--max-model-len")) <= context


@pytest.mark.parametrize(
    ("options", "message"),
    [({"server_tensor_parallel": 2}, "must divide the number of ranks"), ({"server_gpus": 1}, "leave 0 GPUs free")],
)
def test_gpus_that_are_not_there_are_refused(options, message, config, starts):
    with pytest.raises(ValueError, match=message):
        distill(config(engine="vllm", **options))
    assert not starts()


def test_gpus_are_named_as_the_trainer_was_given_them(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-1f,6")
    assert serving.visible_gpus(torch.device("cuda", 1)) == ["4", "GPU-1f", "6"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert serving.visible_gpus(torch.device("cuda", 1)) == ["0", "1", "2"]


def distill_on_shared_gpus(rank, config, folder, path):
    os.environ["PATH"], transfer.BUCKET_BYTES = path, 40_000
    without_gpus.share_through_files(folder, f"GPU-{rank}")
    distill(config)


def received(update_info, gpu):
    handles = pickle.loads(base64.b64decode(update_info["ipc_handles_pickled"]))
    for name, handle in zip(update_info["names"], handles, strict=True):
        _, size, stride, offset, _, dtype, _, file, *_ = handle[gpu]
        yield (
            name,
            torch.frombuffer(bytearray(Path(file.decode()).read_bytes()), dtype=dtype).as_strided(size, stride, offset),
        )


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 2])
def test_each_rank_feeds_the_worker_on_its_gpu_and_the_servers_sleep_in_between(size, config, starts, tmp_path):
    options = {"eval_prompts": [{"prompt": "held"}, {"prompt": "out"}], "server_tensor_parallel": size}
    run = config(engine="vllm", steps=1, max_staleness=0, **options)
    on_ranks(2, distill_on_shared_gpus, run, tmp_path, os.environ["PATH"])
    assert len(starts()) == 2 // size
    fed = []
    for start in starts():
        assert "--enable-sleep-mode" in start["arguments"]
        update = ["/start_weight_update", "/update_weights", "/finish_weight_update", "/update_weight_version"]
        round = ["/wake_up?tags=weights", *update, "/wake_up?tags=kv_cache", "/v1/completions", "/sleep?level=2"]
        first, *phases = (path for path, _ in groupby(path for path, *_ in calls(start) if path in round))
        assert first == "/sleep?level=2"
        assert phases == round * 3  # an evaluation, the step, and another evaluation
        last = max(place for place, (path, *_) in enumerate(calls(start)) if path == "/start_weight_update")
        buckets = [body["update_info"] for path, body, _ in calls(start)[last:] if path == "/update_weights"]
        assert len(buckets) > 2
        for worker in range(size):
            (gpu,) = pickle.loads(base64.b64decode(buckets[0][worker]["ipc_handles_pickled"]))[0]
            held = {name: tensor for bucket in buckets for name, tensor in received(bucket[worker], gpu)}
            torch.testing.assert_close(held, weights(run), atol=0, rtol=0)
            fed.append(gpu)
        assert have_ended(start["pids"])
    assert (fed if size > 1 else sorted(fed)) == ["GPU-0", "GPU-1"]
