"""QEMU's microvm board: the image's EROFS layers as read-only disks, under an overlay on a chain of qcow2 disks."""

import asyncio
import os
import tarfile
from pathlib import Path

from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.guest import agent_files
from posttrain.sandbox.images import PYTHON, TOOLKIT, Image, upper
from posttrain.sandbox.images.layers import tar_entries
from posttrain.sandbox.spec import MIB, Spec
from posttrain.sandbox.substrates.qemu import state
from posttrain.sandbox.substrates.qemu.host import MODULES, find_kernel, kernel_line, run
from posttrain.sandbox.substrates.qemu.machine import AGENT_FOLDER, GUEST_FUNCTIONS, RUN_AGENT, Machine
from posttrain.sandbox.substrates.qemu.state import Description
from posttrain.sandbox.substrates.qemu.substrate import QemuSubstrate

_EXPORT_SECONDS = 3600.0
# The agent gets a root and a PID namespace of its own. Outside them, a loop serves commits: it needs the upper
# folder and a capability, and commands have neither. $layers comes from the kernel's command line.
_INIT = f"""{GUEST_FUNCTIONS}
find_disk() {{
    until disk=$(grep -sl "^$1" /sys/block/vd*/serial) && disk=${{disk%/serial}} && disk=/dev/${{disk##*/}} &&
        [ -e $disk ]; do sleep 0.02; done
}}
mkdir -p /layers /disk /image /cgroup
cd /layers
for layer in $(seq 0 $((layers - 1))); do
    until disk=$(ls /sys/bus/scsi/devices/0:0:0:$layer/block 2>/dev/null) && mkdir -p $layer &&
        mount -t erofs -o ro /dev/$disk $layer 2>/dev/null; do sleep 0.02; done
    lower=$layer${{lower:+:$lower}}
done
ln -s /layers/$layer{TOOLKIT} {TOOLKIT}
find_disk writable
mount -t ext4 -o noatime,noinit_itable $disk /disk
mkdir /disk/upper /disk/work
mount -t overlay -o lowerdir=$lower,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=off,metacopy=off image /image

cd /image
cp -r /agent .{AGENT_FOLDER}
for place in dev proc sys; do [ -d $place ] && [ ! -L $place ] || {{ rm -f $place; mkdir $place; }}; done
mount --bind .{TOOLKIT} .{TOOLKIT}
mount -o remount,bind,ro .{TOOLKIT}
mount -t sysfs -o ro sys sys
mount -t tmpfs -o mode=755,size=64k dev dev
mkdir dev/pts dev/shm
mount -t devpts -o ptmxmode=666,mode=620,gid=5 pts dev/pts
mount -t tmpfs -o nosuid,nodev shm dev/shm
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
hostname sandbox
mount -t cgroup2 cgroup /cgroup
echo -1000 >/proc/self/oom_score_adj

find_disk export
find_port export
while :; do
    read request <&3 || {{ sleep 0.1; continue; }}
    fsfreeze --freeze /disk
    outcome=$({PYTHON} -I -S /upper.py /disk/upper $disk 2>&1 && sync $disk && echo done) || :
    fsfreeze --unfreeze /disk
    echo "$outcome" | tail -n 1 >&3
done 3<>$port &

find_port agent
cp -a $port dev/.agent
(
    enter_limits /cgroup || exit
    exec unshare -p -f sh -ec 'mount -t proc proc proc
        for place in sys sysrq-trigger; do
            [ ! -e proc/$place ] || {{ mount --bind proc/$place proc/$place; mount -o remount,bind,ro proc/$place; }}
        done
        exec chroot . {RUN_AGENT} /dev/.agent'
)
"""


