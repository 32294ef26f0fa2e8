"""A benchmark that measures one row and then does as its first argument says."""

import ctypes
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measurements import append_row


def main():
    behaviour, _, path = sys.argv[1:]
    row = {"scratch": tempfile.mkdtemp()}
    if behaviour == "hang":
        row["child"] = subprocess.Popen(["sleep", "60"]).pid
    if behaviour in ("posttrain", "TRL"):
        row |= {"contender": behaviour, "failure": "out of memory"}
    append_row(Path(path), "So far", row)
    if behaviour == "raise":
        raise RuntimeError("an illegal memory access")
    if behaviour == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if behaviour == "hang":
        wait_for_ever()


def wait_for_ever():
    time.sleep(60)
