"""A full QEMU machine that boots the user's disk image through its own boot loader and kernel, and never writes it.

The agent arrives on a second disk. The image runs HOOK at boot, either by itself or because cloud-init finds it on a
third.
"""

import json
import os
import resource
import tempfile
from pathlib import Path

from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.guest import agent_files
from posttrain.sandbox.images import BUSYBOX, TOOLKIT, Image
from posttrain.sandbox.images.host import file_entry, toolkit_entries, unpack
from posttrain.sandbox.spec import MIB, Spec
from posttrain.sandbox.substrates.qemu import state
from posttrain.sandbox.substrates.qemu.host import run
from posttrain.sandbox.substrates.qemu.machine import AGENT_FOLDER, GUEST_FUNCTIONS, RUN_AGENT, Machine
from posttrain.sandbox.substrates.qemu.state import Description
from posttrain.sandbox.substrates.qemu.substrate import QemuSubstrate

HOOK = f"mkdir -p {TOOLKIT} && mount -r LABEL=posttrain {TOOLKIT} && {TOOLKIT}/start"
_SEED = {
    "meta-data": json.dumps({"instance-id": "posttrain", "local-hostname": "sandbox"}),
    "network-config": json.dumps({"version": 1, "config": []}),
    "user-data": "#cloud-config\n" + json.dumps({"runcmd": [HOOK]}),
}
_START = f"""#!{BUSYBOX} sh
[ "$1" ] || {{ {BUSYBOX} setsid $0 detached </dev/null >/dev/console 2>&1 & exit; }}
export PATH={TOOLKIT}/bin
{GUEST_FUNCTIONS}
[ -e /proc/self ] || mount -t proc proc /proc
[ -e /sys/class ] || mount -t sysfs sys /sys
[ -e /dev/pts/ptmx ] || {{ mkdir -p /dev/pts; mount -t devpts pts /dev/pts; }}
[ -e /dev/fd ] || ln -s /proc/self/fd /dev/fd
grep -q ' /sys/fs/cgroup ' /proc/mounts || mount -t cgroup2 cgroup /sys/fs/cgroup
[ -e /sys/class/virtio-ports ] || /sbin/modprobe virtio_console
echo -1000 >/proc/self/oom_score_adj
find_port agent
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    (enter_limits /sys/fs/cgroup && exec {RUN_AGENT} $port)
else
    echo "posttrain: the limits on memory and processes need cgroup v2; boot with systemd.unified_cgroup_hierarchy=1"
fi
poweroff -f
"""


class Vm(Machine):
    BUS, SYSTEM_MIB = "pci", 256

    def hardware(self) -> list[str]:
        (self.folder / "run/seed").mkdir()
        for name, text in _SEED.items():
            (self.folder / "run/seed" / name).write_text(text)
        return [
            # A disk that cannot boot ends the machine at once. GRUB's default set-up needs a display adapter.
            *("-machine", "q35,graphics=off", "-boot", "strict=on,reboot-timeout=0", "-device", "VGA,vgamem_mb=4"),
            *("-device", "virtio-blk-pci,drive=disk,bootindex=0"),
            *("-drive", "if=none,id=tools,file=tools,format=raw,readonly=on", "-device", "virtio-blk-pci,drive=tools"),
            *("-blockdev", "driver=vvfat,node-name=seed,dir=run/seed,label=CIDATA,read-only=on"),
            *("-device", "virtio-blk-pci,drive=seed"),
        ]

    def started(self) -> None:
        """The image decides how large the disk looks, so the limit applies to the file that takes the writes."""
        assert self.process is not None
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (self.spec.limits.disk_bytes + MIB,) * 2)

    async def commit(self, name: str) -> Image:
        raise ValueError("a vm sandbox has a disk and no layers, so it cannot be committed: take a snapshot")


class VmSubstrate(QemuSubstrate):
    MACHINE = Vm
    BOOT_ADVICE = f"The image must boot by BIOS, and have cloud-init or run this as root at boot: {HOOK}\n"

    def describe(self, spec: Spec, accelerator: str) -> Description:
        if spec.image is None or not (path := Path(spec.image).resolve()).is_file():
            raise ValueError(f"a vm sandbox needs the path of a bootable disk as its image, not {spec.image!r}")
        try:
            disk = json.loads(run("qemu-img", "info", "--output=json", path))
        except SandboxError as error:
            raise ValueError(f"cannot use {path} as a disk: {error}") from error
        # A disk that names other files would show the guest whichever of the host's it names.
        names_files = "backing-filename" in disk or "data-file" in disk.get("format-specific", {}).get("data", {})
        if disk["format"] not in ("raw", "qcow2") or names_files:
            raise ValueError(f"{path} must be one raw or qcow2 file: make one with `qemu-img convert -O qcow2`")
        limits = spec.limits
        hardware = (limits.memory_bytes, limits.processes, min(limits.cpus, os.cpu_count() or 1), disk["virtual-size"])
        return Description("vm", accelerator, *hardware, {}, "/root", [], (str(path), disk["format"], *_stamp(path)))

    def build(self, description: Description, folder: Path) -> None:
        assert description.source is not None
        with tempfile.TemporaryDirectory(dir=folder) as root:
            unpack(toolkit_entries(), Path(root))
            unpack((file_entry(f"{AGENT_FOLDER}/{name}", code) for name, code in agent_files().items()), Path(root))
            unpack([file_entry(f"{TOOLKIT}/start", _START.encode(), 0o755)], Path(root))
            size = sum(path.lstat().st_size + 4096 for path in Path(root).rglob("*")) + 32 * MIB
            # ext4, which any guest kernel reads; not all have EROFS.
            options = ("-q", "-t", "ext4", "-O", "^has_journal", "-b", 4096, "-L", "posttrain")
            run("mke2fs", *options, "-d", root + TOOLKIT, folder / "tools", f"{size >> 10}k")
        state.add_disk(folder, description.disk_bytes, description.source[:2])

    def check(self, description: Description) -> None:
        assert description.source is not None
        name, _, *stamp = description.source
        if not Path(name).is_file() or _stamp(Path(name)) != tuple(stamp):
            raise ValueError(f"{name} has changed or gone since the snapshot was taken on it")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
