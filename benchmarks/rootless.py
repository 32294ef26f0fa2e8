"""Sandbox calls as root and as an ordinary user. Run it as root."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from posttrain.sandbox import Sandbox, stop_edge

ROUNDS = 3


def increment(x):
    return x + 1


def first_result():
    with Sandbox.open() as box:
        return box.exec("echo hi")


def milliseconds(call, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        assert call().exit_code == 0
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure():
    try:
        with Sandbox.open() as box, Sandbox.open(substrate="function") as functions:
            return {
                "a command in a live container": milliseconds(lambda: box.exec("echo hi"), 200),
                "a warm function call": milliseconds(lambda: functions.call(increment, [1]), 200),
                "a new container, a command and its end": milliseconds(first_result, 10),
            }
    finally:
        stop_edge()


def in_new_process(is_root):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        env = {"POSTTRAIN_SANDBOX_HOME": f"{folder}/home", "POSTTRAIN_SANDBOX_WAIVE": "memory_bytes,cpus"}
        user = [] if is_root else ["-m", "tests.sandbox.programs.as_user", folder]
        command = [sys.executable, *user, "-m", "benchmarks.rootless", "--measure"]
        return json.loads(subprocess.check_output(command, env=os.environ | env))


def main():
    from benchmarks.harness import Report, parser

    report = Report(parser(__doc__).parse_args())
    rounds, rows = [(in_new_process(True), in_new_process(False)) for _ in range(ROUNDS)], []
    for name in rounds[0][0]:
        root, user = (statistics.median(times[name] for times in side) for side in zip(*rounds, strict=True))
        rows.append({"call": name, "ms as root": root, "ms without root": user, "ratio": user / root})
    report.table("Sandbox calls with and without root", rows)


if __name__ == "__main__":
    print(json.dumps(measure())) if "--measure" in sys.argv else main()
