import asyncio
import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.spec import MIB, Command, Spec, waived_limits
from posttrain.sandbox.substrates.container import ContainerSubstrate
from posttrain.sandbox.substrates.rootless import is_rootless
from tests.programs import require_program
from tests.sandbox.runtime import eventually, leftovers, temporary_host


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with temporary_host(tmp_path_factory) as host:
        yield host


@pytest.fixture(scope="module")
def shared(host):
    return host.start(memory_bytes=64 * MIB, disk_bytes=128 * MIB, output_bytes=100_000)


@pytest.fixture
def box(shared):
    yield shared
    shared.run("kill -KILL -1; rm -rf /root/*")


def agents(folder):
    return {path.parent.name: psutil.Process(int(path.read_text())) for path in folder.glob("boxes/*/pid")}


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_background_jobs_outlive_their_command_and_other_timeouts(box):
    box.out("(while sleep 0.02; do echo to a finished command; echo >>beats; done) &")
    assert box.run("sleep 9", timeout=0.1).timed_out
    box.out("rm -f beats; until [ $(cat beats | wc -l) -gt 2 ]; do sleep 0.02; done")


def test_a_timeout_catches_a_process_that_keeps_changing_its_pid(box):
    hopper = "import os\nfor _ in range(20000):\n    if os.fork(): os._exit(0)\n    open('hops', 'a').write('.')"
    assert box.run('python3 -c "$P"; sleep 9', env={"P": hopper}, timeout=1).timed_out
    assert box.out("touch hops; wc -c <hops") == box.out("sleep 0.2; wc -c <hops")


def test_the_agent_never_asks_for_a_lower_oom_score_than_it_was_given(host):
    """The kernel would refuse that in a Kubernetes pod."""
    before = set(agents(host.folder / "container"))
    box = host.start()
    (agent,) = (process for name, process in agents(host.folder / "container").items() if name not in before)
    (score := Path(f"/proc/{agent.pid}/oom_score_adj")).write_text("900")
    assert (box.out("cat /proc/self/oom_score_adj"), score.read_text()) == ("1000", "900\n")
    box.destroy()


def test_a_file_cannot_be_written_as_a_folder_or_below_a_file(box):
    with pytest.raises(IsADirectoryError):
        box.write_file("folder/", b"")
    with pytest.raises(FileExistsError):
        box.write_file("/etc/passwd/file", b"")
    assert box.out("ls") == ""


def test_layers_mount_where_new_loop_devices_get_no_node(host, tmp_path):
    """As in a privileged Docker container."""
    if is_rootless():
        pytest.skip("without root, layers are unpacked")
    mount = (
        "import pathlib, sys; from posttrain.sandbox.substrates.mounts import mount_layer;"
        "mount_layer(*map(pathlib.Path, sys.argv[1:]))"
    )
    script = 'mount -t tmpfs dev /dev && mknod /dev/loop-control c 10 237 && "$0" -c "$1" "$2" "$3" && ls "$3"'
    arguments = [sys.executable, mount, host.images.default().layers[0].path, tmp_path]
    assert b"etc" in subprocess.check_output([require_program("unshare"), "-m", "sh", "-c", script, *arguments])


def test_orphans_are_reaped_and_no_descriptor_leaks(host, box):
    (agent,) = [agent for name, agent in agents(host.folder / "container").items() if name == box._box.folder.name]
    box.out("true")
    before = agent.num_fds()
    for _ in range(30):
        box.out("(true &)")
        box.run(["absent"])
        box.close_terminal(box.open_terminal("sleep 9"))
    box.out("true")
    eventually(lambda: agent.num_fds() <= before and not agent.children())


def test_a_cancelled_command_is_killed(box):
    async def cancelled():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.instance.exec(Command("setsid sleep 81 & sleep 82")), 0.2)

    box.wait(cancelled())
    assert "sleep 8" not in box.out(["ps"])


def test_commands_cannot_lower_the_agents_limits(box):
    source = "import resource\ndef f(): resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))"
    assert b"PermissionError" in box.call(source, "f").stderr


@pytest.fixture(scope="module", params=["busybox", "dash", "bash"])
def shelled(request, host):
    """A sandbox whose shell is this one."""
    box = host.start(output_bytes=100_000)
    if request.param != "busybox":
        program = require_program(request.param)
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True)):
            box.write_file(library, Path(library).read_bytes(), 0o755)
        box.out("rm /bin/sh")
        box.write_file("/bin/bash" if request.param == "bash" else "/bin/sh", Path(program).read_bytes(), 0o755)
    assert bool(box.shell("printf %s $BASH").stdout) == (request.param == "bash")
    return box


