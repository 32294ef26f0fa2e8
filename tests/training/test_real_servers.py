"""Runs on the servers' own code, without GPUs. POSTTRAIN_VLLM names a folder that install_vllm.sh has filled."""

import json
import os
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import torch

from posttrain.recipes import GRPOConfig
from posttrain.recipes.rl import read
from posttrain.rollout import Request, RolloutClient
from posttrain.rollout.servers import transfer
from posttrain.training import open_run, serving
from posttrain.training.checkpoints import export
from tests.ranks import on_ranks
from tests.rollout.fake_command import install
from tests.saved_models import save_tiny
from tests.training import without_gpus

pytestmark = pytest.mark.skipif(not os.getenv("POSTTRAIN_VLLM"), reason="POSTTRAIN_VLLM is not set")

LORA, SEPARATE = {"lora_rank": 2}, {"server_gpus": 1, "weight_transfer": "nccl"}
CASES = {
    "vllm-ipc-qat": (1, "qwen3_moe", {"engine": "vllm", "qat": True}),
    "vllm-nccl-lora": (2, "qwen3_5", {"engine": "vllm"} | LORA | SEPARATE),
    "sglang-ipc-lora": (1, "qwen3_moe", {"engine": "sglang"} | LORA),
    "sglang-nccl-qat": (2, "qwen3_moe", {"engine": "sglang", "qat": True} | SEPARATE),
}


def call(url, body, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request("POST", urlsplit(url).path, json.dumps(body), headers)
        answer = connection.getresponse()
        if answer.status != 200:
            raise OSError(f"{answer.status}: {answer.read()}")
        return json.load(answer)


def compare(server, engine, folder, key):
    if engine == "sglang":
        return call(f"{server.url}/get_weights_by_name", {"name": str(folder)}, key)
    return call(f"{server.url}/collective_rpc", {"method": "compare", "args": [str(folder)]}, key)["results"][0]


def two_updates(rank, config, root, path):
    os.environ["PATH"] = path
    transfer.BUCKET_BYTES, transfer._CHUNK_BYTES = 12_000, 5_000  # the embedding fits in neither
    serving.visible_gpus = lambda device: ["0", "1", "2"] * bool(config.server_gpus)
    if config.shares_gpus:
        without_gpus.share_through_files(root)
    else:
        sys.path.append(os.environ["POSTTRAIN_VLLM"])
        if config.engine == "vllm":
            without_gpus.broadcast_through_a_store()
    with open_run(config, read(config, ())[0]) as run:
        is_packed = config.qat and config.engine == "vllm"
        kept, top_k = ({"keep_support": 4, "keep_routing": True}, 4) if is_packed else ({}, None)
        servers, name = serving.Servers(run, kept), "model-mxfp4" if is_packed else "model"
        for run.step in (0, 1):
            with torch.no_grad():
                for parameter in run.policy.trained_parameters().values():
                    parameter.add_(0.02).mul_(1.3)
            (folder := root / f"expected-{run.step}").mkdir(exist_ok=True)
            export(name, folder, run.policy, run.dataset, torch.bfloat16, run.world)
            with servers.sampling() as engine:
                if rank:
                    continue
                (server,) = servers._processes
                result = compare(server, config.engine, folder, server.key)
                assert result["compared"] > 10
                assert not result["differing"]
                with RolloutClient(engine, root / f"log-{run.step}") as client:
                    (rollout,) = client.generate([Request("a", [1, 2], 3, temperature=0.5, top_k=top_k)])
                assert (list(rollout.token_ids), list(rollout.policy_versions)) == ([7] * 3, [run.step] * 3)
                for key in (None, "another"):
                    with pytest.raises(OSError, match="401"):
                        compare(server, config.engine, folder, key)
                if run.step:
                    assert compare(server, config.engine, root / "expected-0", server.key)["differing"]
        run.step = 0


@pytest.mark.parametrize("case", CASES)
def test_a_server_that_the_run_starts_holds_each_steps_export(case, tmp_path, monkeypatch):
    ranks, architecture, options = CASES[case]
    install(tmp_path / "bin", monkeypatch, "tests.training.real_command", os.environ["POSTTRAIN_VLLM"])
    options = options | {
        "prompts": [{"prompt": "a"}],
        "rewards": [no_reward],
        "max_new_tokens": 8,
        "replay_routing": False,
    }
    options |= {"student": save_tiny(tmp_path / "source", architecture), "dtype": "bfloat16", "device": "cpu"}
    config = GRPOConfig(out=tmp_path / "run", **options)
    on_ranks(ranks, two_updates, config, tmp_path, os.environ["PATH"])
    assert not list((tmp_path / "run" / "serving").glob("step-*"))


def no_reward(completion):
    return 0
