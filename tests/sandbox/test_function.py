import asyncio

import psutil
import pytest

from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.spec import MIB, Command
from posttrain.sandbox.substrates import function
from tests.sandbox.layouts import layout
from tests.sandbox.runtime import TMPFS_HAS_ATTRIBUTES, leftovers, temporary_host


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(function, "WARM", 1)  # so that each call follows the last in the same container
    with temporary_host(tmp_path_factory) as host:
        yield host
        names = set(containers(host))
    assert not [path for path in leftovers(host.folder, names) if "loop" not in str(path)]


def containers(host):
    return {path.parent.name: int(path.read_text()) for path in host.folder.glob("function/boxes/*/pid")}


LITTER = """
import ctypes, json, os, resource, socket, subprocess
def f():
    for path in ("file", "/tmp/file", "/dev/shm/file", "/etc/passwd"):
        open(path, "a").write("litter")
    os.remove("/etc/group"), os.chmod("/", 0o700), os.chmod("/dev/pts/ptmx", 0), os.umask(0o777), os.nice(3)
    os.environ["LITTER"] = json.litter = "1"
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    libc = ctypes.CDLL(None)
    assert min(libc.shmget(1, 4096, 0o1666), libc.semget(1, 1, 0o1666), libc.msgget(1, 0o1666)) >= 0
    server = socket.create_server(("127.0.0.1", 5000))
    client = socket.create_connection(("127.0.0.1", 5000))
    server.accept()[0].close(), client.close()
    subprocess.Popen(["sleep", "99"], start_new_session=True, pass_fds=[server.fileno()])
"""
CHANGES = [
    "open('/etc/passwd', 'r+').write('x')",
    "os.remove('/etc/group')",
    "os.chmod('/', 0o700)",
    *["os.setxattr('/', 'user.litter', b'')"] * TMPFS_HAS_ATTRIBUTES,
    "open('/dev/shm/file', 'w')",
    "os.chmod('/dev/shm', 0o700)",
    "os.chmod('/dev/pts/ptmx', 0)",
    "ctypes.CDLL(None).shmget(1, 4096, 0o1666)",
    "ctypes.CDLL(None).semget(1, 1, 0o1666)",
    "ctypes.CDLL(None).msgget(1, 0o1666)",
    "ctypes.CDLL(None).mq_open(b'/litter', os.O_CREAT, 0o666, None)",
    "socket.socket().connect_ex(('127.0.0.1', 5000))",
    "subprocess.Popen(['sleep', '99'], start_new_session=True)",
    "subprocess.run(['renice', '-n', '5', '-p', '1'], capture_output=True)",
]
SURVEY = """
import ctypes, glob, json, os, resource
def f():
    files = ["/etc/passwd", "/proc/net/tcp", "/proc/net/dev", *glob.glob("/proc/sysvipc/*")]
    return [
        {path: open(path).read() for path in files},
        {path: [sorted(os.listdir(path)), os.stat(path).st_mode] for path in ("/", ".", "/tmp", "/dev/shm", "/etc")},
        [name for name in os.listdir("/proc") if name.isdigit()],
        os.listdir("/proc/self/fd"), os.stat("/dev/pts/ptmx").st_mode, dict(os.environ), hasattr(json, "litter"),
        os.listxattr("/"), ctypes.CDLL(None).mq_open(b"/litter", 0),
        os.umask(0), os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE),
    ]
"""


def test_nothing_is_carried_from_one_call_to_the_next(host):
    box = host.start("function")
    clean, littered = box.call(SURVEY, "f"), box.call(LITTER, "f")
    assert (clean.stderr, littered.stderr) == (b"", b"")
    assert box.call(SURVEY, "f").value == clean.value
    assert box.call(LITTER, "f").exit_code == 0
    for change in CHANGES:  # each alone, as any one of them makes the cell start afresh
        assert box.call(f"import ctypes, os, socket, subprocess\ndef f(): {change}", "f").stderr == b""
        assert box.call(SURVEY, "f").value == clean.value, change
    assert len(containers(host)) == 2  # one for commands, and one that served all these


def test_nothing_is_carried_from_one_command_to_the_next(host):
    box = host.start("function")
    survey = "ls -A . /tmp /dev/shm; pwd; env; ps; cat /proc/sysvipc/* /proc/net/dev /proc/$$/limits"
    clean = box.run(survey)
    for command in [
        Command("touch file /tmp/file"),
        Command("true", files={"file": b""}),
        Command("ulimit -n 64; setsid sleep 99 &", cwd="/tmp", env={"LITTER": "1"}),
        Command("setsid sleep 99 & sleep 99", timeout=0.05),
        Command(["python3", "-c", f"{LITTER}f()"]),
    ]:
        assert box.exec(command).stderr == b""
        assert box.run(survey) == clean, command
    assert len(containers(host)) == 1


