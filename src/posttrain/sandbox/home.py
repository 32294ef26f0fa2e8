"""The one folder that holds a host's sandbox state."""

import os
from pathlib import Path

from posttrain.sandbox.errors import SandboxError

LOCK_NAME = "edge.lock"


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
