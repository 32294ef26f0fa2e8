"""The same promises on every substrate, through the SDK and a real edge."""

import asyncio
import dataclasses
import random

import pytest

from posttrain.sandbox import AsyncSandbox, Diverged, Limits, Sandbox, SandboxClosed, read_log, replay, status
from posttrain.sandbox.spec import MIB, SUBSTRATES
from tests.sandbox.disks import bootable_disk, require_machines

LIMITS = Limits(memory_bytes=256 * MIB, disk_bytes=64 * MIB, output_bytes=200_000, cpus=1)


@pytest.fixture(scope="module", params=SUBSTRATES)
def box(request, edge, tmp_path_factory):
    """One for all of a substrate's tests, because a machine takes seconds to boot."""
    if request.param.endswith("vm"):
        require_machines()
    image = bootable_disk(tmp_path_factory.mktemp("disk")) if request.param == "vm" else None
    settings = {"image": image, "env": {"GIVEN": "by the spec"}, "workdir": "/tmp/work", "limits": LIMITS}
    with Sandbox.open(request.param, request.param, **settings) as opened:
        yield opened


def lacks_state(box, operation):
    """The function substrate keeps its promise by refusing whatever needs state."""
    if box.name == "function":
        with pytest.raises(ValueError, match="keeps nothing between calls"):
            operation()
    return box.name == "function"


def out(box, command, **options):
    result = box.exec(command, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


def test_exec_gives_exact_bytes_and_the_exit_code(box):
    data = random.Random(0).randbytes(70_000)
    result = box.exec(r"cat; printf '\377\0' >&2; exit 7", timeout=30, stdin=data)
    assert dataclasses.astuple(result) == (7, data, b"\xff\0", False, False)
    assert box.exec("kill -9 $$").exit_code == 137
    assert box.exec(["no-such-program"]).exit_code == 127


def test_arguments_settings_and_files_arrive_as_given(box):
    assert out(box, ["printf", "%s|", "a b", "$HOME", "'; ü"]) == "a b|$HOME|'; ü|"
    assert out(box, 'echo "$GIVEN, $MORE"; pwd', env={"MORE": "too"}) == "by the spec, too\n/tmp/work"
    assert out(box, "cat note", files={"in/side/note": "café"}, cwd="in/side") == "café"


def test_nothing_of_the_host_is_inside(box, edge):
    assert "POSTTRAIN" not in out(box, "env")
    assert box.exec(["ls", str(edge)]).exit_code != 0
    assert [line.split(":")[0].strip() for line in out(box, "cat /proc/net/dev").splitlines()[2:]] == ["lo"]


def test_a_timeout_kills_the_whole_tree(box):
    result = box.exec("echo before; setsid sleep 771 & (sleep 772 &); sleep 773", timeout=1)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, b"before\n")
    assert "sleep 77" not in out(box, ["ps"])


def test_output_is_limited(box):
    result = box.exec("head -c 300000 /dev/zero")
    assert (result.truncated, result.stdout) == (True, bytes(LIMITS.output_bytes))


def scaled(values, by=1):
    print("scaling")
    return {"values": [value * by for value in values]}


def test_python_calls(box):
    result = box.call(scaled, [[1, 2]], {"by": 10**30})
    assert (result.value, result.stdout) == ({"values": [10**30, 2 * 10**30]}, b"scaling\n")
    failed = box.call("def main():\n    return 1 / 0")
    assert failed.exit_code == 1 and b"ZeroDivisionError" in failed.stderr


def test_files_last_unless_the_substrate_is_stateless(box):
    out(box, "echo kept > /tmp/lasting")
    assert box.exec("cat /tmp/lasting").stdout == (b"" if box.name == "function" else b"kept\n")


def test_the_shell_keeps_its_state(box):
    if lacks_state(box, lambda: box.shell("true")):
        return
    box.shell("cd /etc; COUNT=41; next() { echo $((COUNT + 1)); }")
    result = box.shell("pwd; next; echo oops >&2; false")
    assert (result.stdout, result.stderr, result.exit_code) == (b"/etc\n42\n", b"oops\n", 1)


def test_file_transfer(box, tmp_path):
    if lacks_state(box, lambda: box.write_file("a", b"")):
        return
    data = random.Random(1).randbytes(600_000)  # more than a command may print
    box.write_file("new/folder/data", data)
    assert box.read_file("/tmp/work/new/folder/data") == data
    with pytest.raises(FileNotFoundError):
        box.read_file("absent")
    with pytest.raises(IsADirectoryError):
        box.read_file("new")
    with pytest.raises(ValueError, match="larger than 10 bytes"):
        box.read_file("new/folder/data", max_bytes=10)

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/hello").write_text("#!/bin/sh\necho hello")
    (tmp_path / "bin/hello").chmod(0o755)
    box.upload(tmp_path, "project")
    assert out(box, "project/bin/hello") == "hello"
    box.write_file(f"../../../..{tmp_path}/escaped", b"")
    assert not (tmp_path / "escaped").exists()


def test_a_terminal(box):
    if lacks_state(box, box.terminal):
        return
    terminal = box.terminal("stty size; read line; stty size; echo got-$line; exit 3", rows=30, columns=100)
    assert b"30 100" in terminal.read(timeout=20, until="\n").data
    terminal.resize(40, 120)
    terminal.write("it\n")
    output = terminal.read(timeout=20, until="never printed")
    assert b"40 120\r\ngot-it" in output.data and output.exit_code == 3
    terminal.close()


def test_a_fork_starts_alike_and_goes_its_own_way(box):
    if lacks_state(box, box.fork):
        return
    box.write_file("story", "shared\n")
    with box.fork() as child:
        assert out(child, "echo child >> story; cat story; echo $GIVEN") == "shared\nchild\nby the spec"
        assert out(box, "echo parent >> story; cat story") == "shared\nparent"
        assert child.status().memory_bytes > 100_000
    with pytest.raises(SandboxClosed):
        child.exec("true")


def test_asyncio_attaches_to_the_same_sandbox(box):
    async def attach():
        second = await AsyncSandbox.open(box.name, fast_forward=False)
        return await asyncio.gather(*(second.exec("cat /proc/sys/kernel/random/uuid") for _ in range(2)))

    results = asyncio.run(attach())
    assert results[0] != results[1]
    with pytest.raises(Diverged):
        box.exec("something else")
    assert [box.exec("cat /proc/sys/kernel/random/uuid") for _ in range(2)] == results
    assert status(box.name).operations == len(list(read_log(box.name))) == box.position


@pytest.mark.parametrize("substrate", ["function", "container"])
def test_replay_shows_only_what_differs(edge, substrate):
    with Sandbox.open(f"replayed {substrate}", substrate, env={"A": "1"}) as opened:
        opened.exec("echo $A")
        recorded = opened.exec("cat /proc/sys/kernel/random/uuid")
        opened.call("def main(): return float('nan')")
    (difference,) = replay(opened.name)
    assert (difference.recorded.position, difference.recorded.result) == (1, recorded)
    assert difference.result.exit_code == 0 and difference.result.stdout != recorded.stdout
