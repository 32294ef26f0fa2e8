"""What runc is given: the trusted root in which every container starts, and one container's configuration."""

import errno
import os
import py_compile
import resource
import socket
import stat
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from posttrain.sandbox.guest import agent_files
from posttrain.sandbox.guest.agent import linux, root
from posttrain.sandbox.images import BUSYBOX, PYTHON, TOOLKIT
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.substrates.mounts import make_folder

SKELETON = "skeleton"  # the top layer of every image: no image can turn a mount point into a link
_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_AGENT_CAPABILITIES = ("SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE", "NET_ADMIN", "SETPCAP")
_CPU_PERIOD = 100_000
_OWN_PROCESSES = 3  # the agent, and the nursery and cell of stateless calls

# The system calls that a container may make. Any other fails as if the kernel lacked it, so programs fall back.
_ORDINARY = """
read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek sendfile splice tee copy_file_range
open openat openat2 creat close close_range dup dup2 dup3 pipe pipe2 fcntl flock ioctl readahead fadvise64
fsync fdatasync sync syncfs sync_file_range truncate ftruncate fallocate
stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
getcwd chdir fchdir mkdir mkdirat rmdir mknod mknodat link linkat symlink symlinkat unlink unlinkat
rename renameat renameat2 chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat umask
utime utimes utimensat futimesat getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr
listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr
inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall memfd_create membarrier
pkey_alloc pkey_free pkey_mprotect map_shadow_stack get_mempolicy
fork vfork execve execveat exit exit_group wait4 waitid kill tkill tgkill pidfd_open pidfd_send_signal ptrace
getpid getppid gettid getpgid getpgrp setpgid getsid setsid prctl arch_prctl seccomp
set_tid_address set_robust_list get_robust_list rseq futex futex_waitv restart_syscall
rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo
sigaltstack pause alarm getitimer setitimer timer_create timer_delete timer_settime timer_gettime timer_getoverrun
time times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep
getuid geteuid getresuid setuid setreuid setresuid setfsuid getgid getegid getresgid setgid setregid setresgid setfsgid
getgroups setgroups capget capset getrlimit setrlimit getrusage getpriority setpriority ioprio_get
sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam sched_getscheduler sched_setscheduler
sched_getattr sched_setattr sched_get_priority_min sched_get_priority_max sched_rr_get_interval
uname sysinfo getcpu getrandom
socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
"""
_QUEUES = "mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr"
_AGENT = "mount chroot setns"  # commands lack the capabilities that these need
_NETLINK, _NETLINK_ROUTE = 16, 0
_PERSONALITIES = (0, 0x40000, 0xFFFFFFFF)  # plain; without address randomisation, for debuggers; the query


def mount_trusted_root(folder: Path, toolkit: Path, is_rootless: bool) -> None:
    """The agent, the toolkit and a few devices, all read-only. Root would own the host's nodes, so it makes others."""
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
        if is_rootless:
            (folder / "dev" / name).touch()
            _bind_read_only(Path("/dev", name), folder / "dev" / name)
        else:
            os.mknod(folder / "dev" / name, stat.S_IFCHR, os.makedev(*numbers))
            (folder / "dev" / name).chmod(0o666)
    for name, target in _LINKS.items():
        (folder / "dev" / name).symlink_to(target)
    for name, source in agent_files().items():
        _write(path := folder / "agent" / name, source)
        cached = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
        py_compile.compile(str(path), str(cached), doraise=True, optimize=0)
    linux.mount("", str(folder), flags=linux.REMOUNT | linux.RDONLY | linux.NOSUID)
    _bind_read_only(toolkit / TOOLKIT[1:], folder / TOOLKIT[1:])


def _bind_read_only(source: Path, target: Path) -> None:
    """A user namespace may not drop the flags that the source has."""
    linux.mount(str(source), str(target), flags=linux.BIND)
    kept = os.statvfs(source).f_flag & (linux.NOSUID | linux.NODEV | linux.NOEXEC)
    linux.mount("", str(target), flags=linux.REMOUNT | linux.BIND | linux.RDONLY | kept)


