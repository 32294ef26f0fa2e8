"""Real guests. A boot is costly, so each substrate boots once and every sandbox here is restored from that."""

import asyncio
import hashlib
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import MIB, Command, Limits, Spec
from posttrain.sandbox.substrates.microvm import MicroVmSubstrate
from posttrain.sandbox.substrates.vm import VmSubstrate
from tests.sandbox.disks import bootable_disk, require_machines
from tests.sandbox.layouts import entry, layout, listing, mounted, tar, tool

LIMITS = Limits(memory_bytes=96 * MIB, processes=24, disk_bytes=16 * MIB, cpus=1)
LAYERS = 30  # more than the microvm board has slots for
BOTH = pytest.mark.parametrize("kind", ["microvm", "vm"])


class Host:
    def __init__(self, folder, run):
        self.folder, self.run, self.store = folder, run, ImageStore(folder / "images")
        layers = [tar(entry("top", b"%d" % n), entry(f"layers/{n}", b"")) for n in range(LAYERS - 1)]
        layers.append(tar(entry("layers/.wh.0", b""), entry("proc", link="/layers")))
        self.store.import_(layout(folder / "oci", *layers, config={"Env": ["FROM=image"], "WorkingDir": "/w"}), "deep")
        self.disk = bootable_disk(folder)
        self.specs = {
            "microvm": Spec("microvm", "deep", limits=LIMITS),
            "vm": Spec("vm", str(self.disk), limits=LIMITS),
        }
        self.substrates = {
            "microvm": MicroVmSubstrate(folder / "microvm", self.store),
            "vm": VmSubstrate(folder / "vm", self.store),
        }

    def output(self, machine, script):
        result = self.run(machine.exec(Command(script)))
        assert result.exit_code == 0, result
        return result.stdout.decode()

    def snapshot(self, machine, folder):
        folder.mkdir()
        self.run(machine.snapshot(folder))
        return folder


def processes_in(folder):
    return [one for one in psutil.process_iter(["cwd"]) if Path(one.info["cwd"] or "/").is_relative_to(folder)]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    require_machines()
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setenv("POSTTRAIN_SANDBOX_ACCELERATOR", "tcg")
        host = Host(tmp_path_factory.mktemp("a folder, with: marks"), runner.run)
        yield host
        for substrate in host.substrates.values():
            runner.run(substrate.close())
    assert processes_in(host.folder) == list(host.folder.glob("*vm/*")) == []


@pytest.fixture
def start(host):
    with ExitStack() as stack:

        def start(kind, snapshot=None, **changes):
            machine = host.run(host.substrates[kind].start(replace(host.specs[kind], **changes), snapshot))
            stack.callback(lambda: host.run(machine.destroy()))
            return machine

        yield start


def test_a_microvm_stacks_the_layers_and_commits_its_changes(host, start, tmp_path):
    machine = start("microvm", env={"OWN": "spec"})
    seen = host.output(
        machine, "cat /top; echo; ls /layers | wc -l; echo $FROM $OWN $PWD; ls /dev | grep -c '^[vs]d' || :"
    )
    assert seen.split("\n") == [str(LAYERS - 2), str(LAYERS - 2), "image spec /w", "0", ""]
    host.output(machine, "rm -r /layers /top; mkdir /layers; echo a >/layers/é; ln /layers/é /w/b; chown 5:6 /w/b")
    with pytest.raises(ValueError, match="an image's name"):
        host.run(machine.commit("../bad"))
    host.output(machine, "kill -9 -1; truncate -s 1G /w/sparse")
    with pytest.raises(ValueError, match="No space left"):
        host.run(machine.commit("changed"))
    host.output(machine, "rm /w/sparse")
    image = host.run(machine.commit("changed"))
    assert (len(image.layers), image.env["FROM"], image.workdir) == (LAYERS + 1, "image", "/w")
    with mounted(host.store.get("changed"), tmp_path) as root:
        files = listing(root)
    assert set(files) - {"dev", "proc", "sys"} == {"layers", "layers/é", "w", "w/b"}
    assert [files["w/b"][key] for key in ("content", "owner", "file")] == [b"a\n", (5, 6), "layers/é"]


def test_a_vm_runs_the_users_disk_and_never_writes_it(host, start, tmp_path):
    before = hashlib.sha256(host.disk.read_bytes()).digest()
    machine = start("vm")
    assert host.output(machine, "cat /etc/disk-name; echo changed >/etc/disk-name; sync") == "the user's disk\n"
    with pytest.raises(ValueError, match="take a snapshot"):
        host.run(machine.commit("name"))
    snapshot = host.snapshot(machine, tmp_path / "snapshot")
    assert hashlib.sha256(host.disk.read_bytes()).digest() == before

    description = json.loads((snapshot / "machine.json").read_text())
    (snapshot / "machine.json").unlink()  # it is shared by hard link
    for change, message in [({"source": [str(host.disk), "raw", 1, 1]}, "has changed"), ({"format": 2}, "format 2")]:
        (snapshot / "machine.json").write_text(json.dumps(description | change))
        with pytest.raises(ValueError, match=message):
            start("vm", snapshot)


