import os
import shutil

import pytest

from posttrain.sandbox import doctor
from posttrain.sandbox.spec import SUBSTRATES
from tests.programs import require_program
from tests.sandbox.disks import require_machines
from tests.sandbox.layouts import require_root


@pytest.fixture(autouse=True)
def no_trial_of_kvm(monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_ACCELERATOR", "tcg")
    monkeypatch.delenv("POSTTRAIN_SANDBOX_IMAGES", raising=False)


def test_a_complete_host_runs_a_container_and_is_told_what_emulation_means(tmp_path):
    require_root()
    require_machines()
    require_program("runc")
    findings = doctor.diagnose(tmp_path)
    assert doctor.usable(findings) == list(SUBSTRATES), doctor.report(findings)
    assert all(words in doctor.report(findings) for words in ("ran Python 3.", "no security boundary", "vm: ready"))
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_a_bare_host_is_told_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("POSTTRAIN_SANDBOX_KERNEL", str(tmp_path / "kernel"))
    findings = doctor.diagnose(tmp_path / "home")
    text = doctor.report(findings)
    assert doctor.usable(findings) == []
    for package in ("busybox-static", "runc", "qemu-system-x86", "qemu-utils"):
        assert f"apt-get install {package}" in text
    assert f"dpkg -x linux-image-*.deb {tmp_path}/kernel" in text


def test_a_user_without_root_or_namespaces_still_has_virtual_machines(tmp_path, monkeypatch):
    require_machines()
    monkeypatch.setattr(doctor, "make_home", lambda home: home)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(doctor.rootless, "enter_user_namespace", lambda: None)
    findings = doctor.diagnose(tmp_path)
    assert doctor.usable(findings) == ["microvm", "vm"]
    assert "container: needs root or a user namespace" in doctor.report(findings)


def test_a_busybox_that_needs_the_hosts_libraries_is_refused(tmp_path, monkeypatch):
    shutil.copy(require_program("ls"), tmp_path / "busybox")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    missing = [one for one in doctor.diagnose(tmp_path / "home") if one.name == "busybox" and not one.ok]
    assert "statically linked" in missing[0].detail
