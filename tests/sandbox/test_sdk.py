"""What a name and a position mean."""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from posttrain.sandbox import (
    AsyncSandbox,
    Diverged,
    Limits,
    OutcomeUnknown,
    Sandbox,
    SandboxClosed,
    SandboxLost,
    forget,
    list_sandboxes,
    read_log,
    replay,
    status,
)
from posttrain.sandbox.sdk.cursor import Cursor
from tests.sandbox.edges import container_names
from tests.sandbox.runtime import eventually

pytestmark = pytest.mark.usefixtures("edge")
COUNT = "echo . >> /tmp/count; wc -l < /tmp/count"
RANDOM = "cat /proc/sys/kernel/random/uuid"


def episode(name):
    with Sandbox.open(name, substrate="container") as box:
        box.set_ttl(100)
        seen = [box.exec(RANDOM), box.shell(COUNT), box.write_file("a", "text"), box.read_file("a")]
        with pytest.raises(FileNotFoundError) as missing:
            box.read_file("b")
        terminal = box.terminal(RANDOM)
        seen += [str(missing.value), terminal.read(timeout=10, until="\n"), box.snapshot()]
        with box.fork() as child:
            return [*seen, child.name, child.exec(RANDOM)]


def test_a_finished_program_gets_its_results_again_without_any_sandbox(edge):
    first, before = episode("episode"), container_names(edge)
    assert episode("episode") == first
    assert container_names(edge) == before and not list_sandboxes("episode")
    with pytest.raises(SandboxClosed, match=r"it was closed.*forget"):
        Sandbox.open("episode", fast_forward=False).exec("true")


def test_a_program_can_tell_that_it_is_served_from_the_log(monkeypatch, caplog):
    monkeypatch.setattr(Cursor, "_warned", False)
    for recorded, notices in ((0, 0), (1, 1), (1, 1)):
        with Sandbox.open("run again") as box:
            box.exec("true")
        assert (box.recorded, caplog.text.count("resuming sandbox 'run again' (closed)")) == (recorded, notices)


def test_forgetting_frees_the_name_and_cuts_off_old_handles():
    old = Sandbox.open("reused")
    first = old.exec(RANDOM)
    forget("reused")
    forget("reused")
    with Sandbox.open("reused") as new:
        assert new.exec(RANDOM) != first
        with pytest.raises(SandboxClosed, match="forgotten"):
            old.exec("touch /tmp/stale")
        old.close()
        old.forget()
        assert new.exec("ls /tmp").stdout == b""


def test_the_forks_of_a_forgotten_sandbox_are_not_taken_for_those_of_its_successor():
    def program():
        with Sandbox.open("regrown") as box, box.fork() as child:
            return box, child.exec(RANDOM)

    box, first = program()
    Sandbox.open("branch", snapshot="regrown@0").close()
    box.forget()
    Sandbox.open("branch", snapshot="regrown@0")
    assert program()[1] != first
    with pytest.raises(Diverged, match="not started from this regrown@0"):
        Sandbox.open("branch", snapshot="regrown@0")


def test_a_different_action_is_refused_and_takes_no_position():
    Sandbox.open("strayed").exec(COUNT, env={"A": "1", "B": "2"})
    with pytest.raises(Diverged, match=r"wc -l.*position 0.*rm"), Sandbox.open("strayed") as box:
        box.exec("rm /tmp/count")
    for changed in ({"env": {"A": "1"}}, {"env": {"A": "1", "B": "2"}, "timeout": 5}):
        with pytest.raises(Diverged):
            box.exec(COUNT, **changed)
    with box:
        assert box.exec(COUNT, env={"B": "2", "A": "1"}).stdout == b"1\n"
        assert box.exec(COUNT).stdout == b"2\n"


def test_only_the_settings_that_are_given_must_match():
    with Sandbox.open("settled", "function", env={"A": "1"}):
        assert Sandbox.open("settled").exec("echo $A").stdout == b"1\n"
        for other in ({"substrate": "container"}, {"env": {}}, {"limits": Limits(cpus=1)}, {"snapshot": "x@0"}):
            with pytest.raises(Diverged):
                Sandbox.open("settled", **other)


def test_live_clients_of_one_name_share_one_run():
    def client(_):
        box = Sandbox.open("shared")
        results = [box.exec(f"sleep 0.02; {COUNT}").stdout for _ in range(5)]
        box.close()
        return results

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(client, range(4))) == [[b"1\n", b"2\n", b"3\n", b"4\n", b"5\n"]] * 4


def test_threads_and_forked_processes_do_not_mix_up_replies():
    with Sandbox.open() as box, Sandbox.open(None, "function") as other:
        with ThreadPoolExecutor(4) as pool:
            assert sorted(pool.map(lambda _: int(box.exec(COUNT).stdout), range(12))) == list(range(1, 13))
        if (child := os.fork()) == 0:
            try:
                os._exit(any(other.exec(f"echo c{i}").stdout != b"c%d\n" % i for i in range(20)))
            finally:
                os._exit(2)
        assert all(box.exec(f"echo p{i}").stdout == b"p%d\n" % i for i in range(20))
        assert os.waitpid(child, 0)[1] == 0
        assert f"pid {child} " in next(read_log(other.name)).who


