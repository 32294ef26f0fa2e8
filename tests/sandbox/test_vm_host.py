"""What a virtual machine takes from the host: a kernel, and KVM where it works."""

import json
import lzma
import subprocess

import pytest

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.substrates.qemu import host
from posttrain.sandbox.substrates.qemu.host import MODULES, find_kernel
from tests.programs import require_program
from tests.sandbox.disks import require_machines


def test_the_trial_tells_a_boot_from_a_hang():
    require_machines()
    assert host.boots("tcg", 200)
    assert not host.boots("tcg", 0.05)


@pytest.mark.parametrize(("boots", "expected"), [(True, "kvm"), (False, "refused")])
def test_kvm_is_chosen_by_one_trial_until_the_host_restarts(tmp_path, monkeypatch, boots, expected):
    def choose(again=False):
        try:
            return host.choose_accelerator(tmp_path, again)
        except IsolationUnavailable:
            return "refused"

    require_machines()
    trials = []
    monkeypatch.delenv("POSTTRAIN_SANDBOX_ACCELERATOR", raising=False)
    monkeypatch.setattr(host, "_DEVICE", tmp_path)
    monkeypatch.setattr(host, "boots", lambda name, seconds: trials.append(name) or boots)
    assert [choose() for _ in range(2)] == [expected] * 2
    assert trials == ["kvm"]
    note = json.loads((tmp_path / "kvm.json").read_text())
    (tmp_path / "kvm.json").write_text(json.dumps(note | {"host": ["another boot", note["host"][1]]}))
    choose()
    choose(again=True)
    assert len(trials) == 3


@pytest.mark.parametrize("setting", ["", "auto", "kvm", "fast"])
def test_nothing_is_emulated_unless_that_was_asked_for(tmp_path, monkeypatch, setting):
    error = ValueError if setting == "fast" else IsolationUnavailable
    monkeypatch.setenv("POSTTRAIN_SANDBOX_ACCELERATOR", setting)
    monkeypatch.setattr(host, "_DEVICE", tmp_path / "absent")
    with pytest.raises(error, match="POSTTRAIN_SANDBOX_ACCELERATOR"):
        host.choose_accelerator(tmp_path)


def add_kernel(root, version, built_in):
    (root / "boot").mkdir(exist_ok=True)
    (root / f"boot/vmlinuz-{version}").touch()
    (modules := root / "usr/lib/modules" / version / "kernel").mkdir(parents=True)
    (modules.parent / "modules.builtin").write_text("".join(f"kernel/{name}.ko\n" for name in built_in))
    return modules


def test_the_newest_complete_kernel_is_packed_with_its_modules_in_order(tmp_path, monkeypatch):
    require_program("busybox")
    monkeypatch.setenv("POSTTRAIN_SANDBOX_KERNEL", str(tmp_path))
    add_kernel(tmp_path, "6.11", MODULES[1:])
    with pytest.raises(IsolationUnavailable, match=f"vmlinuz-6.11 lacks {MODULES[0]}"):
        find_kernel()
    add_kernel(tmp_path, "6.9", MODULES)
    modules = add_kernel(tmp_path, "6.10", MODULES)
    (modules / "top.ko.xz").write_bytes(lzma.compress(b"top\0depends=in-between,ext4\0"))
    (modules / "in-between.ko.zst").write_bytes(
        subprocess.check_output([require_program("zstd")], input=b"between\0depends=low\0")
    )
    (modules / "low.ko").write_bytes(b"low\0depends=\0")
    kernel = find_kernel()
    assert kernel.image.name == "vmlinuz-6.10"
    command = [require_program("cpio"), "--extract", "--to-stdout", "modules/*"]
    packed = subprocess.check_output(command, input=kernel.initramfs("", ["top", "low"]))
    assert packed.split(b"\0")[:-1:2] == [b"low", b"between", b"top"]
