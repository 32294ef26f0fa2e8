"""Containers on other hosts than the one that runs the tests: without root, with cgroup v2, with a current runc."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import waived_limits
from tests.programs import require_program
from tests.sandbox.edges import require_containers, run_program
from tests.sandbox.guest_host import DELEGATE, run_in_guest
from tests.sandbox.runtime import TMPFS_HAS_ATTRIBUTES

WORKS = {"fork": ["file", "kept"], "interfaces": ["lo"], "has memory": True, "forks fail": True, "sum": 5}
WORKS |= {"usable": ["function", "container"]}
THROUGH_AN_EDGE = "-m", "tests.sandbox.programs.through_an_edge"
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider", "--confcutdir", "tests/sandbox"
CONTAINER_TESTS = [f"tests/sandbox/test_{name}.py" for name in ("isolation", "container", "function")]


@pytest.fixture
def folder(monkeypatch):
    """One that another user can reach."""
    require_containers()
    for name in ("HOME", "IMAGES", "WAIVE"):
        monkeypatch.delenv(f"POSTTRAIN_SANDBOX_{name}", raising=False)
    for name in ("XDG_STATE_HOME", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


@pytest.fixture
def current_runc(monkeypatch):
    if not (programs := os.environ.get("POSTTRAIN_CURRENT_RUNC")):
        pytest.skip("POSTTRAIN_CURRENT_RUNC names no folder with a current runc")
    monkeypatch.setenv("PATH", programs, prepend=":")
    assert shutil.which("runc").startswith(programs)


def seen(output):
    return [json.loads(text) for text in re.findall(r"seen: (.*)", output)]


def test_only_a_limit_can_be_waived(monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "Memory_Bytes, cpus")
    assert waived_limits() == ("memory_bytes", "cpus")
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "network")
    with pytest.raises(ValueError, match="may name memory_bytes, cpus, disk_bytes; got 'network'"):
        waived_limits()


def test_a_user_without_cgroups_is_refused_until_those_limits_are_waived(folder):
    (found,) = seen(run_program("as_user", folder, *THROUGH_AN_EDGE, "memory_bytes,cpus,disk_bytes"))
    assert "on memory_bytes and on cpus" in (refusal := found.pop("refusal")) and "WAIVE=memory_bytes,cpus" in refusal
    assert found == WORKS | {"uid": 4242, "greedy": 0, "greedy call": 0, "disk is full": False}


@pytest.mark.sweep
def test_all_that_holds_for_roots_containers_holds_for_a_users(folder, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "memory_bytes,cpus" + ",disk_bytes" * (not TMPFS_HAS_ATTRIBUTES))
    assert " passed" in run_program("as_user", folder, "--in-namespace", *PYTEST, *CONTAINER_TESTS, timeout=600)


@pytest.mark.sweep
def test_a_current_runc_with_and_without_root(folder, current_runc, monkeypatch):
    (by_user,) = seen(run_program("as_user", folder, *THROUGH_AN_EDGE, "memory_bytes,cpus,disk_bytes"))
    monkeypatch.setenv("POSTTRAIN_SANDBOX_HOME", str(folder / "root"))
    (by_root,) = seen(run_program("through_an_edge", ""))
    assert by_root == WORKS | {"uid": 0, "greedy": 137, "greedy call": 137, "disk is full": True}
    assert by_user.items() >= WORKS.items()


BETWEEN_STEPS = """
import shutil, time
from posttrain.sandbox import Sandbox, stop_edge
from posttrain.sandbox.home import home_path
try:
    Sandbox.open().close()
    time.sleep(2)
    disk = shutil.disk_usage(home_path())
    print(any(home_path().glob("run/container/shared/*")) or disk.free < disk.total / 10)
finally:
    stop_edge()