class MicroVm(Machine):
    BUS, SYSTEM_MIB, PORTS = "device", 128, ("agent", "export")

    def hardware(self) -> list[str]:
        layers = self.description.layers
        self._clear_export()
        arguments = [
            *("-machine", "microvm,rtc=on", "-kernel", "kernel", "-initrd", "initramfs"),
            *("-append", f"{kernel_line(self.description.accelerator)} layers={len(layers)}"),
            *("-device", "virtio-blk-device,drive=disk,serial=writable"),
            *("-drive", "if=none,id=export,file=run/export,format=raw,cache=unsafe,werror=report"),
            *("-device", "virtio-blk-device,drive=export,serial=export"),
            # The board has room for two dozen devices, and one SCSI adapter takes every layer.
            *("-device", "virtio-scsi-device"),
        ]
        for index, digest in enumerate(layers):
            (self.folder / f"run/layer-{index}").symlink_to(self.images.layer(digest).path)
            arguments += [
                "-drive",
                f"if=none,id=layer{index},file=run/layer-{index},format=raw,readonly=on,file.locking=off",
            ]
            arguments += ["-device", f"scsi-hd,drive=layer{index},scsi-id=0,lun={index}"]
        return arguments

    async def commit(self, name: str) -> Image:
        return await asyncio.shield(self._commit(name))

    async def _commit(self, name: str) -> Image:
        """The guest writes its changes to a scratch disk as a tar archive, which is read like any stranger's."""
        machine = self.description
        parent = Image(name, tuple(map(self.images.layer, machine.layers[:-1])), machine.env, machine.workdir)

        def store() -> Image:
            with (self.folder / "run/export").open("rb") as file:
                return self.images.commit(tar_entries(file), parent, name)

        async with self.changing:
            self.client.check()
            try:
                if (outcome := await self._export()) != b"done\n":
                    raise ValueError(f"cannot commit the sandbox: {outcome.decode(errors='replace').strip()!r}")
                return await asyncio.to_thread(store)
            except tarfile.TarError as error:
                raise ValueError(f"cannot commit the sandbox: {error}") from error
            finally:
                self._clear_export()

    async def _export(self) -> bytes:
        loop, line, outcome = asyncio.get_running_loop(), self.lines["export"], b""
        try:
            async with asyncio.timeout(_EXPORT_SECONDS):
                await loop.sock_sendall(line, b"\n")
                while not outcome.endswith(b"\n"):
                    if len(outcome) > MIB or not (chunk := await loop.sock_recv(line, 4096)):
                        raise ConnectionResetError
                    outcome += chunk
        except OSError as error:
            self.disconnect()
            raise SandboxLost("the sandbox is lost: it stopped answering during a commit") from error
        return outcome

    def _clear_export(self) -> None:
        # Sparse, and larger than the disk because tar's headers take more room than inodes.
        with (self.folder / "run/export").open("wb") as file:
            file.truncate(2 * self.description.disk_bytes)


class MicroVmSubstrate(QemuSubstrate):
    MACHINE = MicroVm

    def describe(self, spec: Spec, accelerator: str) -> Description:
        image = self.images.get(spec.image)
        layers = [layer.digest for layer in (*image.layers, self.images.toolkit())]
        limits = spec.limits
        hardware = (limits.memory_bytes, limits.processes, min(limits.cpus, os.cpu_count() or 1))
        disk_bytes = limits.disk_bytes // 4096 * 4096
        return Description("microvm", accelerator, *hardware, disk_bytes, dict(image.env), image.workdir, layers)

    def build(self, description: Description, folder: Path) -> None:
        kernel = find_kernel()
        files = {f"agent/{name}": source for name, source in agent_files().items()}
        files["upper.py"] = Path(upper.__file__).read_bytes()
        (folder / "kernel").write_bytes(kernel.image.read_bytes())
        (folder / "initramfs").write_bytes(kernel.initramfs(_INIT, MODULES, files))
        options = ("-q", "-t", "ext4", "-O", "^has_journal,^resize_inode", "-m", 0, "-b", 4096, "-I", 256, "-i", 16384)
        run("mke2fs", *options, "-E", "lazy_itable_init=1", folder / "blank", f"{description.disk_bytes >> 10}k")
        state.add_disk(folder, description.disk_bytes, ("blank", "raw"))

    def check(self, description: Description) -> None:
        for digest in description.layers:
            if not self.images.layer(digest).path.exists():
                raise ValueError(f"the snapshot's layer {digest} is not in {self.images.folder}")
