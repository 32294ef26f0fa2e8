"""The system calls that a container may make. Any other fails as if the kernel lacked it, so programs fall back."""

import errno
import socket
from typing import Any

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
getgroups setgroups capget capset getrlimit setrlimit prlimit64 getrusage getpriority setpriority ioprio_get
sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam sched_getscheduler sched_setscheduler
sched_getattr sched_setattr sched_get_priority_min sched_get_priority_max sched_rr_get_interval
uname sysinfo getcpu getrandom
socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt
sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg
shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
"""
_QUEUES = "mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr"
_AGENT = "mount chroot setns"  # commands lack the capabilities that these need
_NEW_USER_NAMESPACE = 0x10000000  # which would hand those capabilities back
_NETLINK, _NETLINK_ROUTE = 16, 0
_PERSONALITIES = (0, 0x40000, 0xFFFFFFFF)  # plain; without address randomisation, for debuggers; the query


def profile(stateless: bool) -> dict[str, Any]:
    """As the OCI runtime specification has it. Only the native calling convention is allowed."""
    no_new_user = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": _NEW_USER_NAMESPACE, "valueTwo": 0}
    # Not AF_VSOCK above all, which no network namespace confines.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    rules = [
        # A POSIX queue would outlast a stateless call unseen.
        _allow(f"{_ORDINARY} {_AGENT} {'' if stateless else _QUEUES}"),
        _allow("clone unshare", no_new_user),
        *(_allow("socket", _equal(0, family)) for family in families),
        _allow("socket", _equal(0, _NETLINK), _equal(2, _NETLINK_ROUTE)),
        *(_allow("personality", _equal(0, value)) for value in _PERSONALITIES),
    ]
    return {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.ENOSYS, "syscalls": rules}


def _allow(names: str, *conditions: dict[str, Any]) -> dict[str, Any]:
    return {"names": names.split(), "action": "SCMP_ACT_ALLOW", "args": conditions}


def _equal(index: int, value: int) -> dict[str, Any]:
    return {"index": index, "op": "SCMP_CMP_EQ", "value": int(value)}
