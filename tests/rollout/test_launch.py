"""Servers that the run starts: what they are given, why they fail, and that none outlives its owner."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from posttrain.rollout import ServerError
from posttrain.rollout.servers.launch import ServerProcess, ServerSettings, find_program
from tests.rollout.fake_command import install, option

VLLM_LOG = """INFO 01-02 10:00:00 [api_server.py:1] vLLM API server version 0.36.0
WARNING 01-02 10:00:01 [x.py:2] Failed to import from vllm._x: ImportError: no matter
(EngineCore pid=7) ERROR 01-02 10:00:09 [core.py:3] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-02 10:00:09 [core.py:3]     raise ValueError(
(EngineCore pid=7) ERROR 01-02 10:00:09 [core.py:3] ValueError: To serve one request, 9 GiB of KV cache is needed
(EngineCore pid=7) ValueError: To serve one request, 9 GiB of KV cache is needed
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"""


@pytest.fixture
def starts(tmp_path, monkeypatch):
    return install(tmp_path / "bin", monkeypatch)


def launch(tmp_path, kind="vllm", *arguments):
    settings = ServerSettings(kind=kind, model=Path("model"), dtype="bfloat16", context=64, arguments=arguments)
    return closing(ServerProcess(settings, ["3", "5"], tmp_path / "server.log"))


def have_ended(pids):
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_is_private_and_knows_nothing_of_torchrun(kind, starts, tmp_path, monkeypatch):
    hidden = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "ROLE_NAME", "MASTER_ADDR"]
    hidden += ["MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "PYTORCH_CUDA_ALLOC_CONF", "POSTTRAIN_API_KEY"]
    for name in [*hidden, "VLLM_ATTENTION_BACKEND"]:
        monkeypatch.setenv(name, "1")
    with launch(tmp_path, kind, "--dtype", "float16") as server:
        server.wait_until_ready()
    (start,) = starts()
    assert not start["environment"].keys() & set(hidden)
    assert start["environment"]["CUDA_VISIBLE_DEVICES"] == "3,5"
    assert start["environment"]["VLLM_ATTENTION_BACKEND"] == "1"
    assert option(start["arguments"], "--host") == "127.0.0.1"
    assert option(start["arguments"], "--dtype") == "float16"
    assert server.key not in str(start["arguments"]) + (tmp_path / "server.log").read_text()
    assert have_ended(start["pids"])


def test_a_server_and_its_workers_end_when_the_owner_is_killed(starts, tmp_path):
    program = (
        "import sys, signal; from pathlib import Path; from posttrain.rollout.servers.launch import *\n"
        "settings = ServerSettings(kind='vllm', model=Path('model'), dtype='float32', context=8)\n"
        "server = ServerProcess(settings, [], Path(sys.argv[1]))\n"
        "server.wait_until_ready(); print(flush=True); signal.pause()"
    )
    command, environment = [sys.executable, "-c", program, tmp_path / "log"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as owner:
        owner.stdout.readline()
        owner.kill()
    assert have_ended(starts()[0]["pids"])


def test_a_server_that_crashes_takes_its_workers_along(starts, tmp_path):
    with launch(tmp_path) as server:
        server.wait_until_ready()
        os.kill(starts()[0]["pids"][0], signal.SIGKILL)
        assert have_ended(starts()[0]["pids"])
        assert "status -9" in server.failure()


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (VLLM_LOG, r"ended: ValueError: To serve one request, 9 GiB of KV cache is needed \(its log is .*server.log"),
        ("usage: vllm serve\nvllm serve: error: unrecognized arguments: --x", "error: unrecognized arguments: --x"),
        (
            "pydantic.ValidationError: 1 validation error for ModelConfig\n  Value error, too long",
            "Value error, too long",
        ),
        ("Segmentation fault", "Segmentation fault; The server ended with status 1"),
    ],
)
def test_a_failed_start_gives_its_cause(log, cause, starts, tmp_path):
    with launch(tmp_path, "vllm", "--say-and-exit", log) as server, pytest.raises(ServerError, match=cause):
        server.wait_until_ready()


def test_a_port_that_was_taken_is_chosen_again(starts, tmp_path):
    with launch(tmp_path, "vllm", "--once", "--say-and-exit", "OSError: [Errno 98] Address already in use") as server:
        server.wait_until_ready()
        assert len(starts()) == 2
        assert server.url.endswith(option(starts()[1]["arguments"], "--port"))


@pytest.mark.parametrize("flag", ["--host", "--port=80", "--api_key", "-tp", "--tp-size", "--data-parallel-size"])
def test_arguments_cannot_open_a_server_or_change_its_gpus(flag, tmp_path):
    with pytest.raises(ValueError, match="server_args cannot have"):
        launch(tmp_path, "vllm", flag, "2")


def test_a_missing_command_is_named():
    with pytest.raises(ValueError, match="pip install no-such-server"):
        find_program("no-such-server")
