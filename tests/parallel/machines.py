"""Trains on two network namespaces, joined by a virtual cable. Run it in a namespace of its own, as its root.

python -m tests.parallel.machines SETTINGS LAUNCHES prints each launch's exit codes. Both arguments are JSON.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import PROCESSES

ADDRESSES = "10.0.0.1", "10.0.0.2"
_CLONE_NEWNET = 0x40000000


def run_rank(rank, ranks, port, namespace, settings, killed_in_pass):
    from posttrain.recipes import DistillConfig, distill
    from posttrain.training.policy import Policy
    from tests.recipes.support import signal_at

    machine = rank // (ranks // 2)
    if machine:
        with Path(namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR=ADDRESSES[0], MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME=f"cable{machine}", LOCAL_RANK=str(rank % (ranks // 2)))
    if killed_in_pass and rank == ranks - 1:
        signal_at(pytest.MonkeyPatch(), [(Policy, "backward")], killed_in_pass, signal.SIGKILL)
    distill(DistillConfig(**settings))


def main(settings, launches):
    holding = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        namespace, results = f"/proc/{holder.pid}/ns/net", []
        subprocess.run(f"ip link add name cable0 type veth peer name cable1 netns {holder.pid}".split(), check=True)
        for machine, inside in enumerate([[], ["nsenter", f"--net={namespace}"]]):
            device = f"dev cable{machine}"
            for command in (f"addr add {ADDRESSES[machine]}/24 {device}", f"link set {device} up", "link set lo up"):
                subprocess.run([*inside, "ip", *command.split()], check=True)
        for port, (ranks, layout, killed_in_pass) in enumerate(launches, 29500):
            arguments = ranks, port, namespace, settings | layout, killed_in_pass
            processes = [PROCESSES.Process(target=run_rank, args=(rank, *arguments)) for rank in range(ranks)]
            for process in processes:
                process.start()
            for process in processes:
                process.join(300)
            results.append([process.exitcode for process in processes])
            for process in processes:
                process.kill()
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