def test_the_shell_keeps_its_state(shelled):
    box = shelled
    box.shell("cd /tmp; x='it'\\''s'; f() { echo \"$x $PWD\"; }")
    assert box.shell("f").stdout == b"it's /tmp\n"
    assert box.shell("if then 'unclosed").exit_code == 2
    result = box.shell("cat <<'E'\n$x\nE\ncat; printf no-newline; echo e >&2; (exit 3)")
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"$x\nno-newline", b"e\n")
    assert box.shell("head -c 200000 /dev/zero").truncated
    assert box.shell("f").stdout == b"it's /tmp\n"


def test_the_shell_returns_after_a_timeout_or_exit(shelled):
    box = shelled
    box.shell("cd /tmp; export KEPT='a\nb'; sleep 91 &")
    result = box.shell("echo begun; setsid sleep 92 & while :; do :; done", timeout=0.3)
    assert (result.timed_out, result.stdout) == (True, b"begun\n")
    listing = box.out(["ps"])
    assert "sleep 91" in listing and "sleep 92" not in listing
    assert box.shell("exit 6").exit_code == 6
    assert box.shell('echo "$KEPT" $(pwd)').stdout == b"a\nb /tmp\n"


def test_files_larger_than_memory_round_trip(host):
    box = host.start(memory_bytes=32 * MIB, disk_bytes=40 * MIB)
    data = os.urandom(MIB) * 34
    box.write_file("-new folder/it's $x", data, 0o750)
    assert box.out("stat -c %a ./-new*/*") == "750"
    assert box.read_file("/root/-new folder/it's $x") == data
    with pytest.raises(ValueError, match="larger than"):
        box.read_file("-new folder/it's $x", max_bytes=MIB)
    with pytest.raises(OSError) as full:
        box.write_file("second", data)
    assert full.value.errno == errno.ENOSPC


def test_file_errors(box):
    box.out("mkfifo fifo; touch empty")
    assert box.read_file("empty") == b""
    for attempt, number in [
        (lambda: box.read_file("absent"), errno.ENOENT),
        (lambda: box.read_file("/etc"), errno.EISDIR),
        (lambda: box.read_file("fifo"), errno.EINVAL),
        (lambda: box.write_file("fifo", b""), errno.EINVAL),
        (lambda: box.write_file("/etc", b""), errno.EISDIR),
        (lambda: box.write_file("/.posttrain/x", b""), errno.EROFS),
    ]:
        with pytest.raises(OSError) as raised:
            attempt()
        assert raised.value.errno == number


def test_paths_and_links_stay_inside(box, tmp_path):
    (tmp_path / "private").write_text("host")
    box.out(f"ln -s {tmp_path}/private link")
    for path in ("link", f"../../../..{tmp_path}/private"):
        with pytest.raises(FileNotFoundError):
            box.read_file(path)
    box.write_file(f"../../../..{tmp_path}/private", b"one")
    box.write_file("link", b"two")
    assert (box.read_file(f"{tmp_path}/private"), (tmp_path / "private").read_text()) == (b"two", "host")


def test_a_terminal(box):
    terminal = box.open_terminal(rows=10, columns=50)
    box.write_terminal(terminal, b"stty size\n")
    assert b"10 50" in box.read_terminal(terminal, 20, until=b"10 50").data
    box.resize_terminal(terminal, 11, 51)
    box.write_terminal(terminal, b"(setsid sleep 61 &); sh -c 'stty size; exec sleep 62'\n")
    assert b"11 51" in box.read_terminal(terminal, 20, until=b"11 51").data
    box.write_terminal(terminal, b"\x03")
    eventually(lambda: "sleep 62" not in box.out(["ps"]))
    box.write_terminal(terminal, b"exit 5\n")
    assert box.read_terminal(terminal, 20, until=b"never").exit_code == 5
    box.close_terminal(terminal)
    assert "sleep 61" not in box.out(["ps"])
    with pytest.raises(ValueError, match="not open"):
        box.read_terminal(terminal)


def test_a_terminal_waits_for_its_reader_and_loses_nothing(box):
    terminal = box.open_terminal("seq 60000")
    parts = [box.read_terminal(terminal, 0.5, until=b"never")]
    assert parts[0].exit_code is None and len(parts[0].data) <= 100_000
    while parts[-1].exit_code is None:
        parts.append(box.read_terminal(terminal, 20))
    assert b"".join(part.data for part in parts).split() == [b"%d" % n for n in range(1, 60001)]
    box.close_terminal(terminal)


