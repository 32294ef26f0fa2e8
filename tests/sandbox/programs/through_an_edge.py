"""Uses both substrates as a user would, and prints what it saw as JSON. The argument names the limits to waive."""

import json
import os
import sys

from posttrain.sandbox import IsolationUnavailable, Limits, Sandbox, stop_edge
from posttrain.sandbox.doctor import diagnose, usable

LIMITS = Limits(memory_bytes=128 << 20, processes=32, disk_bytes=16 << 20, cpus=1)
GREEDY = "dd if=/dev/zero of=/dev/null bs=200M count=1"


def add(a, b):
    return a + b


def look():
    seen = {"uid": os.getuid()}
    try:
        Sandbox.open(limits=LIMITS).close()
    except IsolationUnavailable as error:
        seen["refusal"] = str(error)
    os.environ["POSTTRAIN_SANDBOX_WAIVE"] = sys.argv[1]  # the edge is running already
    with Sandbox.open(limits=LIMITS) as box:
        box.exec("rm -r /var; mkdir /var; echo kept >/var/file; (while sleep 0.05; do date >/tmp/beat; done) &")
        with Sandbox.open(snapshot=box.snapshot()) as fork:
            seen["fork"] = fork.exec("ls /var; cat /var/file").stdout.decode().split()
        seen["greedy"] = box.exec(GREEDY).exit_code
        seen["disk is full"] = b"No space" in box.exec("dd if=/dev/zero of=/big bs=1M count=20; rm /big").stderr
        seen["interfaces"] = box.exec("ip -o link | cut -d: -f2").stdout.decode().split()
        seen["has memory"] = box.status().memory_bytes > 1 << 20
        seen["forks fail"] = b"can't fork" in box.exec("for i in $(seq 60); do sleep 9 & done").stderr
    with Sandbox.open(substrate="function", limits=LIMITS) as functions:
        seen["sum"], seen["greedy call"] = functions.call(add, [2, 3]).value, functions.exec(GREEDY).exit_code
    return seen | {"usable": usable(diagnose())[:2]}


if __name__ == "__main__":
    try:
        print("seen:", json.dumps(look()))
    finally:
        stop_edge()
