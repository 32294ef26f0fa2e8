"""A machine's files: its description, its chain of disks, and what a snapshot keeps of them.

Only the top disk of a chain is ever written. Every other file is final, so snapshots and forks share it by hard link.
"""

import errno
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from posttrain.disk import sync_path
from posttrain.sandbox.substrates.mounts import copy_sparse
from posttrain.sandbox.substrates.qemu.host import run

FORMAT = 1
MEMORY = "memory"
MAX_DISKS = 256
_DESCRIPTION = "machine.json"


@dataclass(frozen=True)
class Description:
    """All that decides a machine's hardware, and what its commands take from the image."""

    substrate: str
    accelerator: str
    memory_bytes: int
    processes: int
    cpus: int
    disk_bytes: int  # as the guest sees it
    env: dict[str, str]
    workdir: str
    layers: list[str]  # microvm: digests, lowest first, then the toolkit's
    source: tuple[str, str, int, int] | None = None  # vm: the user's disk as path, format, size and time of change

    def save(self, folder: Path) -> None:
        (folder / _DESCRIPTION).write_text(json.dumps({"format": FORMAT, **asdict(self)}))

    @classmethod
    def load(cls, folder: Path, substrate: str) -> "Description":
        fields = json.loads((folder / _DESCRIPTION).read_text()) if (folder / _DESCRIPTION).exists() else {}
        if fields.get("substrate") != substrate:
            raise ValueError(f"{folder} holds no snapshot of a {substrate} sandbox")
        if (version := fields.pop("format")) != FORMAT:
            raise ValueError(f"{folder} has format {version}, and this version of posttrain reads {FORMAT}")
        return cls(**fields)


def chain(folder: Path) -> list[str]:
    """The names of a folder's copy-on-write disks, lowest first."""
    return sorted(path.name for path in folder.glob("disk-*.qcow2"))


def add_disk(folder: Path, size: int, base: tuple[str, str] | None = None) -> str:
    """A new top disk, on `base` (path and format) or on the chain. A chain's links are relative, so it can move."""
    disks = chain(folder)
    backing, backing_format = base or (disks[-1], "qcow2")
    name = f"disk-{len(disks):03}.qcow2"
    run("qemu-img", "create", "-f", "qcow2", "-u", "-b", backing, "-F", backing_format, name, size, folder=folder)
    return name


def final_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file()]


def share(files: list[Path], folder: Path) -> None:
    for path in files:
        try:
            os.link(path, folder / path.name)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EMLINK):
                raise
            copy_sparse(path, folder / path.name)


def make_durable(folder: Path) -> None:
    for path in (*folder.iterdir(), folder):
        sync_path(path)