def test_a_snapshot_forks_the_files_and_outlives_its_sandbox(host, tmp_path):
    first = host.start()
    first.out("echo before >file; rm /etc/group; (while :; do date >busy; sleep 0.01; done) &")
    first.snapshot(tmp_path)
    assert first.out("echo after >file; cat file") == "after"
    first.destroy()
    for _ in range(2):
        assert host.start(snapshot=tmp_path).out("cat file; ls /etc; echo mine >file").split() == [
            "before",
            "hosts",
            "passwd",
        ]
    assert next(tmp_path.glob("disk.*")).stat().st_blocks * 512 < 16 * MIB
    (tmp_path / "container.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="format 2"):
        host.start(snapshot=tmp_path)


def test_a_commit_is_an_image_whose_python_serves_calls(host):
    first = host.start()
    first.out("rm /etc/group; rm -r /var; mkdir -p /var/new; echo /absent.so >/etc/ld.so.preload")
    first.write_file("/usr/local/bin/python3", b'#!/bin/sh\nOWN=1 exec /usr/bin/python3 "$@"', 0o755)
    first.out("truncate -s 5G sparse")
    with pytest.raises(ValueError, match="/root/sparse"):
        first.commit("derived")
    first.out("rm sparse")
    first.commit("derived")
    for substrate in ("container", "function"):
        second = host.start(substrate, image="derived")
        assert second.out("ls /var; ls /etc").split() == ["new", "hosts", "ld.so.preload", "passwd"]
        assert second.call("import os\ndef f(): return os.environ['OWN']", "f").value == "1"
    # The loader would have complained, had the agent started in the image.
    assert not any(log.read_text() for log in host.folder.glob("*/boxes/*/log"))


def test_a_sandbox_outlives_the_removal_of_its_files(host):
    box = host.start()
    box.run("rm -rf /root /usr /bin /etc")
    box.write_file("file", b"still here")
    assert box.out("pwd") == "/root" and box.read_file("file") == b"still here"


def test_a_killed_sandbox_is_an_exception(host):
    box = host.start()
    agent = agents(host.folder / "container")[box._box.folder.name]
    assert MIB < box.memory_bytes() < 64 * MIB

    async def killed_midway():
        asyncio.get_running_loop().call_later(0.1, agent.kill)
        await box.instance.exec(Command("sleep 30"))

    for attempt in (lambda: box.wait(killed_midway()), lambda: box.run("true"), lambda: box.read_file("x")):
        with pytest.raises(SandboxLost):
            attempt()
    assert not box.alive
    box.destroy()
    box.destroy()


def test_nothing_is_left_even_by_a_cancelled_start(host, tmp_path):
    substrate = ContainerSubstrate(tmp_path, host.images)

    async def scenario():
        boxes = await asyncio.gather(*(substrate.start(Spec(waive=waived_limits())) for _ in range(4)))
        await asyncio.gather(*(box.exec(Command("setsid sleep 99 &")) for box in boxes))
        running = agents(tmp_path)
        assert leftovers(tmp_path, running)
        processes = [process for agent in running.values() for process in (agent, *agent.children())]
        starting = asyncio.create_task(substrate.start(Spec(waive=waived_limits())))
        while len(list(tmp_path.glob("boxes/*"))) == len(boxes):
            await asyncio.sleep(0.001)
        starting.cancel()
        await asyncio.gather(starting, *(box.destroy() for box in boxes), return_exceptions=True)
        assert not list(tmp_path.glob("boxes/*")) and not list(tmp_path.glob("state/*"))
        return running, processes

    try:
        names, processes = host.wait(scenario())
    finally:
        host.wait(substrate.close())
    assert len(processes) == 8 and all(map(ended, processes))
    eventually(lambda: not leftovers(tmp_path, names))


def test_containers_end_with_their_edge_and_are_reaped(host, tmp_path):
    script = """
import asyncio, pathlib, sys
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import Command, Spec, waived_limits
from posttrain.sandbox.substrates.container import ContainerSubstrate
async def main():
    substrate = ContainerSubstrate(pathlib.Path(sys.argv[1]), ImageStore(sys.argv[2]))
    boxes = [await substrate.start(Spec(waive=waived_limits())) for _ in range(2)]
    await boxes[0].exec(Command("sleep 99 &"))
    with substrate.runc.paused(boxes[1]._box):
        print(flush=True)
        input()
asyncio.run(main())
"""
    command = [sys.executable, "-c", script, tmp_path, host.images.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as edge:
        try:
            assert edge.stdout.readline()
            running = agents(tmp_path)
            edge.kill()
            eventually(lambda: any(map(ended, running.values())))
        finally:
            edge.kill()
            host.wait(ContainerSubstrate(tmp_path, host.images).reap())
    eventually(lambda: all(map(ended, running.values())) and not leftovers(tmp_path, running))
    assert not list(tmp_path.iterdir())
