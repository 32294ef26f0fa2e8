"""What runc is given: the trusted root in which every container starts, and one container's configuration."""

import os
import py_compile
import resource
import stat
import sys
from pathlib import Path
from typing import Any

from posttrain.sandbox.guest import agent_files
from posttrain.sandbox.guest.agent import linux, root
from posttrain.sandbox.images import BUSYBOX, PYTHON, TOOLKIT
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.substrates import seccomp
from posttrain.sandbox.substrates.mounts import make_folder

SKELETON = "skeleton"  # the top layer of every image: no image can turn a mount point into a link
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_AGENT_CAPABILITIES = ("SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE", "NET_ADMIN", "SETPCAP")
_CPU_PERIOD = 100_000
_OWN_PROCESSES = 3  # the agent, and the nursery and cell of stateless calls


def mount_trusted_root(folder: Path, toolkit: Path) -> None:
    """The agent, the toolkit and a few devices, all read-only. The devices are not the host's own nodes."""
    linux.mount("root", str(folder), "tmpfs", linux.NOSUID, "mode=755")
    for name in ("/agent", "/dev/shm", "/dev/pts", "/proc", TOOLKIT, root.IMAGE, root.SCRATCH):
        make_folder(folder / name[1:])
    for name in (*root.SHARED, "/proc"):
        make_folder(folder / SKELETON / name[1:])
    make_folder(folder / SKELETON / "tmp", 0o1777)
    _write(folder / SKELETON / "etc/hosts", b"127.0.0.1 localhost sandbox\n::1 localhost\n")
    for name in ("online", "possible", "present"):
        cpus = f"sys/devices/system/cpu/{name}"
        _write(folder / cpus, Path("/", cpus).read_bytes())
    for name, numbers in _DEVICES.items():
        os.mknod(folder / "dev" / name, stat.S_IFCHR, os.makedev(*numbers))
        (folder / "dev" / name).chmod(0o666)
    for name, target in _LINKS.items():
        (folder / "dev" / name).symlink_to(target)
    for name, source in agent_files().items():
        _write(path := folder / "agent" / name, source)
        cached = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
        py_compile.compile(str(path), str(cached), doraise=True, optimize=0)
    linux.mount("", str(folder), flags=linux.REMOUNT | linux.RDONLY | linux.NOSUID)
    linux.mount(f"{toolkit}{TOOLKIT}", f"{folder}{TOOLKIT}", flags=linux.BIND)


def configuration(trusted_root: Path, image: Path, limits: Limits, calls: str | None) -> dict[str, Any]:
    """`calls` is "commands" or "python" for a stateless container, which serves nothing else."""
    # Files in memory cannot be reclaimed, so they must leave room for the agent.
    arguments = [PYTHON, "-I", "-S", "-B", "/agent/main.py", "--busybox", BUSYBOX, "--shm", limits.memory_bytes // 4]
    if calls:
        arguments += ["--calls", calls, "--scratch", min(limits.disk_bytes, limits.memory_bytes // 2)]
    capabilities = [f"CAP_{name}" for name in (*linux.COMMAND_CAPABILITIES, *_AGENT_CAPABILITIES)]
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 16)
    # Ids stay as they are, so layers need no shifting; the namespace is what voids capabilities towards the host.
    same_ids = [{"containerID": 0, "hostID": 0, "size": (1 << 32) - 1}]
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": str(trusted_root)},
        "process": {
            "args": list(map(str, arguments)),
            "cwd": "/",
            "env": ["HOME=/", *(["LD_BIND_NOW=1"] if calls == "python" else [])],  # or each fork looks symbols up
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": True,
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": files, "hard": files}],
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "nodev", "noexec"]},
            _bind(trusted_root / "dev", "/dev"),  # or runc would lend the host's nodes, which root could chmod
            _bind(image, root.IMAGE),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("user", "pid", "network", "mount", "ipc", "uts", "cgroup")],
            "uidMappings": same_ids,
            "gidMappings": same_ids,
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}],  # runc adds the usual few
                "memory": {"limit": limits.memory_bytes, **_no_swap(limits.memory_bytes)},
                "pids": {"limit": limits.processes + _OWN_PROCESSES},
                "cpu": {"quota": limits.cpus * _CPU_PERIOD, "period": _CPU_PERIOD},
            },
            "seccomp": seccomp.profile(stateless=bool(calls)),
        },
    }


def _no_swap(memory_bytes: int) -> dict[str, int]:
    """`swap` limits memory and swap together. cgroup v1 may not count swap, and runc then refuses the setting."""
    version_1 = Path("/sys/fs/cgroup/memory")
    if version_1.exists() and not (version_1 / "memory.memsw.limit_in_bytes").exists():
        return {"swappiness": 0}
    return {"swap": memory_bytes}


def _bind(source: Path, destination: str) -> dict[str, Any]:
    return {"destination": destination, "type": "bind", "source": str(source), "options": ["bind"]}


def _write(path: Path, content: bytes) -> None:
    if not path.parent.exists():
        make_folder(path.parent)
    path.write_bytes(content)
    path.chmod(0o644)
