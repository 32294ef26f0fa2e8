"""Sandboxes, with the log on, beside SWE-ReX and bare runc: python -m benchmarks.sandbox (as root)"""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from benchmarks.harness import MIB, Measurement, Report, parser, race, timed
from posttrain.sandbox import AsyncSandbox, Sandbox, list_sandboxes, stop_edge
from posttrain.sandbox.home import home_path
from posttrain.sandbox.images import host

CPU = torch.device("cpu")
COMMAND = "echo hi"


def increment(x):
    return x + 1


def repeated(run, expected, times):
    def runs():
        for _ in range(times):
            assert run() == expected

    return runs


class BareRunc:
    """`runc run` as `runc spec` sets it up: no seccomp profile, user namespace, limits or writable disk."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "rootfs"
        (self.root / "bin").mkdir(parents=True)
        shutil.copy(host.static_busybox(), self.root / "bin/sh")
        subprocess.run(["runc", "spec"], cwd=folder, check=True)
        config = json.loads((folder / "config.json").read_text())
        config["process"] |= {"terminal": False, "args": ["/bin/sh", "-c", COMMAND]}
        (folder / "config.json").write_text(json.dumps(config))

    def __call__(self):
        command = ["runc", "--root", self.folder / "state", "run", f"bare-{secrets.token_hex(8)}"]
        return subprocess.check_output(command, cwd=self.folder, stdin=subprocess.DEVNULL)


def swe_rex(stack):
    """Its `execute` and `run_in_session`, against its own server on loopback, with no isolation."""
    from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest
    from swerex.runtime.remote import RemoteRuntime

    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    command = [sys.executable, "-m", "swerex", "--host", "127.0.0.1", "--port", str(port), "--auth-token", token]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(server.terminate)
    runtime, wait = RemoteRuntime(auth_token=token, port=port), stack.enter_context(asyncio.Runner()).run
    wait(runtime.wait_until_alive(timeout=60))
    wait(runtime.create_session(CreateBashSessionRequest()))
    return {
        "execute": lambda: wait(runtime.execute(Command(command=COMMAND, shell=True))).stdout.strip(),
        "run_in_session": lambda: wait(runtime.run_in_session(BashAction(command=COMMAND))).output.strip(),
    }


def per_call(report, title, contenders, calls, rounds):
    results = race(contenders, CPU, rounds=rounds)
    for name, result in results.items():
        result.times, result.peak_mib = [seconds / calls[name] for seconds in result.times], None
    report.race(title, results)


def live_commands(report, calls, rounds):
    with contextlib.ExitStack() as stack:
        box, few = stack.enter_context(Sandbox.open()), max(calls // 50, 1)
        contenders = {
            "posttrain": lambda: repeated(lambda: box.exec(COMMAND).stdout, b"hi\n", calls),
            "posttrain shell": lambda: repeated(lambda: box.shell(COMMAND).stdout, b"hi\n", calls),
            "SWE-ReX execute": lambda: repeated(swe_rex(stack)["execute"], "hi", calls),
            "SWE-ReX run_in_session": lambda: repeated(swe_rex(stack)["run_in_session"], "hi", few),
        }
        counts = dict.fromkeys(contenders, calls) | {"SWE-ReX run_in_session": few}
        per_call(report, f"`{COMMAND}` in a live container", contenders, counts, rounds)


def warm_calls(report, bare, calls, rounds):
    with Sandbox.open(substrate="function") as box:
        few = max(calls // 10, 1)
        contenders = {
            "posttrain": lambda: repeated(lambda: box.call(increment, [1]).value, 2, calls),
            "posttrain exec": lambda: repeated(lambda: box.exec(COMMAND).stdout, b"hi\n", calls),
            "runc run": lambda: repeated(bare, b"hi\n", few),
        }
        counts = dict.fromkeys(contenders, calls) | {"runc run": few}
        per_call(report, "Warm function calls, back to back", contenders, counts, rounds)


@contextmanager
def own_edge():
    """Gives a scratch folder, in which a warm edge has its home."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:  # /tmp may be in memory, where a sync costs nothing
        os.environ.update(POSTTRAIN_SANDBOX_HOME=f"{name}/home", POSTTRAIN_SANDBOX_EDGE="local")
        os.environ.pop("POSTTRAIN_SANDBOX_IMAGES", None)
        try:
            first_result()
            yield Path(name)
        finally:
            stop_edge()


