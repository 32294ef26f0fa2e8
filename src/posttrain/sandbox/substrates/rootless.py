"""What containers do differently without root. The edge is then root of a user namespace with at most two users.

There it can mount tmpfs and overlays, but no EROFS layer and no disk, and it has only the cgroups that it was given.
"""

import os
import pwd
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from posttrain.sandbox.errors import IsolationUnavailable, SandboxError
from posttrain.sandbox.guest.agent import linux
from posttrain.sandbox.images.erofs import OPAQUE, Reader
from posttrain.sandbox.images.upper import XATTR
from posttrain.sandbox.spec import SECOND_USER, WAIVE_VARIABLE, Spec

USER_OPAQUE = "user.overlay.opaque"
NO_NAMESPACES = (
    "without root, containers need unprivileged user namespaces, and this host allows none. An administrator can set "
    "the sysctls user.max_user_namespaces above 0 and, on Ubuntu, kernel.apparmor_restrict_unprivileged_userns to 0"
)
_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = {"memory_bytes": "memory", "cpus": "cpu"}
_MOST_ROUNDS = 100
_CHUNK = 1 << 20
_TAR = ("--xattrs", "--xattrs-include=user.*", "--sparse", "--numeric-owner", "--format=posix")


def enter_user_namespace() -> None:
    """For a process without threads. Root stays as it is, and so does a user whom the host allows no namespace."""
    if not os.geteuid():
        return
    # A child tries first. Ubuntu grants the namespace but nothing in it, and there is no way back.
    if not (child := os.fork()):
        try:
            _become_root()
            linux.mount("trial", "/proc", "tmpfs")
            os._exit(0)
        finally:
            os._exit(1)
    if not os.waitpid(child, 0)[1]:
        _become_root()


def _become_root() -> None:
    """With a second user if this one has subordinate ids. Only a process outside the namespace can map those."""
    own = {"uid": os.geteuid(), "gid": os.getegid()}
    commands = [
        f"new{kind}map {os.getpid()} 0 {number} 1 {SECOND_USER} {first} 1"
        for kind, number in own.items()
        if shutil.which(f"new{kind}map") and (first := _first_subordinate_id(kind))
    ]
    script = " && ".join(["read go", *commands]) if len(commands) == len(own) else "false"
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE) as mapper:
        linux.call("unshare", linux.NEWUSER | linux.NEWNS)
        mapper.communicate(b"\n")
    for kind, number in own.items():
        if not Path(f"/proc/self/{kind}_map").read_text():
            Path("/proc/self/setgroups").write_text("deny")
            Path(f"/proc/self/{kind}_map").write_text(f"0 {number} 1")


def _first_subordinate_id(kind: str) -> int | None:
    with suppress(OSError, KeyError):
        owners = str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name
        ranges = re.findall(r"^([^:\n]+):(\d+):", Path(f"/etc/sub{kind}").read_text(), re.MULTILINE)
        return next((int(first) for owner, first in ranges if owner in owners), None)
    return None


def is_rootless() -> bool:
    """Also for root inside a rootless Docker or Podman container."""
    return bool(os.geteuid()) or Path("/proc/self/uid_map").read_text().split() != ["0", "0", str((1 << 32) - 1)]


def cgroup_limits(spec: Spec) -> set[str]:
    """The limits that this user's cgroups can enforce. Raises if the others are not waived."""
    controllers = _delegated_controllers()
    enforced = {name for name, controller in _CONTROLLERS.items() if controller in controllers}
    if missing := [name for name in _CONTROLLERS if name not in {*enforced, *spec.waive}]:
        advice = "start the program under `systemd-run --user --scope -p Delegate=yes`"
        raise _cannot_enforce(spec, missing, "this user's cgroup lacks the controllers, or cannot be written", advice)
    return enforced


def _delegated_controllers() -> set[str]:
    """runc makes a container's cgroup beside its own in version 2, and below its own in version 1."""
    found = set()
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        folder = _CGROUPS / names / path.lstrip("/")
        if not names and folder != _CGROUPS:
            folder = folder.parent
        if os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK):
            found |= set(names.split(",") if names else (folder / "cgroup.controllers").read_text().split())
    return found


def _cannot_enforce(spec: Spec, names: list[str], cause: str, advice: str) -> IsolationUnavailable:
    return IsolationUnavailable(
        f"without root, this host cannot enforce the limit on {' and on '.join(names)}: {cause}. Either {advice}, or "
        f"run without that limit by setting {WAIVE_VARIABLE}={','.join([*spec.waive, *names])}"
    )


