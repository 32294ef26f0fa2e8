"""Drives substrates directly, without an edge."""

import asyncio
import inspect
import os
import re
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import Command, Limits, Spec, waived_limits
from posttrain.sandbox.substrates.container import ContainerSubstrate
from posttrain.sandbox.substrates.function import FunctionSubstrate

TMPFS_HAS_ATTRIBUTES = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 6)


class Blocking:
    """An instance whose coroutines run to their end."""

    def __init__(self, instance, wait):
        self.instance, self.wait = instance, wait

    def __getattr__(self, name):
        found = getattr(self.instance, name)
        return (lambda *a, **k: self.wait(found(*a, **k))) if inspect.iscoroutinefunction(found) else found

    def run(self, args, timeout=30, **options):
        return self.exec(Command(args, timeout, **options))

    def out(self, args, **options):
        result = self.run(args, **options)
        assert result.exit_code == 0, result
        return result.stdout.decode().strip()


class Host:
    def __init__(self, folder, images, wait):
        self.folder, self.images, self.wait = folder, images, wait
        self.substrates = {
            "container": ContainerSubstrate(folder / "container", images),
            "function": FunctionSubstrate(folder / "function", images),
        }
        self.started = []

    def start(self, substrate="container", snapshot=None, image=None, env=None, workdir=None, **limits):
        spec = Spec(substrate, image, env or {}, workdir, Limits(**limits), waived_limits())
        self.started.append(self.wait(self.substrates[substrate].start(spec, snapshot)))
        return Blocking(self.started[-1], self.wait)

    def close(self):
        for instance in self.started:
            self.wait(instance.destroy())
        for substrate in self.substrates.values():
            self.wait(substrate.close())


@contextmanager
def temporary_host(tmp_path_factory):
    from tests.sandbox.edges import require_containers  # which imports this module

    require_containers()
    images = ImageStore(tmp_path_factory.getbasetemp() / "images")
    with asyncio.Runner() as runner:
        host = Host(tmp_path_factory.mktemp("host, a:b"), images, runner.run)
        try:
            yield host
        finally:
            host.close()


def leftovers(folder, names):
    """Mounts and loop devices under `folder`, and the cgroups of the containers with these names."""
    found = [part.mountpoint for part in psutil.disk_partitions(all=True) if part.mountpoint.startswith(str(folder))]
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            found += [path] * any(name in path.read_text() for name in names)
    for parent, children, _ in os.walk("/sys/fs/cgroup"):
        found += [f"{parent}/{child}" for child in children if child in names]
    return found


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
