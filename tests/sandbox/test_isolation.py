"""What holds by default for a command, in a container and in a stateless call alike."""

import asyncio
import errno
import os
import platform
import socket
from pathlib import Path

import pytest

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.spec import MIB, Command, Spec, waived_limits
from posttrain.sandbox.substrates.container import ContainerSubstrate
from posttrain.sandbox.substrates.rootless import is_rootless
from tests.sandbox.runtime import leftovers, temporary_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, temporary_host(tmp_path_factory) as host:
        patch.setenv("ONLY_ON_THE_HOST", "1")
        yield host


@pytest.fixture(scope="module", params=["container", "function"])
def box(request, host):
    limits = {"memory_bytes": 128 * MIB, "processes": 32, "disk_bytes": 16 * MIB, "output_bytes": MIB}
    return host.start(request.param, env={"GIVEN": "yes"}, workdir="/a/b", **limits)


def test_bytes_codes_and_settings(box):
    data = bytes(range(256)) * 3000
    result = box.run("cat; echo $GIVEN $X $PWD >&2; exit 7", stdin=data, env={"X": "é"}, cwd="..")
    assert (result.exit_code, result.stdout, result.stderr) == (7, data, "yes é /a\n".encode())
    assert box.out(["echo", "$GIVEN", "a  b"]) == "$GIVEN a  b"
    assert box.run("kill -TERM $$").exit_code == 143
    assert box.run("true", stdin=bytes(4 * MIB)).exit_code == 0
    assert box.out("cat d/e; rm -r d", files={"d/e": b"sent along"}) == "sent along"
    assert box.out("yes | head -1") == "y"


def test_a_command_that_cannot_start_says_why(box):
    for result, code, name in [
        (box.run(["absent"]), 127, b"absent"),
        (box.run(["/etc/passwd"]), 126, b"/etc/passwd"),
        (box.run("true", cwd="nowhere"), 127, b"nowhere"),
    ]:
        assert (result.exit_code, name in result.stderr) == (code, True)


def test_python_calls(box):
    source = "def f(a, b):\n    print('hi')\n    return {'sum': a + b}\nasync def g(): return 'é'\ndef h(): 1 / 0"
    result = box.call(source, "f", [1], {"b": 2})
    assert (result.exit_code, result.value, result.stdout) == (0, {"sum": 3}, b"hi\n")
    assert box.call(source, "g").value == "é"
    failed = box.call(source, "h")
    assert failed.exit_code == 1 and b"1 / 0" in failed.stderr and b"ZeroDivisionError" in failed.stderr
    assert box.call("def f(): exit(0)", "f").exit_code == 1
    assert box.call("import os\ndef f(): os._exit(5)", "f").exit_code == 5
    assert box.call("def f(): return {1}", "f").exit_code == 1
    assert box.call("def f():\n    while True: pass", "f", timeout=0.2).timed_out
    chatty = box.call("def f():\n    print('x' * 2**21)\n    return 4", "f")
    assert (chatty.value, chatty.truncated) == (4, True)


def test_a_function_may_parse_its_arguments_and_fork(box):
    source = """
import argparse, os, sys, time
def f():
    argparse.ArgumentParser().parse_args()
    if not (child := os.fork()):
        sys.exit(3)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    time.sleep(0.05)
    return code
"""
    result = box.call(source, "f")
    assert (result.exit_code, result.value, result.stderr) == (0, 3, b"")


def test_no_network(box):
    assert box.call("import socket\ndef f(): return [n for _, n in socket.if_nameindex()]", "f").value == ["lo"]
    source = "import socket\ndef f(port): return socket.socket().connect_ex(('localhost', port))"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert box.call(source, "f", [listener.getsockname()[1]]).value == errno.ECONNREFUSED


def test_no_host_files_environment_or_descriptors(box, tmp_path):
    (tmp_path / "private").write_text("x")
    assert (
        box.run(f"cat {tmp_path}/private /../..{tmp_path}/private /proc/self/root/..{tmp_path}/private").stdout == b""
    )
    assert {line.split("=")[0] for line in box.out(["env"]).splitlines()} == {"PATH", "HOME", "GIVEN"}
    assert box.out("ls /proc/$$/fd; true").split() == ["0", "1", "2"]
    devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero"
    assert box.out("ls /dev").split() == devices.split()
    mounts = [line.split() for line in box.out("cat /proc/mounts").splitlines()]
    assert {mount[1] for mount in mounts if mount[3].startswith("rw")} == {"/", "/dev/shm", "/dev/pts"}