print(any(home_path().glob("run/container/shared/*")))
"""


@pytest.mark.sweep
def test_a_users_images_stay_unpacked_until_the_edge_exits(folder, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "memory_bytes,cpus,disk_bytes")
    assert run_program("as_user", folder, "-c", BETWEEN_STEPS).split() == ["True", "False"]


ON_A_RAY_NODE = """
import asyncio
from posttrain.sandbox import AsyncSandbox, stop_edge
from posttrain.sandbox.cluster import NodeEdge
from posttrain.sandbox.wire import PROTOCOL_VERSION, pack
async def main():
    await NodeEdge().answer(pack([PROTOCOL_VERSION, "room", {}]))  # whichever edge serves this has the home
    async with await AsyncSandbox.open() as box:
        print((await box.exec("id -u")).stdout.decode())
try:
    asyncio.run(main())
finally:
    stop_edge()
"""


@pytest.mark.sweep
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_a_ray_node_without_root_runs_containers(folder, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "memory_bytes,cpus,disk_bytes")
    assert run_program("as_user", folder, "-c", ON_A_RAY_NODE).split() == ["0"]


def guest_settings(folder):
    """The images are built here, where it is many times as quick."""
    store = ImageStore(folder / "images")
    store.toolkit(), store.default()
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return env | {"HOME": "/mnt", "TMPDIR": "/mnt", "POSTTRAIN_SANDBOX_IMAGES": "/mnt/images"}


@pytest.mark.sweep
def test_cgroup_v2_enforces_the_limits_of_root_and_of_a_user_with_a_delegated_cgroup(folder, current_runc):
    python, program = sys.executable, " ".join(THROUGH_AN_EDGE)
    script = f"""
    cp -a {folder}/images /mnt/images && {python} {program} ''
    mkdir /mnt/user && mv /mnt/images /mnt/user && chown -R 4242 /mnt/user && {DELEGATE}
    POSTTRAIN_SANDBOX_IMAGES=/mnt/user/images {python} -m tests.sandbox.programs.as_user /mnt/user {program} disk_bytes
    echo "left: $(find /sys/fs/cgroup -name 'posttrain-*' | wc -l)"
    """
    output = run_in_guest(script, folder, guest_settings(folder), 900)
    assert len(seen(output)) == 2 and "left: 0" in output, output
    by_root, by_user = seen(output)
    limited = WORKS | {"greedy": 137, "greedy call": 137}
    assert by_root == limited | {"uid": 0, "disk is full": True}
    assert "limit on disk_bytes" in by_user.pop("refusal", "limit on disk_bytes")  # before Linux 6.6
    assert by_user == limited | {"uid": 4242, "disk is full": False}


@pytest.mark.skipif(not os.environ.get("POSTTRAIN_ALL_IN_GUEST"), reason="takes long in an emulated machine")
def test_the_container_tests_pass_with_cgroup_v2(folder, current_runc):
    script = f"{sys.executable} {' '.join([*PYTEST, *CONTAINER_TESTS])} --tb=short"
    output = run_in_guest(script, folder, guest_settings(folder) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, 3600)
    assert re.search(r"\d+ passed", output) and " failed" not in output, output


UNIT_TESTS = """
import asyncio
from posttrain.rewards import unit_tests
from posttrain.sandbox import IsolationUnavailable, stop_edge
row = {"tests": "import os\\nassert add(1, 2) == 3 and user() != os.getuid()"}
try:
    for sign in "+-":
        code = f"import os\\ndef add(a, b): return a {sign} b\\ndef user(): return os.getuid()"
        print(asyncio.run(unit_tests(code, row)))
except IsolationUnavailable as error:
    print(error)
finally:
    stop_edge()
"""


@pytest.mark.sweep
def test_unit_tests_without_root_need_a_subordinate_id(folder, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_WAIVE", "memory_bytes,cpus,disk_bytes")
    assert "need a second user" in run_program("as_user", folder, "-c", UNIT_TESTS)
    require_program("newuidmap")
    assert run_program("as_user", folder, "--subordinate-ids", "-c", UNIT_TESTS).split() == ["1.0", "0.0"]