def test_a_worker_is_born_without_earlier_calls_in_its_memory(host):
    box = host.start("function")
    assert box.call("def f(text): return text", "f", ["an earlier answer " * 99]).exit_code == 0
    source = """
import ctypes, re
def f():
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in open("/proc/self/maps") if " rw" in line]
    views = [(ctypes.c_char * (end - start)).from_address(start) for start, end in spans]
    return [any(re.search(word, view) for view in views) for word in (b"earlier [a]nswer", b"this [c]all")]
"""
    assert box.call(source + "# this call", "f").value == [False, True]


def test_sandboxes_share_a_pool_but_not_their_settings(host):
    first, second = host.start("function", env={"A": "1"}), host.start("function", workdir="/w", output_bytes=3)
    assert (first.out("echo $A $PWD"), second.out("echo $A $PWD and more")) == ("1 /root", "/w")
    assert len(containers(host)) == 1 and first.memory_bytes() > MIB
    host.start("function", memory_bytes=64 * MIB)
    assert len(containers(host)) == 2


def test_a_function_heeds_the_variables_that_python_reads_as_it_starts(host):
    box = host.start("function", env={"PYTHONPATH": "/task", "PYTHONHASHSEED": "0"})
    source = "import sys\ndef f(): return ['/task' in sys.path, sys.flags.hash_randomization]"
    assert box.call(source, "f").value == [True, 0]


def test_an_image_without_layers_runs(host, tmp_path):
    host.images.import_(layout(tmp_path / "oci"), "empty")
    assert host.start("function", image="empty").out("echo hi") == "hi"


def test_the_pool_grows_to_its_size_and_shrinks_when_idle(host, monkeypatch):
    monkeypatch.setattr(function, "POOL_SIZE", 3)
    box = host.start("function")

    async def many():
        return await asyncio.gather(*(box.instance.exec(Command(f"sleep 0.05; echo {n}")) for n in range(12)))

    async def settles_at(count):
        async with asyncio.timeout(20):
            while len(list(host.folder.glob("function/boxes/*"))) != count:
                await asyncio.sleep(0.01)

    assert [int(result.stdout) for result in host.wait(many())] == list(range(12))
    assert len(containers(host)) == 3
    monkeypatch.setattr(function, "IDLE_SECONDS", 0.01)
    box.out("true")
    host.wait(settles_at(1))
    box.destroy()
    host.wait(settles_at(0))


def test_a_lost_container_fails_its_call_and_is_replaced(host):
    box = host.start("function")
    (pid,) = containers(host).values()

    async def interrupted(interrupt):
        running = asyncio.create_task(box.instance.exec(Command("sleep 30")))
        await asyncio.sleep(0.1)
        await interrupt()
        await running

    with pytest.raises(SandboxLost):
        host.wait(interrupted(lambda: asyncio.to_thread(psutil.Process(pid).kill)))
    assert box.out("echo replaced") == "replaced"
    with pytest.raises(SandboxLost):
        host.wait(interrupted(box.instance.destroy))


def test_a_cancelled_call_frees_its_container_and_nothing_leaks(host):
    box = host.start("function")
    with pytest.raises(TimeoutError):
        host.wait(asyncio.wait_for(box.instance.exec(Command("sleep 99")), 0.1))
    with pytest.raises(TimeoutError):
        host.wait(asyncio.wait_for(box.instance.call("import time\ndef f(): time.sleep(99)", "f"), 1))
    for n in range(40):
        assert (box.call("def f(n): return n", "f", [n]).value, box.out(f"echo {n}")) == (n, str(n))
    for agent in map(psutil.Process, containers(host).values()):
        assert all(process.num_fds() < 32 for process in (agent, *agent.children(recursive=True)[:2]))


def test_a_timeout_that_races_with_the_end_spares_the_next_call(host):
    box = host.start("function")
    for step in range(1, 40):
        result = box.run("true", timeout=step / 10_000)
        assert (result.exit_code, result.timed_out) in ((0, False), (137, True))
        assert box.out("echo next") == "next"


def test_state_is_refused(host, tmp_path):
    box = host.start("function")
    for attempt in (lambda: box.shell("true"), lambda: box.write_file("f", b""), lambda: box.snapshot(tmp_path)):
        with pytest.raises(ValueError, match="keeps nothing"):
            attempt()