def configuration(
    trusted_root: Path, image: Path, limits: Limits, calls: str | None, delegated: Collection[str] | None
) -> dict[str, Any]:
    """`calls` is "commands" or "python" for a stateless container, which serves nothing else.

    `delegated` is None for root, and otherwise the limits that this user's cgroups can enforce.
    """
    # Files in memory cannot be reclaimed, so they must leave room for the agent.
    arguments = [PYTHON, "-I", "-S", "-B", "/agent/main.py", "--busybox", BUSYBOX, "--shm", limits.memory_bytes // 4]
    if calls:
        arguments += ["--calls", calls, "--scratch", min(limits.disk_bytes, limits.memory_bytes // 2)]
    capabilities = [f"CAP_{name}" for name in (*linux.COMMAND_CAPABILITIES, *_AGENT_CAPABILITIES)]
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 16)
    processes, rlimits = limits.processes + _OWN_PROCESSES, {"NOFILE": files}
    resources: dict[str, Any] = {}
    if delegated is None:
        resources = {"devices": [{"allow": False, "access": "rwm"}], "pids": {"limit": processes}}  # runc adds a few
    else:  # Linux counts a user's processes in each user namespace, and exempts only the true root
        rlimits["NPROC"] = min(processes, resource.getrlimit(resource.RLIMIT_NPROC)[1] % (1 << 63))
    if delegated is None or "memory_bytes" in delegated:
        resources["memory"] = {"limit": limits.memory_bytes, **_no_swap(limits.memory_bytes)}
    if delegated is None or "cpus" in delegated:
        resources["cpu"] = {"quota": limits.cpus * _CPU_PERIOD, "period": _CPU_PERIOD}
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
            "rlimits": [{"type": f"RLIMIT_{name}", "soft": most, "hard": most} for name, most in rlimits.items()],
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "nodev", "noexec"]},
            _bind(trusted_root / "dev", "/dev"),  # or runc would lend the host's nodes, which root could chmod
            _bind(image, root.IMAGE),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("user", "pid", "network", "mount", "ipc", "uts", "cgroup")],
            "uidMappings": _same_ids("uid"),
            "gidMappings": _same_ids("gid"),
            "resources": resources,
            "seccomp": _seccomp_profile(bool(calls), delegated is not None),
        },
    }


def _same_ids(kind: str) -> list[dict[str, int]]:
    """Ids stay as they are, so layers need no shifting; the namespace is what voids capabilities towards the host."""
    ranges = (map(int, line.split()) for line in Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [{"containerID": first, "hostID": first, "size": size} for first, _, size in ranges]


def _no_swap(memory_bytes: int) -> dict[str, int]:
    """`swap` limits memory and swap together. cgroup v1 may not count swap, and runc then refuses the setting."""
    version_1 = Path("/sys/fs/cgroup/memory")
    if version_1.exists() and not (version_1 / "memory.memsw.limit_in_bytes").exists():
        return {"swappiness": 0}
    return {"swap": memory_bytes}


def _bind(source: Path, destination: str) -> dict[str, Any]:
    return {"destination": destination, "type": "bind", "source": str(source), "options": ["rbind"]}


def _write(path: Path, content: bytes) -> None:
    if not path.parent.exists():
        make_folder(path.parent)
    path.write_bytes(content)
    path.chmod(0o644)


def _seccomp_profile(stateless: bool, is_rootless: bool) -> dict[str, Any]:
    """As the OCI runtime specification has it. Only the native calling convention is allowed."""
    no_new_user = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": linux.NEWUSER, "valueTwo": 0}
    # Not AF_VSOCK above all, which no network namespace confines.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    rules = [
        # A POSIX queue would outlast a stateless call unseen.
        _allow(f"{_ORDINARY} {_AGENT} {'' if stateless else _QUEUES}"),
        _allow("clone unshare", no_new_user),  # which would hand the agent's capabilities back
        _allow("prlimit64", *[_equal(0, 0)] * is_rootless),
        *(_allow("socket", _equal(0, family)) for family in families),
        _allow("socket", _equal(0, _NETLINK), _equal(2, _NETLINK_ROUTE)),
        *(_allow("personality", _equal(0, value)) for value in _PERSONALITIES),
    ]
    if is_rootless:  # or a command could lower the agent's limits
        rules.append(_allow("prlimit64", _equal(0, 0) | {"op": "SCMP_CMP_NE"}) | {"action": "SCMP_ACT_ERRNO"})
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": rules}


def _allow(names: str, *conditions: dict[str, Any]) -> dict[str, Any]:
    return {"names": names.split(), "action": "SCMP_ACT_ALLOW", "args": conditions}


def _equal(index: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_EQ", "value": int(value)}