def mount_disk(folder: Path, spec: Spec, is_memory_limited: bool) -> None:
    """Bounds what `folder` can hold by keeping it in memory, unless that limit is waived."""
    if "disk_bytes" in spec.waive:
        return linux.mount(str(folder), str(folder), flags=linux.BIND)
    size = min(spec.limits.disk_bytes, spec.limits.memory_bytes // 2) if is_memory_limited else spec.limits.disk_bytes
    linux.mount("disk", str(folder), "tmpfs", linux.NOSUID | linux.NODEV, f"size={size},nr_inodes={size >> 12}")
    try:
        os.setxattr(folder, USER_OPAQUE, b"n")
    except OSError:
        linux.call("umount", os.fsencode(folder))
        raise _cannot_enforce(spec, ["disk_bytes"], "tmpfs has no user attributes", "use Linux 6.6 or later") from None


def unpack_layer(file: Path, target: Path) -> None:
    """All files become this user's. No entry lies below a link, since the layer is a tree of folders."""
    first_paths: dict[int, Path] = {}
    with file.open("rb") as stream:
        reader = Reader(stream)
        found = [(target, reader.root)]
        for path, inode in found:
            if stat.S_ISDIR(inode.mode):
                path.mkdir(exist_ok=path == target)
                found += [(path / os.fsdecode(name), child) for name, child in reader.children(inode).items()]
            elif stat.S_ISLNK(inode.mode):
                path.symlink_to(os.fsdecode(reader.content(inode).read(inode.size)))
            elif not stat.S_ISREG(inode.mode):  # a pipe, or the mark of a deletion
                os.mknod(path, inode.mode)
            elif inode.size and first_paths.setdefault(inode.block, path) != path:
                path.hardlink_to(first_paths[inode.block])
            else:
                with path.open("xb") as out:
                    content = reader.content(inode)
                    for offset in range(0, inode.size, _CHUNK):
                        out.write(content.read(min(_CHUNK, inode.size - offset)))
    for path, inode in reversed(found):
        if not stat.S_ISLNK(inode.mode):
            for name, value in inode.xattrs.items():
                if name == OPAQUE or name.startswith("user."):
                    os.setxattr(path, USER_OPAQUE if name == OPAQUE else name, value)
            path.chmod(stat.S_IMODE(inode.mode))
        os.utime(path, ns=(inode.mtime_ns, inode.mtime_ns), follow_symlinks=False)


def as_root_marks(headers: Mapping[str, str]) -> dict[str, str]:
    """An entry's tar headers, with the mark of an opaque folder as root's overlays write it."""
    return {XATTR + OPAQUE if name == XATTR + USER_OPAQUE else name: value for name, value in headers.items()}


def save_changes(folder: str, archive: Path) -> None:
    _tar("--create", "--file", archive, "--directory", folder, "upper")


def restore_changes(archive: Path, folder: Path) -> None:
    _tar("--extract", "--file", archive, "--directory", folder)


def _tar(*arguments: str | Path) -> None:
    command = [shutil.which("tar") or "tar", *_TAR, *arguments]
    if (done := subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env={})).returncode:
        raise SandboxError(f"tar failed: {done.stderr.decode(errors='replace').strip()}")


@contextmanager
def stopped(agent: int) -> Iterator[None]:
    """In place of a cgroup's freezer. Parents stop first and continue last, so that no shell sees a job stop."""
    seen: set[psutil.Process] = set()
    with ExitStack() as continuing:
        for _ in range(_MOST_ROUNDS):  # a process may fork as it is stopped
            if not (new := [process for process in processes(agent)[1:] if process not in seen]):
                break
            seen.update(new)
            for process in new:
                with suppress(psutil.NoSuchProcess):
                    if process.status() != psutil.STATUS_STOPPED:
                        process.suspend()
                        continuing.callback(_resume, process)
        yield


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


def processes(agent: int) -> list[psutil.Process]:
    """A container's, with each parent before its children."""
    with suppress(psutil.NoSuchProcess):
        first = psutil.Process(agent)
        return [first, *first.children(recursive=True)]
    return []


def resident_bytes(agent: int) -> int:
    total = 0
    for process in processes(agent):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
