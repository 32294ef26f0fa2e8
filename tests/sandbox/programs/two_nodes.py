"""Sandboxes on a Ray cluster of two nodes. Ray looks around the network as it starts, so there must be none."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from posttrain.sandbox import (
    AsyncSandbox,
    Diverged,
    OutcomeUnknown,
    Sandbox,
    SandboxLost,
    forget,
    list_sandboxes,
    read_log,
    replay,
    status,
    stop_edge,
)
from tests.sandbox.runtime import eventually

COUNT = "echo . >> n; wc -l < n"
KILLED_TRAINER = f"""
import os, ray
from posttrain.sandbox import Sandbox
ray.init(os.environ["RAY_ADDRESS"], _node_ip_address="127.0.0.1")
assert Sandbox.open("first").exec({COUNT!r}).stdout == b"1\\n"
os._exit(137)
"""


@contextlib.contextmanager
def on(home):
    os.environ["POSTTRAIN_SANDBOX_HOME"] = str(home)
    yield
    del os.environ["POSTTRAIN_SANDBOX_HOME"]


def names_on(home):
    with on(home):
        return [known.name for known in list_sandboxes(edge="local")]


async def spread(count):
    boxes = await asyncio.gather(*(AsyncSandbox.open(f"box {number // 2}") for number in range(2 * count)))
    assert {result.stdout for result in await asyncio.gather(*(box.exec(COUNT) for box in boxes))} == {b"1\n"}


def check(ray, cluster, worker, homes, node):
    from posttrain.sandbox.cluster import NAMESPACE

    assert subprocess.run([sys.executable, "-c", KILLED_TRAINER]).returncode == 137
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    first = Sandbox.open("first")
    assert [first.exec(COUNT).stdout for _ in range(2)] == [b"1\n", b"2\n"]
    with first.fork() as fork:
        assert fork.exec(COUNT).stdout == b"3\n"
    assert replay(fork.name) == []
    print("a sandbox outlives its trainer")

    asyncio.run(spread(4))
    on_head, on_worker = map(names_on, homes)
    assert on_head and on_worker
    assert sorted(on_head + on_worker) == ["box 0", "box 1", "box 2", "box 3", "first"]
    assert len(list_sandboxes()) == 5
    survivor = next(name for name in on_head if name != "first")
    doomed, returning = [name for name in on_worker if name != "first"]
    print("each name has one node")

    with pytest.raises(Diverged):  # a failed opening must not free a name that is in use
        Sandbox.open(doomed, "function")
    assert [status(doomed).operations for _ in range(4)] == [1] * 4

    box = Sandbox.open(survivor, fast_forward=False)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.exec, "sleep 100")
        while len(list(read_log(survivor))) < 2:
            time.sleep(0.01)
        ray.kill(ray.get_actor(f"edge-{cluster.head_node.node_id}", NAMESPACE), no_restart=False)
        assert isinstance(running.exception(), OutcomeUnknown)
    assert Sandbox.open(survivor).exec(COUNT).stdout == b"1\n" and status(survivor).state == "lost"
    print("a restarted edge runs nothing again")

    box = Sandbox.open(doomed, fast_forward=False)
    with pytest.raises(ValueError, match="not a snapshot"):  # it was sent to the worker, and must not stay there
        Sandbox.open("retried", snapshot=f"{doomed}@0")
    cluster.remove_node(worker, allow_graceful=False)
    with pytest.raises(SandboxLost):
        for _ in range(300):  # its actors outlive the node for a moment
            status(doomed)
            time.sleep(0.1)
    ray.kill(ray.get_actor("directory", NAMESPACE), no_restart=False)
    assert status(survivor).operations == 2
    for call in (lambda: box.exec(COUNT), lambda: Sandbox.open(doomed), lambda: Sandbox.open(returning)):
        with pytest.raises(SandboxLost):
            call()
    Sandbox.open("retried").close()
    forget(doomed)
    assert Sandbox.open(doomed).exec(COUNT).stdout == b"1\n" and names_on(homes[0]) == [doomed]
    print("a dead node's names stay lost until they are forgotten")

    with on(homes[1]):
        cluster.add_node(**node)
    eventually(lambda: returning in [known.name for known in list_sandboxes(ended=True)])
    assert [known.state for known in list_sandboxes(doomed, ended=True)] == ["live"]
    box = Sandbox.open(returning)
    assert (box.recorded, box.exec(COUNT).stdout, box.status().state) == (1, b"1\n", "lost")
    print("a node returns with its logs, less those that were forgotten")
    stop_edge()


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", POSTTRAIN_SANDBOX_EDGE="ray")
    import ray
    from ray.cluster_utils import Cluster

    homes, cluster = [folder / "head", folder / "worker"], Cluster()
    node = {"num_cpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    node |= {"no_monitor": True, "include_log_monitor": False}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200, "kill_idle_workers_interval_ms": 0}
    try:
        with on(homes[0]):
            cluster.add_node(**node, _system_config=quick)
        with on(homes[1]):
            worker = cluster.add_node(**node)
        os.environ["RAY_ADDRESS"] = cluster.address
        check(ray, cluster, worker, homes, node)
    finally:
        ray.shutdown()
        cluster.shutdown()
        for home in homes:
            with on(home):
                stop_edge(edge="local")  # which reaps what the killed actors left


if __name__ == "__main__":
    main(Path(sys.argv[1]))
