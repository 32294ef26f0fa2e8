"""The host programs that virtual machines need."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable, SandboxError

QEMU = "qemu-system-x86_64"
PACKAGES = {QEMU: "qemu-system-x86", "qemu-img": "qemu-utils", "mke2fs": "e2fsprogs", "setpriv": "util-linux"}


def program(name: str) -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise IsolationUnavailable("virtual machines need Linux on x86-64")
    if (path := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")) is None:
        raise IsolationUnavailable(f"needs {name}: apt-get install {PACKAGES[name]}")
    return path


def run(name: str, *arguments: object, folder: Path | None = None) -> str:
    done = subprocess.run([program(name), *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SandboxError(f"{name} failed: {done.stderr.strip()}")
    return done.stdout


def qemu_command(accelerator: str, memory_mib: int, cpus: int) -> list[str]:
    """QEMU with no device but a console on stdout, so no network. It ends with its guest, and with this thread."""
    return [
        *(program("setpriv"), "--no-new-privs", "--pdeathsig", "KILL", program(QEMU)),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *(
            ("-accel", "kvm", "-cpu", "host")
            if accelerator == "kvm"
            else ("-accel", "tcg,tb-size=128", "-cpu", _EMULATED)
        ),
        *("-m", str(memory_mib), "-smp", str(cpus)),
    ]


# x86-64-v2, which current distributions and NumPy require, and a source of randomness for the boot.
_EMULATED = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand"
