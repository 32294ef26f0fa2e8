"""The commands `vllm` and `sglang`, around the fake servers. Each start leaves a record beside the command."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from itertools import pairwise
from pathlib import Path

from tests.rollout.fake_servers import FakeSGLang, FakeVLLM

ROOT = Path(__file__).parents[2]


def install(folder, monkeypatch, module=__name__, packages=None):
    """Put both commands first on the PATH. Gives a function that reads the records of their starts."""
    folder.mkdir()
    for kind in ("vllm", "sglang"):
        path = os.pathsep.join(map(str, filter(None, [ROOT, packages, "$PYTHONPATH"])))
        script = f'#!/bin/sh\nPYTHONPATH="{path}" exec {sys.executable} -P -m {module} {kind} {folder} "$@"\n'
        (folder / kind).write_text(script)
        (folder / kind).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, get=sysconfig.get_path: get(name) + "-none" * (name == "scripts")
    )
    return lambda: [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"), key=os.path.getmtime)]


def option(arguments, flag):
    """Its last value, as both servers take it."""
    return [value for name, value in pairwise(arguments) if name == flag][-1]


class Recorded(list):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def append(self, call):
        with self.path.open("a") as file:
            file.write(json.dumps(call) + "\n")


class SharingVLLM(FakeVLLM):
    def control(self, path, body):
        if path.startswith(("/sleep", "/wake_up", "/init_weight_transfer_engine", "/update_weights")):
            return 200, {}
        return super().control(path, body)


def main(kind, folder, _, *arguments):
    folder, port = Path(folder), int(option(arguments, "--port"))
    # Like a real one, it has a worker that would outlive it.
    worker = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
    record = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}
    (folder / f"{port}.json").write_text(json.dumps(record | {"calls": str(folder / f"{port}.calls")}))
    if "--say-and-exit" in arguments and not ("--once" in arguments and len(list(folder.glob("*.json"))) > 1):
        sys.exit(option(arguments, "--say-and-exit"))
    if "--hang" in arguments:
        signal.pause()
    server = (SharingVLLM if kind == "vllm" else FakeSGLang)(port=port)
    server.calls, server.settings = Recorded(folder / f"{port}.calls"), {"dtype": option(arguments, "--dtype")}
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
