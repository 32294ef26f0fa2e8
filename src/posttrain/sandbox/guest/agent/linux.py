"""System calls that Python lacks.

A Python built for old systems, as conda's is, also lacks pidfds and `os.posix_spawn(setsid=True)` on any system.
"""

# ruff: noqa: PTH123  (pathlib is slow to import)

import _signal as signal  # type: ignore[import-not-found]  # `signal` would import enum
import _socket
import ctypes
import fcntl
import os
import struct

NEWNS, NEWUTS, NEWIPC, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
NEWUSER = 0x10000000
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, NOATIME, BIND, RECURSIVE = 1, 2, 4, 8, 32, 1024, 4096, 16384
SET_DUMPABLE, CAPBSET_DROP, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 4, 24, 36, 38

# What root needs to own its files, change user and serve on a low port.
COMMAND_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
}

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # the same on x86-64 and ARM
_SPAWN_DEFAULT_SIGNALS, _SPAWN_SIGNAL_MASK, _SPAWN_SESSION = 4, 8, 128
_Opaque = ctypes.c_long * 128  # more than a signal set, or spawn's attributes or actions, take

_LIBC = ctypes.CDLL(None, use_errno=True)
_capset = _LIBC.capset
_THIS_PROCESS = struct.pack("Ii", 0x20080522, 0)  # in version 3 of the interface
_COMMAND_SETS = struct.pack("2I16x", *[sum(1 << number for number in COMMAND_CAPABILITIES.values())] * 2)


def call(name: str, *arguments: object) -> int:
    if (result := getattr(_LIBC, name)(*arguments)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def open_pidfd(pid: int) -> int:
    return call("syscall", *map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))


def kill_pidfd(pidfd: int) -> None:
    call("syscall", *map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, signal.SIGKILL, 0, 0)))


def spawn(path: str, arguments: list[str], env: dict[str, str], streams: list[int | str]) -> int:
    """In a session of its own. Its descriptors 0, 1, ... are `streams`: a descriptor to copy, or a path to open."""

    def check(error: int) -> None:
        if error:
            raise OSError(error, os.strerror(error), path)

    pid, actions = ctypes.c_int(), _Opaque()
    check(_LIBC.posix_spawn_file_actions_init(actions))
    try:
        for number, stream in enumerate(streams):
            if isinstance(stream, str):
                check(_LIBC.posix_spawn_file_actions_addopen(actions, number, os.fsencode(stream), os.O_RDWR, 0))
            else:
                check(_LIBC.posix_spawn_file_actions_adddup2(actions, stream, number))
        argv, envp = _strings(arguments), _strings([f"{name}={value}" for name, value in env.items()])
        check(_LIBC.posix_spawn(ctypes.byref(pid), os.fsencode(path), actions, _SPAWN_ATTRIBUTES, argv, envp))
    finally:
        _LIBC.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _strings(texts: list[str]) -> object:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))


def _spawn_attributes() -> object:
    attributes, signals = _Opaque(), _Opaque()
    _LIBC.posix_spawnattr_init(attributes)
    _LIBC.posix_spawnattr_setsigmask(attributes, signals)
    # The agent may be ignoring these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT, signal.SIGHUP):
        _LIBC.sigaddset(signals, number)
    _LIBC.posix_spawnattr_setsigdefault(attributes, signals)
    _LIBC.posix_spawnattr_setflags(attributes, _SPAWN_DEFAULT_SIGNALS | _SPAWN_SIGNAL_MASK | _SPAWN_SESSION)
    return attributes


_SPAWN_ATTRIBUTES = _spawn_attributes()


def prctl(option: int, value: int) -> None:
    call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def configure(path: str, value: int) -> None:
    """Sets one of the kernel's values under /proc."""
    with open(path, "wb", buffering=0) as file:
        file.write(b"%d" % value)


def write_all(fd: int, data: bytes | bytearray) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def read_exactly(fd: int, size: int) -> bytes:
    parts = []
    while size:
        if not (part := os.read(fd, size)):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def read_rest(fd: int) -> bytes:
    parts = []
    while part := os.read(fd, 1 << 16):
        parts.append(part)
    return b"".join(parts)


def kill(pid: int) -> None:
    try:
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        return


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def raise_loopback() -> None:
    set_flags, up = 0x8914, 1
    handle = _socket.socket(_socket.AF_UNIX)
    fcntl.ioctl(handle.fileno(), set_flags, struct.pack("16sH22x", b"lo", up))
    handle.close()


def bound_capabilities() -> None:
    """This process keeps its capabilities; every program that it starts has a command's at most."""
    for capability in range(int(read("/proc/sys/kernel/cap_last_cap")) + 1):
        if capability not in COMMAND_CAPABILITIES.values():
            prctl(CAPBSET_DROP, capability)
    prctl(SET_NO_NEW_PRIVS, 1)


def drop_capabilities() -> None:
    """Keep a command's only."""
    if _capset(_THIS_PROCESS, _COMMAND_SETS):
        raise OSError(ctypes.get_errno(), "capset failed")
