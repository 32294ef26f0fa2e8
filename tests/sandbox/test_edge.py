"""The edge's life, and whom it lets in."""

import asyncio
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from posttrain.sandbox import (
    AsyncSandbox,
    IsolationUnavailable,
    Limits,
    NoRoom,
    Sandbox,
    SandboxError,
    SandboxLost,
    link,
    list_sandboxes,
    status,
    stop_edge,
)
from posttrain.sandbox.edge.resources import Admission
from tests.sandbox.edges import container_names, edge_of, require_containers
from tests.sandbox.runtime import eventually, leftovers


def test_it_starts_by_itself_for_its_user_alone_and_ends_when_idle(own_edge, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_IDLE_SECONDS", "0.5")
    own_edge.mkdir(0o755)
    assert list_sandboxes() == []
    assert [stat.S_IMODE(path.stat().st_mode) for path in (own_edge, own_edge / "edge.sock")] == [0o700, 0o600]
    eventually(lambda: edge_of(own_edge) is None)
    assert list_sandboxes() == []  # past a connection that has gone stale


def test_clients_that_start_at_once_get_one_edge_which_outlives_them(own_edge, monkeypatch):
    require_containers()
    monkeypatch.setenv("POSTTRAIN_SANDBOX_IDLE_SECONDS", "0.2")
    code = "import os, posttrain.sandbox as s; print(s.Sandbox.open('a').exec('echo . >> n; wc -l < n').stdout)"
    command = [sys.executable, "-c", f"{code}; os.sys.stdout.flush(); os.killpg(0, 9)"]
    clients = [subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) for _ in range(3)]
    assert [client.communicate(timeout=60)[0] for client in clients] == [b"b'1\\n'\n"] * 3
    time.sleep(0.6)
    assert Sandbox.open("a", fast_forward=False).exec("wc -l < n").stdout == b"1\n"


def test_many_sandboxes_at_once_and_a_signal_leaves_none(own_edge):
    require_containers()

    async def one(number):
        box = await AsyncSandbox.open(f"box {number}", env={"N": str(number)})
        return int((await box.exec("echo $N")).stdout)

    async def many():
        return await asyncio.gather(*map(one, range(12)))

    assert asyncio.run(many()) == list(range(12))
    assert [known.memory_bytes > 0 for known in list_sandboxes("box ")] == [True] * 12
    names, edge = container_names(own_edge), edge_of(own_edge)
    assert len(edge.children()) == 12
    Sandbox.open("box 0").close()
    assert len(edge.children()) == 11  # and no zombie
    edge.terminate()
    eventually(lambda: edge_of(own_edge) is None)
    assert len(names) == 12 and not leftovers(own_edge, names)
    assert (status("box 3").state, status("box 3").reason) == ("lost", "its edge was stopped")


def test_the_last_container_takes_the_shared_mounts_with_it(own_edge):
    require_containers()
    for _ in range(2):
        with Sandbox.open() as box:
            assert box.exec("echo hi").stdout == b"hi\n"
            names = container_names(own_edge)
        eventually(lambda names=names: not leftovers(own_edge / "run", names))
    assert edge_of(own_edge) is not None


def test_deleting_the_home_ends_its_edge_and_starts_afresh(own_edge):
    require_containers()
    with Sandbox.open("name") as box:
        box.exec("echo old")
    old = edge_of(own_edge)
    eventually(lambda: not (own_edge / "run/container/shared").exists())
    shutil.rmtree(own_edge)
    box = Sandbox.open("name")
    eventually(lambda: edge_of(own_edge) != old)
    assert (box.recorded, box.exec("echo new").stdout) == (0, b"new\n")


def test_the_edge_does_not_depend_on_its_first_clients_folder_or_signals(own_edge, monkeypatch):
    require_containers()
    images = Path(os.environ["POSTTRAIN_SANDBOX_IMAGES"])
    monkeypatch.setenv("POSTTRAIN_SANDBOX_IMAGES", images.name)
    code = "import signal as n, posttrain.sandbox as s; n.signal(n.SIGCHLD, n.SIG_IGN); s.Sandbox.open('a')"
    subprocess.run([sys.executable, "-c", code], cwd=images.parent, umask=0o077, check=True)
    edge = edge_of(own_edge)
    assert edge.environ()["POSTTRAIN_SANDBOX_IMAGES"] == str(images)
    ignored = int(Path(f"/proc/{edge.pid}/status").read_text().partition("SigIgn:")[2].split()[0], 16)
    assert not ignored >> (signal.SIGCHLD - 1) & 1
    assert Sandbox.open("a").exec("echo hi").stdout == b"hi\n"


def test_a_snapshot_is_kept_while_a_fork_of_it_is(own_edge):
    require_containers()
    with Sandbox.open("parent") as parent:
        kept, dropped = parent.snapshot(), parent.snapshot()
        Sandbox.open("child", snapshot=kept).close()
        parent.set_ttl(0.001)
    stop_edge()
    assert len(list((own_edge / "snapshots").iterdir())) == 1
    Sandbox.open(snapshot=kept).close()
    with pytest.raises(SandboxLost, match="expired"):
        Sandbox.open(snapshot=dropped)


def test_without_isolation_it_refuses(own_edge, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(IsolationUnavailable):
        Sandbox.open("name").exec(f"echo > {tmp_path}/ran")
    assert not list_sandboxes(ended=True) and not (tmp_path / "ran").exists()


def test_a_sandbox_larger_than_the_host_is_refused_at_once(own_edge):
    with pytest.raises(NoRoom, match="memory_bytes"):
        Sandbox.open(limits=Limits(memory_bytes=psutil.virtual_memory().total))


def test_admission_counts_those_that_are_starting_and_waits_for_memory(monkeypatch):
    memory = SimpleNamespace(total=100, available=60)
    monkeypatch.setattr("posttrain.sandbox.edge.resources.available_memory", lambda: memory.available)
    monkeypatch.setattr("posttrain.sandbox.edge.resources.total_memory", lambda: memory.total)

    async def scene():
        admission, events = Admission(reserve_bytes=10, patience_seconds=0.3), []

        async def start(name, uses):
            async with admission.admit(30):
                events.append(f"{name} starts")
                await asyncio.sleep(0.01)
                memory.available -= uses
                events.append(f"{name} runs")

        await asyncio.gather(start("a", 5), start("b", 25))
        assert events == ["a starts", "a runs", "b starts", "b runs"]
        with pytest.raises(NoRoom):
            await start("c", 1)
        asyncio.get_running_loop().call_later(0.05, setattr, memory, "available", 40)
        await start("d", 1)
        assert events[4:] == ["d starts", "d runs"]

    asyncio.run(scene())


def test_another_version_is_told_how_to_make_way(own_edge, monkeypatch):
    monkeypatch.setattr(link, "PROTOCOL_VERSION", 2)
    with pytest.raises(SandboxError, match="posttrain sandbox stop"):
        list_sandboxes()


def test_another_users_home_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(SandboxError, match="another user"):
        list_sandboxes()
