"""Chooses between KVM and software emulation. /dev/kvm may open on a host where no guest ever boots."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.substrates.qemu.kernel import find_kernel, kernel_line
from posttrain.sandbox.substrates.qemu.programs import QEMU, program, qemu_command

FORMAT = 1
TRIAL_SECONDS = 10.0
EMULATION_WARNING = "virtual machines run without KVM, in software emulation: slow, for tests, and no security boundary"
_DEVICE = Path("/dev/kvm")
_BOOTED = "the guest has booted"


def choose_accelerator(folder: Path, again: bool = False) -> str:
    """Returns "tcg" only if asked to. KVM's trial is remembered in `folder` until the host restarts or QEMU changes."""
    if (wanted := os.environ.get("POSTTRAIN_SANDBOX_ACCELERATOR") or "kvm") not in ("auto", "kvm", "tcg"):
        raise ValueError(f"POSTTRAIN_SANDBOX_ACCELERATOR must be auto, kvm or tcg, not {wanted!r}")
    if wanted == "tcg":
        return wanted
    if os.access(_DEVICE, os.R_OK | os.W_OK) and _remembered_trial(folder, again):
        return "kvm"
    raise IsolationUnavailable(
        f"no guest boots with {_DEVICE} here. KVM needs access to it (the group kvm), and nested virtualization in a "
        "cloud VM. POSTTRAIN_SANDBOX_ACCELERATOR=tcg asks for software emulation, which is no security boundary"
    )


def boots(accelerator: str, seconds: float) -> bool:
    """Whether a real kernel gets as far as running a program."""
    kernel = find_kernel()
    with tempfile.NamedTemporaryFile() as initramfs:
        initramfs.write(kernel.initramfs(f"echo {_BOOTED} >/dev/kmsg"))
        initramfs.flush()
        command = [*qemu_command(accelerator, 192, 1), "-machine", "microvm,rtc=on", "-kernel", str(kernel.image)]
        command += ["-initrd", initramfs.name, "-append", f"{kernel_line(accelerator)} loglevel=5"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return False
    return _BOOTED.encode() in done.stdout


def _remembered_trial(folder: Path, again: bool) -> bool:
    host = [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), Path(program(QEMU)).stat().st_mtime_ns]
    note = folder / "kvm.json"
    known = json.loads(note.read_text()) if note.exists() and not again else {}
    if (known.get("format"), known.get("host")) != (FORMAT, host):
        known = {"format": FORMAT, "host": host, "boots": boots("kvm", TRIAL_SECONDS)}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(known, file)
        Path(file.name).replace(note)
    return known["boots"]
