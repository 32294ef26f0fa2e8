"""Runs a script in a QEMU guest with cgroup v2 alone. It sees this machine's files, read-only, and has no network."""

import shlex
import shutil
import subprocess

import pytest

from posttrain.sandbox.substrates.qemu.host import find_kernel, kernel_line, qemu_command
from tests.sandbox.disks import require_machines
from tests.sandbox.edges import ROOT
from tests.sandbox.runtime import eventually

_MEMORY_MIB = 3072
# As systemd delegates a slice to a user: `delegate PID` moves a process into a scope of it.
_INIT = """
mkdir /new && mount -t virtiofs -o ro host /new
mount -t ext4 /dev/vda /new/mnt
for name in dev proc sys; do mount --move /$name /new/$name; done
mkdir -m 1777 /new/dev/shm
mount -t tmpfs run /new/run
mount -t cgroup2 cgroup /new/sys/fs/cgroup
cd /new/sys/fs/cgroup
mkdir -p system/shell user/scope
for folder in . system user; do echo +memory +cpu +pids >$folder/cgroup.subtree_control; done
chown -R 4242:4242 user
echo $$ >system/shell/cgroup.procs
cp /script /new/mnt/script
exec switch_root /new /bin/sh -c 'sh /mnt/script; busybox reboot -f'
"""
DELEGATE = "echo $$ >/sys/fs/cgroup/user/scope/cgroup.procs"


def run_in_guest(script, folder, env, seconds):
    """Returns the console's output. /mnt is an empty disk."""
    require_machines()
    if not (daemon := shutil.which("virtiofsd", path="/usr/lib/qemu:/usr/libexec")):
        pytest.skip("needs virtiofsd")
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    files = {"script": f"{exports}cd {shlex.quote(str(ROOT))}\n{script}".encode()}
    modules = ("virtio_pci", "virtio_blk", "virtiofs", "ext4", "erofs", "overlay", "loop")
    (folder / "initramfs").write_bytes((kernel := find_kernel()).initramfs(_INIT, modules, files))
    subprocess.run(["mke2fs", "-q", "-t", "ext4", folder / "disk", "4G"], check=True, capture_output=True)
    (folder / "root").mkdir()
    share = f"mount --bind -o ro / root && exec {daemon} --socket-path=socket -o source=$PWD/root,cache=always"
    with subprocess.Popen(["unshare", "-m", "sh", "-c", share], cwd=folder, stderr=subprocess.DEVNULL) as sharing:
        try:
            eventually((folder / "socket").exists)
            command = [
                *qemu_command("tcg", _MEMORY_MIB, 1),
                *("-machine", "q35,memory-backend=ram"),
                *("-object", f"memory-backend-memfd,id=ram,size={_MEMORY_MIB}M,share=on"),
                *("-chardev", "socket,id=files,path=socket", "-device", "vhost-user-fs-pci,chardev=files,tag=host"),
                *("-drive", "file=disk,format=raw,if=virtio,cache=unsafe"),
                *("-kernel", kernel.image, "-initrd", "initramfs", "-append", kernel_line("tcg")),
            ]
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
        finally:
            sharing.kill()
    return (done.stdout + done.stderr).decode(errors="replace")
