"""Finds a Linux kernel for guests, and packs the initramfs that boots it."""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from posttrain.sandbox.errors import IsolationUnavailable
from posttrain.sandbox.images.compression import decompressed
from posttrain.sandbox.images.host import static_busybox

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