def first_result(image=None, command=COMMAND):
    """Seconds from nothing to a new container's first result."""
    start = time.perf_counter()
    with Sandbox.open(image=image) as box:
        assert box.exec(command).stdout == b"hi\n"
        return time.perf_counter() - start


def new_containers(report, bare, rounds):
    results = {"posttrain": Measurement(), "posttrain, with close": Measurement(), "runc run": Measurement()}
    for _ in range(3 * rounds):
        for result, seconds in zip(results.values(), (*timed(first_result, CPU), timed(bare, CPU)[1]), strict=True):
            result.times.append(seconds)
    report.race("A new container, to its first result", results)


def traces(home):
    """The mounts, loop devices, cgroups and processes of the sandboxes that live now: a function to count them."""
    boxes = {path.name for path in home.glob("run/*/boxes/*")}
    cgroups = [
        Path(parent, name) for parent, names, _ in os.walk("/sys/fs/cgroup") for name in boxes.intersection(names)
    ]
    pids = {int(pid) for cgroup in cgroups for pid in (cgroup / "cgroup.procs").read_text().split()}
    processes = [psutil.Process(pid) for pid in pids]

    def count():
        loops = []
        for path in Path("/sys/block").glob("loop*/loop/backing_file"):
            with contextlib.suppress(OSError):
                loops.append(path.read_text())
        return {
            "mounts": Path("/proc/self/mounts").read_text().count(f" {home}/"),
            "loop devices": sum(str(home) in file or not boxes.isdisjoint(file.split("/")) for file in loops),
            "cgroups": sum(cgroup.exists() for cgroup in cgroups),
            "processes": sum(process.is_running() for process in processes),
        }

    return count


def crowd(report, containers):
    async def start(number):
        box = await AsyncSandbox.open(f"crowd/{number}")
        assert (await box.exec(f"echo {number} > mine")).exit_code == 0
        return box

    async def use(number, box):
        for _ in range(10):
            assert int((await box.exec("cat mine")).stdout) == number

    def together(coroutines):
        async def gathered():
            return await asyncio.gather(*coroutines)

        return timed(lambda: runner.run(gathered()), CPU)

    stop_edge()  # so that no pool is counted
    first_result()
    free = psutil.virtual_memory().available
    with asyncio.Runner() as runner:
        boxes, starting = together(map(start, range(containers)))
        _, using = together(use(*pair) for pair in enumerate(boxes))
        memory = {each.name: each.memory_bytes / MIB for each in list_sandboxes("crowd/")}
        taken = (free - psutil.virtual_memory().available) / MIB
        count = traces(home_path())
        stages = {"all live": count()}
        _, closing = together(box.close() for box in boxes)
    stages["just closed (shared layers stay for a second)"] = count()
    stop_edge()
    deadline = time.monotonic() + 10  # the kernel frees loop devices, and init reaps processes, a moment later
    while any(count().values()) and time.monotonic() < deadline:
        time.sleep(0.1)
    stages["edge ended"] = count()
    report.table(
        f"{len(memory)} containers at once",
        [
            {
                "start s": starting,
                "commands/s": 10 * containers / using,
                "close s": closing,
                "MiB each: least": min(memory.values()),
                "median": statistics.median(memory.values()),
                "most": max(memory.values()),
                "fall in the host's free MiB, each": taken / containers,
            }
        ],
    )
    report.table("What they hold on the host", [{"when": when, **counts} for when, counts in stages.items()])
    each = [f"{memory[box.name]:.1f}" for box in boxes]
    rows = [{"from": at, "MiB": " ".join(each[at : at + 25])} for at in range(0, containers, 25)]
    report.table("The memory of each", rows)
    assert not any(stages["edge ended"].values())


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--containers", type=int, default=200)
    options = arguments.parse_args()
    report, (calls, rounds) = Report(options), (20, 2) if options.quick else (200, 7)
    with own_edge() as folder:
        bare = BareRunc(folder / "bare")
        live_commands(report, calls, rounds)
        new_containers(report, bare, rounds)
        warm_calls(report, bare, calls, rounds)
        crowd(report, options.containers)


if __name__ == "__main__":
    main()
