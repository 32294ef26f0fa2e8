"""Edges in temporary homes, for the tests of anything that uses the SDK."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from posttrain.sandbox import stop_edge
from tests.programs import require_program
from tests.sandbox.runtime import leftovers

ROOT = Path(__file__).parents[2]


def require_containers():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("these tests need root, or a user namespace's")
    for program in ("runc", "busybox", "mkfs.ext4"):
        require_program(program)


@contextmanager
def temporary_home(home, tmp_path_factory):
    """Points the SDK at `home`. Afterwards it stops the edge, and checks that nothing is left."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POSTTRAIN_SANDBOX_HOME", str(home))
        patch.setenv("POSTTRAIN_SANDBOX_IMAGES", str(tmp_path_factory.getbasetemp() / "images"))
        patch.setenv("POSTTRAIN_SANDBOX_ACCELERATOR", "tcg")
        patch.delenv("POSTTRAIN_SANDBOX_EDGE", raising=False)
        try:
            yield home
        finally:
            names = container_names(home)
            stop_edge()
        assert not leftovers(home, names)


def container_names(home):
    return [path.name for path in home.glob("run/*/boxes/*")]


def edge_of(home):
    """The process of this home's edge, or None."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if str(home) in words and any("posttrain.sandbox.edge" in word for word in words):
                return process
    return None


def run_program(module, *arguments, prefix=(), timeout=120):
    """Runs a module of tests/sandbox/programs, and returns what it prints."""
    command = [*prefix, sys.executable, "-m", f"tests.sandbox.programs.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
