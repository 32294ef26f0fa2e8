"""Teachers in a real S3-compatible store, which these tests start on loopback."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack

import fsspec
import pytest
import torch

from posttrain.teachers import TeacherConfig, TeacherError, TeacherPool
from tests.programs import require_program
from tests.saved_models import tiny_tokenizer
from tests.teachers.support import STREAMED, assert_same_logits, load, make_samples

pytest.importorskip("s3fs")

KEYS = {"key": "made-up-key", "secret": "made-up-secret"}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def storage(tmp_path_factory, folders):
    """fsspec's options for a store that holds teacher c, which is sharded."""
    root = tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEYS["key"], "secretKey": KEYS["secret"]}],
        "actions": ["Admin"],
    }
    (root / "keys.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [require_program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={root}"]
    command += [
        f"-s3.config={root}/keys.json",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=32",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += [f"-{name}={port}" for name, port in ports.items()]
    options = KEYS | {
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with pytest.MonkeyPatch.context() as patch, (root / "log").open("w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, cwd=root, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 90
            while not listens(ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (root / "log").read_text()[-2000:]
                time.sleep(0.2)
            store = fsspec.filesystem("s3", **options)
            store.mkdir("teachers")
            for name in ("whole", "cut"):
                store.put(f"{folders['c']}/", f"teachers/{name}/", recursive=True)
            yield options
        finally:
            server.kill()
            server.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def open_pool(name, storage):
    config = TeacherConfig(**STREAMED, storage_options=storage)
    return TeacherPool(
        {"remote": f"s3://teachers/{name}"}, config, device="cpu", dtype=torch.float32, tokenizer=tiny_tokenizer()
    )


def test_a_sharded_teacher_streams_from_s3(storage, folders):
    samples, pool = make_samples(["remote"] * 3), open_pool("whole", storage)
    pool.score(samples)
    assert_same_logits(pool, "remote", load(folders["c"]), samples)


def test_an_object_that_is_cut_short_or_missing_is_named(storage):
    pool, store = open_pool("cut", storage), fsspec.filesystem("s3", **storage)
    shard = max(store.glob("teachers/cut/*.safetensors"))
    store.pipe(shard, store.cat(shard)[:-50])
    with pytest.raises(TeacherError, match=r"teacher 'remote'.*has changed"):
        pool.score(make_samples(["remote"]))
    with pytest.raises(ValueError, match="is truncated"):
        open_pool("cut", storage)
    with pytest.raises(ValueError, match="cannot load a model from s3://teachers/absent"):
        open_pool("absent", storage)
