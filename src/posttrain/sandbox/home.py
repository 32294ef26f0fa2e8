"""The one folder that holds a host's sandbox state, and finding or starting the one edge that serves it."""

import contextlib
import fcntl
import io
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from posttrain.sandbox.errors import SandboxError

LOCK_NAME = "edge.lock"
SOCKET_NAME = "edge.sock"
OUTPUT_NAME = "edge.out"
_PATIENCE_SECONDS = 120  # an edge that is going down holds the lock until its sandboxes are gone

# The first fork lets the client continue at once, and leaves it no child to reap.
_BOOT = """
import os, sys
if os.fork():
    os._exit(0)
sys.path.append(sys.argv[1])
from posttrain.sandbox.edge.server import main  # the sandboxes' edge
main(*sys.argv[2:])
"""

_claimed: weakref.WeakSet[io.FileIO | socket.socket] = weakref.WeakSet()


def home_path() -> Path:
    if chosen := os.environ.get("POSTTRAIN_SANDBOX_HOME"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "posttrain/sandbox"


def make_home(home: Path) -> Path:
    """Whoever can enter it can read the logs and give the edge orders, so only its owner may."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = home.stat()
    if status.st_uid != os.geteuid():
        raise SandboxError(f"{home} belongs to another user; set POSTTRAIN_SANDBOX_HOME to a folder of your own")
    if status.st_mode & 0o077:
        home.chmod(0o700)
    return home


def images_path(home: Path) -> Path:
    """Images alone may live elsewhere, such as on a network folder that all hosts share."""
    return Path(os.environ.get("POSTTRAIN_SANDBOX_IMAGES") or home / "images").absolute()


def _drop_inherited_claims() -> None:
    # A worker that another thread forks would otherwise hold the lock, and a deaf socket, after the edge has ended.
    for claimed in list(_claimed):
        claimed.close()


os.register_at_fork(after_in_child=_drop_inherited_claims)


def connect(home: Path) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    make_home(home)
    while time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with _socket_path(home) as path:
                connection.connect(path)
            return connection
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
        if claimed := claim(home):
            # The socket listens before the edge exists, so nobody has to poll for it.
            lock, listener = claimed
            with lock, listener, _socket_path(home) as path:
                connection = socket.socket(socket.AF_UNIX)
                connection.connect(path)
                _start_edge(home, lock.fileno(), listener.fileno())
            return connection
        time.sleep(0.01)
    raise SandboxError(
        f"an edge holds {home} but does not listen there. If hosts share that folder, "
        "set POSTTRAIN_SANDBOX_HOME to a local one on each."
    )


def claim(home: Path) -> tuple[io.FileIO, socket.socket] | None:
    """The lock and the listening socket of a home's one edge, or None if they are taken."""
    lock = io.FileIO(home / LOCK_NAME, "a")
    _claimed.add(lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    (home / SOCKET_NAME).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    _claimed.add(listener)
    with _socket_path(home) as path:
        listener.bind(path)
    (home / SOCKET_NAME).chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    return lock, listener


def _start_edge(home: Path, *descriptors: int) -> None:
    package_folder = Path(__file__).parents[2]
    with (home / OUTPUT_NAME).open("ab") as output:
        subprocess.run(
            [sys.executable, "-P", "-c", _BOOT, package_folder, home, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=os.environ | {"POSTTRAIN_SANDBOX_IMAGES": str(images_path(home))},  # it may have been relative
            pass_fds=descriptors,
            start_new_session=True,  # out of reach of the signals that end the trainer
        )


@contextlib.contextmanager
def _socket_path(home: Path) -> Iterator[str]:
    """A socket's path has at most 107 bytes, which a deep home folder would exceed."""
    folder = os.open(home, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)
