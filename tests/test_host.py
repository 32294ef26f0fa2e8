from types import SimpleNamespace

import psutil
import pytest

from posttrain import host

UNLIMITED_V1 = 9223372036854771712


def lay_out(folder, monkeypatch, version, own, mounted, cgroups):
    """`cgroups` has the limit, usage and page cache of each folder under the mount."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=900))
    monkeypatch.setattr(host, "_PROCESS", folder)
    line, filesystem = ("4:memory", "cgroup cgroup rw,memory") if version == 1 else ("0:", "cgroup2 cgroup2 rw")
    (folder / "cgroup").write_text(f"5:cpu,cpuacct:/other\n{line}:{own}\n")
    (folder / "mountinfo").write_text(
        f"1 0 8:1 / / rw shared:1 - ext4 /dev/sda rw\n2 1 0:2 {mounted} {folder}/fs rw,relatime - {filesystem}\n"
    )
    names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if version == 1 else ("memory.max", "memory.current")
    prefix, unlimited = ("total_", UNLIMITED_V1) if version == 1 else ("", "max")
    for path, (limit, usage, cache) in cgroups.items():
        (cgroup := folder / "fs" / path).mkdir(parents=True, exist_ok=True)
        (cgroup / names[0]).write_text(f"{limit or unlimited}\n")
        (cgroup / names[1]).write_text(f"{usage}\n")
        (cgroup / "memory.stat").write_text(f"shmem 7\n{prefix}active_file 1\n{prefix}inactive_file {cache - 1}\n")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("own", "mounted", "cgroups", "available", "total"),
    [
        ("/", "/", {".": (None, 50, 10)}, 900, 1000),
        ("/", "/", {".": (500, 300, 100)}, 300, 500),  # a container with a cgroup namespace
        ("/docker/a", "/docker/a", {".": (500, 300, 100)}, 300, 500),  # and one without
        ("/job/step/task", "/", {"job": (400, 350, 50), "job/step/task": (None, 20, 10)}, 100, 400),
        ("/job/task", "/", {"job": (600, 590, 40), "job/task": (200, 20, 10), "other": (5, 5, 1)}, 50, 200),
        ("/job", "/", {"job": (5000, 10, 1)}, 900, 1000),
        ("/job", "/", {"job": (100, 120, 1)}, 0, 100),
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, monkeypatch, version, own, mounted, cgroups, available, total):
    lay_out(tmp_path, monkeypatch, version, own, mounted, cgroups)
    assert (host.available_memory(), host.total_memory()) == (available, total)


def test_this_host_has_some_memory():
    assert 0 < host.available_memory() <= host.total_memory() <= psutil.virtual_memory().total
