"""Buckets of weights, and updates among replicas that fail. test_real_servers.py has the wire formats."""

import base64
import os
import pickle
import random
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from posttrain.rollout import RolloutClient, ServerError
from posttrain.rollout.servers import transfer
from tests.rollout.fake_servers import FakeVLLM
from tests.rollout.test_servers import assert_right, engine_for, some_requests

CPU = torch.device("cpu")


def as_bytes(tensor):
    return tensor.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_buckets_copy_any_tensor_and_hold_none_of_the_originals(seed, hardware, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 2000)
    chance, expected, originals = random.Random(seed), {}, []

    def make():
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.uint8, torch.int64, torch.float8_e8m0fnu])
        shape = chance.choice([(), (0,), (3,), (7, 5), (2, 3, 4), (70, 30)])
        tensor = torch.randint(200, (torch.Size(shape).numel(), 8), dtype=torch.uint8).view(dtype)[:, 0].view(shape)
        return tensor.mT if len(shape) > 1 and chance.random() < 0.5 else tensor

    def tensors():
        for number in range(60):
            assert not any(original() is not None for original in originals)
            held = [make()]
            expected[str(number)] = held[0].shape, held[0].dtype, as_bytes(held[0])
            originals.append(weakref.ref(held[0]))
            yield str(number), held.pop()

    buckets = list(transfer.buckets(tensors(), hardware))
    assert [name for bucket in buckets for name in bucket] == list(expected)
    for bucket in buckets:
        (size,) = {tensor.untyped_storage().nbytes() for tensor in bucket.values()}
        assert size == max(2000, *(tensor.nbytes for tensor in bucket.values()))
        for name, tensor in bucket.items():
            assert (tensor.shape, tensor.dtype) == expected[name][:2]
            assert torch.equal(as_bytes(tensor), expected[name][2])


class JoiningVLLM(FakeVLLM):
    refuses = None

    def control(self, path, body):
        if path == self.refuses:
            return 500, {"error": {"message": "out of memory"}}
        if path == "/update_weights" and self.is_updating:
            self.weights = body["update_info"]["names"][0]
            return 200, {}
        return (200, {}) if path.endswith("_weight_transfer_engine") else super().control(path, body)

    def invitations(self):
        bodies = (body["init_info"] for path, body, _ in self.calls if path == "/init_weight_transfer_engine")
        return [(body["rank_offset"], body["world_size"]) for body in bodies]


@pytest.fixture
def collectives(monkeypatch):
    """In place of vLLM's side in the trainer. They wait while this event is clear, as NCCL waits for a peer."""
    may_end = threading.Event()
    may_end.set()
    monkeypatch.setattr(transfer, "import_module", lambda name: None)
    monkeypatch.setattr(transfer._VLLMGroup, "open", lambda self: None)
    monkeypatch.setattr(transfer._VLLMGroup, "broadcast", lambda self, bucket: may_end.wait())
    monkeypatch.setattr(transfer._VLLMGroup, "close", lambda self: may_end.set())
    return may_end


def send(broadcaster, version):
    broadcaster.send([(f"weights {version}", torch.ones(2))], version)


def test_a_rollout_spans_a_broadcast(collectives, serve, tmp_path):
    server, requests = serve(JoiningVLLM, ["stall"]), some_requests(1, stop_ids=())
    engine = engine_for(server)
    with RolloutClient(engine, tmp_path) as client:
        stream = client.stream(requests)
        next(stream)
        with client.paused():
            send(transfer.Broadcaster(engine, CPU), 1)
        list(stream)
        (rollout,) = client.generate(requests)
    assert_right([rollout], ["first", "weights 1"])
    assert set(rollout.policy_versions) == {0, 1}


def test_the_group_lasts_until_a_replica_leaves_or_restarts(collectives, serve, tmp_path):
    steady, flaky, requests = serve(JoiningVLLM), serve(JoiningVLLM), some_requests(8)
    engine = engine_for(steady, flaky)
    broadcaster = transfer.Broadcaster(engine, CPU)
    with RolloutClient(engine, tmp_path) as client:
        send(broadcaster, 1)
        engine.close()  # as each rollout batch's client does
        send(broadcaster, 2)
        flaky.restart()
        assert_right(client.generate(requests[:4]), {2: "weights 2"})
        assert not flaky.generations()
        send(broadcaster, 3)
        flaky.dead = True
        send(broadcaster, 4)
        flaky.dead = False
        assert_right(client.generate(requests[4:]), {4: "weights 4"})
    assert steady.invitations() == [(1, 3), (1, 3), (1, 2)]
    assert flaky.invitations() == [(2, 3), (2, 3)]


def test_a_refused_update_does_not_hang_and_the_next_one_mends_it(collectives, serve, tmp_path):
    server = serve(JoiningVLLM)
    engine = engine_for(server, retries=1)
    broadcaster, server.refuses = transfer.Broadcaster(engine, CPU), "/update_weights"
    with RolloutClient(engine, tmp_path) as client:
        collectives.clear()
        with pytest.raises(ServerError, match="out of memory"):
            send(broadcaster, 1)
        with pytest.raises(ServerError, match="lacks the latest weights"):
            client.generate(some_requests(1))
        server.refuses = None
        assert server.is_updating
        send(broadcaster, 2)
        assert_right(client.generate(some_requests(1)), {2: "weights 2"})


def test_a_server_that_cannot_join_is_not_left_paused(collectives, serve):
    server = serve(JoiningVLLM)
    engine, server.refuses = engine_for(server), "/init_weight_transfer_engine"
    with pytest.raises(ServerError, match="out of memory"):
        send(transfer.Broadcaster(engine, CPU), 1)
    engine.close()
    assert not any(path.startswith("/pause") for path, *_ in server.calls)


SENDER = """
import torch
from posttrain.rollout.servers import transfer
transfer.BUCKET_BYTES, device = 32 << 20, torch.device("cuda", 0)
tensors = ((str(number), torch.full((1 << 20,), number, dtype=torch.bfloat16, device=device)) for number in range(200))
for bucket in transfer.buckets(tensors, device):
    print(transfer._pickled(transfer.ipc_handles(list(bucket.values()))[1]), flush=True)
    input()
    bucket.clear()
transfer.release_buckets(device)
assert torch.cuda.max_memory_allocated() < 4 * transfer.BUCKET_BYTES and not torch.cuda.memory_allocated()
"""


@pytest.mark.gpu
def test_another_process_reads_the_buckets_and_may_keep_a_tensor_for_a_while():
    environment, values, kept = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, [], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SENDER], env=environment, **pipes) as sender:
        for line in sender.stdout:
            kept += [transfer.rebuild_cuda_tensor(*handle) for handle in pickle.loads(base64.b64decode(line))]
            while len(kept) > (len(values) + len(kept) < 200):  # the last stays until the next bucket has come
                values.append(kept.pop(0).float().mean().item())
            print(file=sender.stdin, flush=True)
    assert values == list(range(200))
    assert sender.returncode == 0