def test_an_interrupted_call_is_joined_and_never_repeated():
    async def program():
        async with await AsyncSandbox.open() as box:
            slow = f"sleep 0.3; {COUNT}"
            for follower, expected in ((slow, b"1\n"), (COUNT, b"3\n")):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(box.exec(slow), 0.02)
                assert (await box.exec(follower)).stdout == expected
            assert box.position == 3

    asyncio.run(program())


@pytest.mark.parametrize(
    ("name", "error", "state"),
    [("ctrl-c", KeyboardInterrupt, "live"), ("bug", KeyError, "closed"), (None, KeyboardInterrupt, "closed")],
)
def test_a_with_block_keeps_only_what_can_be_resumed(name, error, state):
    with pytest.raises(error), Sandbox.open(name, "function") as box:
        raise error
    assert box.status().state == state
    box.close()


def test_closing_during_a_command_leaves_its_outcome_unknown_for_good():
    box = Sandbox.open("cut short")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.exec, "sleep 100")
        eventually(lambda: [entry.running for entry in read_log("cut short")] == [True])
        box.close()
        assert isinstance(running.exception(), OutcomeUnknown)
    with pytest.raises(OutcomeUnknown) as again:
        Sandbox.open("cut short").exec("sleep 100")
    assert str(again.value) == str(running.exception())


def test_use_keeps_a_sandbox_alive_and_expiry_keeps_its_log(edge):
    before = set(container_names(edge))
    box = Sandbox.open("expiring")
    (container,) = set(container_names(edge)) - before
    snapshot = box.snapshot()
    box.set_ttl(0.7)
    first = box.exec(f"sleep 1; {RANDOM}")
    eventually(lambda: container not in container_names(edge))
    assert status("expiring").state == "expired"
    box.close()
    again = Sandbox.open("expiring")
    assert (again.snapshot(), again.exec(f"sleep 1; {RANDOM}")) == (snapshot, first)
    with pytest.raises(SandboxLost, match="time to live"):
        again.exec("true")


def test_a_snapshot_outlives_its_sandbox_and_replay_follows_the_lineage():
    with Sandbox.open("parent") as parent:
        parent.exec(f"{RANDOM} > /tmp/id; {COUNT}")
        snapshot = parent.snapshot()
        parent.exec(COUNT)
    with Sandbox.open("child", snapshot=snapshot) as child:
        assert child.exec(COUNT).stdout == b"2\n"
        child.read_file("/tmp/id")
    logs = len(list_sandboxes(ended=True))
    assert [(found.name, found.recorded.operation) for found in replay("child")] == [("child", "read_file")]
    assert len(list_sandboxes(ended=True)) == logs
    with pytest.raises(ValueError, match="not a snapshot"):
        Sandbox.open(snapshot="parent@0")


def test_a_commit_is_an_image():
    with Sandbox.open() as box:
        box.write_file("/opt/tool", "installed")
        box.commit("with-tool")
    with Sandbox.open(None, "function", image="with-tool") as box:
        assert box.exec("cat /opt/tool").stdout == b"installed"


def test_the_log_says_who_asked_and_when():
    start = time.time()
    with Sandbox.open("../any name: ü/'\"", "function") as box:
        result = box.exec(["echo", "\udcff"], timeout=5)
    (entry,) = read_log(box.name)
    assert (entry.operation, entry.arguments) == ("exec", {"args": ["echo", "\udcff"], "timeout": 5})
    assert entry.result == result and result.stdout == b"\xff\n"
    assert f"pid {os.getpid()} " in entry.who and start <= entry.asked <= entry.finished <= time.time()


def test_a_sandbox_that_cannot_start_leaves_its_name_free():
    with pytest.raises(ValueError, match="no image 'absent'"):
        Sandbox.open("second try", image="absent")
    with pytest.raises(ValueError, match="no sandbox is named"):
        status("second try")
    Sandbox.open("second try", "function").close()


def test_bad_input_is_refused_before_it_takes_a_position(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    with Sandbox.open(None, "function") as box:
        for call, cause in [
            (lambda: Sandbox.open(""), "name"),
            (lambda: Sandbox.open("a\nb"), "name"),
            (lambda: Sandbox.open("a", "docker"), "substrate"),
            (lambda: Sandbox.open("a", ttl=0), "ttl"),
            (lambda: Sandbox.open("a", snapshot="a"), "NAME@POSITION"),
            (lambda: Sandbox.open("a", edge="cloud"), "edge"),
            (lambda: Sandbox.open("a", limits=Limits(output_bytes=1 << 30)), "output_bytes"),
            (lambda: box.exec("a\0b"), "NUL"),
            (lambda: box.exec("true", timeout=-1), "timeout"),
            (lambda: box.write_file("a", 5), "bytes or text"),
            (lambda: box.write_file("a", bytes(258 << 20)), "256 MiB"),
            (lambda: box.call(lambda: 1), "def"),
            (lambda: box.call("", [{1}]), "JSON"),
            (lambda: box.call("", "text"), "list"),
            (lambda: box.terminal(rows=0), "rows"),
            (lambda: box.upload(tmp_path, "a"), "not a plain file"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call()
        assert box.position == box.status().operations == 0


def test_the_package_and_the_edge_load_nothing_heavy():
    code = "import sys, posttrain.sandbox.edge.server; print({'torch', 'numpy', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