def test_privileges_are_dropped(box):
    in_python = box.call("def f(): return open('/proc/self/status').read()", "f").value
    for text in (box.out("cat /proc/self/status"), in_python):
        status = dict(line.split(":\t") for line in text.splitlines() if ":\t" in line)
        assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")} == {0x4FB}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert box.out("readlink /proc/self/ns/user") != str(Path("/proc/self/ns/user").readlink())
    for command in ("mount -t tmpfs x /tmp", "unshare -U true", "unshare -u true", "chroot / true", "mknod n c 1 3"):
        assert box.run(command).exit_code == 1, command
    if not is_rootless():
        assert box.out("touch o; chown nobody o; su nobody -s /bin/sh -c 'id -u'; rm o") == "65534"


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="knows these system call numbers only")
def test_seccomp_refuses_what_is_not_listed(box):
    source = """
import ctypes, socket
def f():
    libc = ctypes.CDLL(None, use_errno=True)
    io_uring_setup, clone3 = 425, 435
    tries = [lambda: libc.syscall(io_uring_setup, 0, 0), lambda: libc.syscall(clone3, 0, 0)]
    tries.append(lambda: libc.socket(socket.AF_VSOCK, -1, 0))
    return [(attempt(), ctypes.get_errno()) for attempt in tries]
"""
    assert box.call(source, "f").value == [[-1, errno.ENOSYS]] * 3


def test_the_agent_is_out_of_reach(box):
    assert box.run("cat /proc/1/environ || cat /proc/1/maps || readlink /proc/1/fd/0").exit_code != 0
    box.run("for s in INT TERM HUP STOP KILL; do kill -$s 1; done; sleep 9 & kill -KILL -1")
    assert box.run("echo > /.posttrain/bin/python3").exit_code != 0
    assert box.out("echo alive") == "alive"


def test_a_timeout_kills_the_whole_tree(box):
    script = "echo begun; (setsid sleep 71 &); (trap '' TERM HUP; env -i sleep 72 >/dev/null 2>&1 &); sleep 73"
    result = box.run(script, timeout=1)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, b"begun\n")
    assert "sleep 7" not in box.out(["ps"])


def test_a_child_that_keeps_the_pipe_does_not_hold_up_the_result(box):
    result = box.run("sleep 600 & echo done", timeout=20)
    assert (result.stdout, result.timed_out) == (b"done\n", False)
    box.run("killall sleep")


def test_output_is_limited(box):
    result = box.run("head -c 3000000 /dev/zero; echo more >&2; exit 4")
    assert (len(result.stdout) + len(result.stderr), result.truncated, result.exit_code) == (MIB, True, 4)
    assert not box.run(f"head -c {MIB} /dev/zero").truncated
    assert box.run("yes", timeout=0.2).timed_out


def test_memory_is_limited_and_the_agent_is_not_the_victim(box):
    if "memory_bytes" in box.spec.waive:
        pytest.skip("the limit is waived")
    assert box.call("def f(): return len(b'x' * 300 * 2**20)", "f").exit_code == 137
    # Each of these is smaller than the agent.
    box.run("for i in $(seq 14); do dd if=/dev/zero bs=9M count=1 | sleep 1 & done; wait")
    assert box.call("def f(): return len(b'x' * 50 * 2**20)", "f").value == 50 * MIB


def test_processes_are_limited(box):
    result = box.run("for i in $(seq 60); do sleep 1 & echo $i; done 2>&1")
    assert b"can't fork" in result.stdout and b"\n29\n" in result.stdout and b"\n36\n" not in result.stdout
    box.wait(asyncio.sleep(1.1 if box.spec.substrate == "container" else 0))
    assert box.out("echo $(echo alive)") == "alive"


@pytest.mark.parametrize(("path", "most"), [("/big", 16), ("/tmp/big", 16), ("/dev/shm/big", 32)])
def test_files_are_limited(box, path, most):
    if "disk_bytes" in box.spec.waive and box.spec.substrate == "container" and "shm" not in path:
        pytest.skip("the limit is waived")
    result = box.run(f"dd if=/dev/zero of={path} bs=1M count=48; wc -c <{path}; rm {path}")
    assert b"No space left" in result.stderr and most * MIB * 0.8 < int(result.stdout) <= most * MIB


def test_commands_overlap(box):
    async def many():
        return await asyncio.gather(*(box.instance.exec(Command(f"sleep 0.1; echo {n}")) for n in range(5)))

    assert [int(result.stdout) for result in box.wait(many())] == list(range(5))


@pytest.mark.parametrize("fault", ["not root", "no runc", "runc fails"])
def test_without_isolation_nothing_runs(host, tmp_path, monkeypatch, fault):
    host.images.toolkit(), host.images.default()
    if fault == "not root":
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
    elif fault == "no runc":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        (tmp_path / "runc").write_text("#!/bin/sh\necho no cgroups >&2; exit 1")
        (tmp_path / "runc").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    substrate = ContainerSubstrate(tmp_path / "own", host.images)
    with pytest.raises(
        IsolationUnavailable, match={"not root": "user namespaces", "no runc": "runc"}.get(fault, "no cgroups")
    ):
        host.wait(substrate.start(Spec(waive=waived_limits())))
    assert not list(tmp_path.glob("own/boxes/*"))
    host.wait(substrate.close())
    assert not leftovers(tmp_path, ())
