"""Runs a server, and ends it and all that it started as soon as its owner has gone, even by SIGKILL.

A program for the standard library alone: `python -I -S supervisor.py OWNER_PID COMMAND...`, in a session of its own.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE = 5.0  # seconds in which a server may remove its shared memory and sockets
_POLL = 0.1


def supervise(owner: int, command: list[str]) -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    server = subprocess.Popen(command)
    while server.poll() is None and os.getppid() == owner and not signals:
        time.sleep(_POLL)
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(GRACE)
    try:
        print(f"The server ended with status {server.returncode}", flush=True)
    finally:  # the log's disk may be full
        os.killpg(os.getpid(), signal.SIGKILL)  # its workers outlive a crash, and would keep the GPUs


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2:])