@BOTH
def test_forks_keep_files_and_processes_and_share_nothing_new(host, start, tmp_path, kind):
    parent = start(kind)
    host.output(parent, "echo 1 >/n; sync; (until [ -e /go ]; do sleep 0.2; done; echo woke >/woke) >/dev/null 2>&1 &")
    first = host.snapshot(parent, tmp_path / "first")
    host.output(parent, "echo 2 >>/n; sync")
    second = host.snapshot(parent, tmp_path / "second")
    assert host.output(parent, "cat /n") == "1\n2\n"
    host.run(parent.destroy())
    tool("qemu-img", "check", sorted(second.glob("*.qcow2"))[-1])
    assert len(list(second.glob("*.qcow2"))) == len(list(first.glob("*.qcow2"))) + 1

    second = second.rename(tmp_path / "moved")
    forks = [start(kind, first), start(kind, second), start(kind, second)]
    host.output(forks[2], "echo 3 >>/n; sync")
    # Direct reads come from the disks, not from the page cache in the saved memory.
    read = "dd if=/n iflag=direct bs=4096 2>/dev/null"
    assert [host.output(fork, read).split() for fork in forks] == [["1"], ["1", "2"], ["1", "2", "3"]]
    assert len({host.output(fork, "head -c 16 /dev/urandom | md5sum") for fork in forks}) == 3
    assert host.output(forks[0], "touch /go; until [ -s /woke ]; do sleep 0.1; done; cat /woke") == "woke\n"
    before = time.time()
    assert before - 10 < int(host.output(forks[0], "date +%s")) < time.time() + 2


@BOTH
def test_limits_hold_and_there_is_no_network(host, start, kind):
    machine = start(kind)
    assert host.output(machine, "ls /sys/class/net") == "lo\n"
    assert "0x0200" not in host.output(machine, "cat /sys/bus/pci/devices/*/class 2>/dev/null || :")  # no adapter
    assert 16 * MIB < host.run(machine.memory_bytes()) < 600 * MIB
    assert host.run(machine.exec(Command("dd if=/dev/zero of=/dev/null bs=110M count=1"))).exit_code == 137
    assert b"can't fork" in host.run(machine.exec(Command("for n in $(seq 30); do sleep 3 & done"))).stderr
    host.run(machine.exec(Command("killall sleep")))
    filled = host.run(machine.exec(Command("yes | dd of=/big bs=1M count=24 iflag=fullblock conv=fsync")))
    assert filled.exit_code == 1, filled
    assert max(path.stat().st_size for path in machine.folder.glob("*.qcow2")) < 20 * MIB


@BOTH
def test_a_machine_that_dies_is_lost(host, start, tmp_path, kind):
    machine = start(kind)

    async def kill_during_a_command():
        asyncio.get_running_loop().call_later(0.2, machine.process.kill)
        await machine.exec(Command("sleep 60"))

    for attempt in (kill_during_a_command, lambda: machine.snapshot(tmp_path), machine.memory_bytes):
        with pytest.raises(SandboxLost):
            host.run(attempt())
    host.run(machine.destroy())
    assert not machine.folder.exists()


def test_a_machine_dies_with_its_edge_and_the_next_edge_removes_its_files(host, start, tmp_path):
    snapshot = host.snapshot(start("microvm"), tmp_path / "snapshot")
    script = """
import asyncio, os, sys
from pathlib import Path
from posttrain.sandbox.substrates.microvm import MicroVmSubstrate, Spec
from posttrain.sandbox.images import ImageStore
folder, images, snapshot = map(Path, sys.argv[1:])
async def main():
    await MicroVmSubstrate(folder, ImageStore(images)).start(Spec("microvm"), snapshot)
    os._exit(137)
asyncio.run(main())
"""
    arguments = [tmp_path / "edge", host.store.folder, snapshot]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == 137
    deadline = time.monotonic() + 20
    while processes_in(tmp_path / "edge"):
        assert time.monotonic() < deadline
    assert len(list(tmp_path.glob("edge/machines/*"))) == 1
    host.run(MicroVmSubstrate(tmp_path / "edge", host.store).reap())
    assert list((tmp_path / "edge").iterdir()) == []


def test_a_damaged_snapshot_gives_qemus_reason_and_leaves_nothing(host, start, tmp_path):
    snapshot = host.snapshot(start("microvm"), tmp_path / "snapshot")
    before = set(host.folder.glob("microvm/machines/*"))
    with (snapshot / "memory").open("r+b") as file:
        file.truncate(MIB)
    with pytest.raises(SandboxError, match="load of migration failed"):
        start("microvm", snapshot)
    with pytest.raises(ValueError, match="no snapshot of a vm"):
        start("vm", snapshot)
    assert set(host.folder.glob("microvm/machines/*")) == before


def test_a_disk_that_cannot_boot_or_names_other_files_is_refused(host, start, tmp_path):
    tool("qemu-img", "create", "-f", "qcow2", tmp_path / "blank", "1M")
    tool("qemu-img", "create", "-f", "qcow2", "-b", tmp_path / "blank", "-F", "raw", tmp_path / "backed")
    tool("qemu-img", "create", "-f", "qcow2", "-o", f"data_file={tmp_path}/data", tmp_path / "split", "1M")
    tool("qemu-img", "create", "-f", "vmdk", tmp_path / "vmdk", "1M")
    for name in ("backed", "split", "vmdk"):
        with pytest.raises(ValueError, match="must be one raw or qcow2 file"):
            start("vm", image=str(tmp_path / name))
    for image in (None, str(tmp_path / "absent")):
        with pytest.raises(ValueError, match="path of a bootable disk"):
            start("vm", image=image)
    with pytest.raises(SandboxError, match=r"(?s)must boot by BIOS.*No bootable device"):
        start("vm", image=str(tmp_path / "blank"))
