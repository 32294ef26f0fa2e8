"""The agent that runs inside every sandbox (agent/), and the host's side of the conversation with it.

To put the agent in a machine, copy `agent_files()` into a read-only folder and run, as root:

    TOOLKIT_PYTHON -I -S -B FOLDER/main.py --port /dev/vport0p1 --busybox TOOLKIT_BUSYBOX

It needs /proc, /dev and /dev/pts mounted, and a Python with ctypes, select, struct, fcntl, termios, resource, _socket
and json. It need not be PID 1. It raises the loopback interface itself, and outlives a disconnection of the port. On
the host, subclass `GuestInstance` and await `connect(reader, writer, env, workdir)` with the image's env and workdir:
that also serves a machine restored from a snapshot, whose clock it sets. Save a machine's memory only inside
`async with instance.client.quiet():`, so that no frame is half sent.
"""

from pathlib import Path


def agent_files() -> dict[str, bytes]:
    """The agent's source, by file name."""
    return {path.name: path.read_bytes() for path in sorted((Path(__file__).parent / "agent").glob("*.py"))}
