"""What virtual machines take from the host: QEMU's programs, a Linux kernel for guests, and KVM where it works."""

import json
import os
import platform
import re
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable, SandboxError
from posttrain.sandbox.images.archives import decompressed
from posttrain.sandbox.images.host import static_busybox

QEMU = "qemu-system-x86_64"
PACKAGES = {QEMU: "qemu-system-x86", "qemu-img": "qemu-utils", "mke2fs": "e2fsprogs", "setpriv": "util-linux"}
# x86-64-v2, which current distributions and NumPy require, and a source of randomness for the boot.
_EMULATED = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand"

MODULES = ("virtio_mmio", "virtio_blk", "virtio_console", "virtio_scsi", "sd_mod", "ext4", "erofs", "overlay")
INSTALL = (
    "apt-get download $(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ {print $2}') && "
    "mkdir -p FOLDER && dpkg -x linux-image-*.deb FOLDER"
)
_PRELUDE = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
export PATH=/bin
trap 'reboot -f' EXIT  # a panic's trace would bury the error
mkdir -p /dev /proc /sys
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*.ko; do [ ! -f $module ] || insmod $module; done
rm -rf /modules
"""

_TRIAL_FORMAT = 1
TRIAL_SECONDS = 10.0
EMULATION_WARNING = "virtual machines run without KVM, in software emulation: slow, for tests, and no security boundary"
_DEVICE = Path("/dev/kvm")
_BOOTED = "the guest has booted"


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
    mode, cpu = ("kvm", "host") if accelerator == "kvm" else ("tcg,tb-size=128", _EMULATED)
    return [
        *(program("setpriv"), "--no-new-privs", "--pdeathsig", "KILL", program(QEMU)),
        *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-accel", mode, "-cpu", cpu, "-m", str(memory_mib), "-smp", str(cpus)),
    ]


@dataclass(frozen=True)
class Kernel:
    image: Path
    modules: Mapping[str, Path | None]  # None: built in

    def initramfs(self, script: str, modules: Iterable[str] = (), files: Mapping[str, bytes] | None = None) -> bytes:
        """Runs a busybox script as the first process, once these modules are loaded."""
        code: dict[str, bytes] = {}

        def load(name: str) -> None:
            if name not in code and (path := self.modules.get(name)):
                with path.open("rb") as file:
                    content = decompressed(file).read()
                # An unpacked package has no modules.dep, so the module's own list is read.
                listed = re.search(rb"\0depends=([\w,-]*)\0", content)
                for dependency in listed[1].decode().split(",") if listed else ():
                    load(dependency.replace("-", "_"))
                code[name] = content

        # Some kernels ask for a checksum module by name only when a filesystem needs it.
        for name in ("crc32c_generic", *modules):
            load(name)
        return _cpio(
            {"init": (_PRELUDE + script).encode(), "bin/busybox": static_busybox().read_bytes(), **(files or {})}
            | {f"modules/{index:03}-{name}.ko": content for index, (name, content) in enumerate(code.items())}
        )


def find_kernel() -> Kernel:
    """From a folder with boot/vmlinuz-VERSION and lib/modules/VERSION: the chosen one, the cache or the host's root."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "posttrain/kernel"
    chosen = os.environ.get("POSTTRAIN_SANDBOX_KERNEL")
    roots = [Path(chosen).absolute()] if chosen else [cache, Path("/")]
    reasons = []
    for root in roots:
        for image in sorted(root.glob("boot/vmlinuz-*"), key=_preference, reverse=True):
            modules = _modules(root, image.name.removeprefix("vmlinuz-"))
            if not os.access(image, os.R_OK):
                reasons.append(f"{image} is not readable")
            elif missing := [name for name in MODULES if name not in modules]:
                reasons.append(f"{image} lacks {', '.join(missing)}")
            else:
                return Kernel(image, modules)
    reason = "; ".join(reasons) or f"no boot/vmlinuz-* in {' or '.join(map(str, roots))}"
    raise IsolationUnavailable(f"needs a guest kernel ({reason}): {INSTALL.replace('FOLDER', str(roots[0]))}")


def kernel_line(accelerator: str) -> str:
    line = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check tsc=reliable random.trust_cpu=on cryptomgr.notests"
    if accelerator == "kvm":
        return line
    # An emulated guest reads the host's cycle counter, and cannot measure its rate while it competes for a core.
    bogomips = float(re.findall(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[0])
    return f"{line} mitigations=off tsc_early_khz={bogomips * 500:.0f}"


def _preference(image: Path) -> tuple[bool, list[int]]:
    return "cloud" in image.name, [int(number) for number in re.findall(r"\d+", image.name)]


def _modules(root: Path, version: str) -> dict[str, Path | None]:
    found: dict[str, Path | None] = {}
    for folder in {(root / "lib/modules" / version).resolve(), (root / "usr/lib/modules" / version).resolve()}:
        found |= {path.name: path for path in folder.glob("kernel/**/*.ko*")}
        for listing in folder.glob("modules.builtin"):
            found |= {Path(line).name: None for line in listing.read_text().split()}
    return {name.split(".")[0].replace("-", "_"): path for name, path in found.items()}


def _cpio(files: Mapping[str, bytes]) -> bytes:
    """The "newc" format, with every file executable."""
    folders = sorted({str(parent) for name in files for parent in Path(name).parents} - {"."})
    entries = [(name, stat.S_IFDIR, b"") for name in folders] + [(n, stat.S_IFREG, data) for n, data in files.items()]
    archive = bytearray()
    for number, (name, kind, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")]):
        fields = (number, kind | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        for part in (f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode(), data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)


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
    """Whether a real kernel gets as far as running a program. /dev/kvm may open on a host where none ever does."""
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
    if (known.get("format"), known.get("host")) != (_TRIAL_FORMAT, host):
        known = {"format": _TRIAL_FORMAT, "host": host, "boots": boots("kvm", TRIAL_SECONDS)}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump(known, file)
        Path(file.name).replace(note)
    return known["boots"]
