"""Starts and removes containers. Everything here blocks, and is called from threads.

A container's mounts are detached from the host as soon as it runs. They go with it, even if the edge is killed, and
the next container does not have to copy them.
"""

import json
import os
import select
import shutil
import socket
import subprocess
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from posttrain.sandbox.errors import IsolationUnavailable, SandboxError
from posttrain.sandbox.guest.agent import linux
from posttrain.sandbox.images import Image, ImageStore, Layer
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.substrates import bundle, mounts

_DYING_SECONDS = 30
_DOCTOR = "run `posttrain sandbox doctor`"
# No journal and no spare copies: a blank disk is then a few blocks, quick to copy.
_EXT4 = "-q -m 0 -b 4096 -I 256 -i 8192 -O ^has_journal,^resize_inode,sparse_super2 -E num_backup_sb=0"


@dataclass
class Box:
    """One container, as the host holds it."""

    folder: Path
    channel: socket.socket
    agent: int | None = None  # a pidfd
    disk: int | None = None  # the detached file system that holds its changes
    handles: ExitStack = field(default_factory=ExitStack)

    @property
    def disk_file(self) -> Path:
        return self.folder / "disk.img"

    def last_words(self) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / "log").read_bytes()[-2000:].decode(errors="replace").strip()
        return ""


class Runc:
    def __init__(self, folder: Path, images: ImageStore) -> None:
        self.folder, self._images = folder.resolve(), images
        self._sharing = threading.Lock()
        self._layers: dict[str, Path] = {}
        self._root: Path | None = None

    def launch(self, image: Image, limits: Limits, calls: str | None, disk: Path | None = None) -> Box:
        """A container for stateless `calls` has no disk. Another starts with a copy of `disk`, or a blank one."""
        if os.geteuid() != 0:
            raise IsolationUnavailable(f"containers need root, to mount layers and set limits: {_DOCTOR}")
        _program("runc")
        ours, theirs = socket.socketpair()
        box = Box(self.folder / "boxes" / f"posttrain-{uuid.uuid4().hex[:16]}", ours)
        try:
            with theirs:
                self._launch(box, theirs, image, limits, calls, disk)
        except BaseException as error:
            words = box.last_words()
            ours.close()
            self.remove(box)
            if isinstance(error, OSError | subprocess.CalledProcessError):
                raise IsolationUnavailable(f"could not start a container ({words or error}): {_DOCTOR}") from error
            raise
        return box

    def remove(self, box: Box) -> None:
        if box.agent is not None:  # runc would kill it too, but sleeps between its checks
            with suppress(ProcessLookupError):
                linux.kill_pidfd(box.agent)
            watch = select.poll()
            watch.register(box.agent)
            watch.poll(_DYING_SECONDS * 1000)
        if (self.folder / "state" / box.folder.name).exists():
            self._command("delete", "--force", box.folder.name)
        box.agent = box.disk = None
        box.handles.close()
        if box.folder.exists():
            shutil.rmtree(box.folder)

    @contextmanager
    def paused(self, box: Box) -> Iterator[None]:
        self._command("pause", box.folder.name)
        try:
            yield
        finally:
            self._command("resume", box.folder.name)

    def memory_file(self, box: Box) -> Path:
        cgroups = json.loads((self.folder / "state" / box.folder.name / "state.json").read_bytes())["cgroup_paths"]
        return (
            Path(cgroups["memory"], "memory.usage_in_bytes")
            if "memory" in cgroups
            else Path(cgroups[""], "memory.current")
        )

    def reap(self) -> None:
        if not self.folder.exists():
            return
        for state in self.folder.glob("state/*"):
            self._command("delete", "--force", state.name)
        mounts.detach_under(self.folder)
        self._layers, self._root = {}, None
        for name in ("boxes", "state", "shared"):
            if (self.folder / name).exists():
                shutil.rmtree(self.folder / name)

    def _launch(
        self, box: Box, channel: socket.socket, image: Image, limits: Limits, calls: str | None, disk: Path | None
    ) -> None:
        with self._sharing:
            root = self._trusted_root()
            # A read-only overlay needs two folders, so an empty one stands in for an image with no layers.
            lowers = [*(list(map(self._mounted, image.layers)) or [root / "proc"]), root / bundle.SKELETON]
            if not calls:
                disk = disk or self._blank_disk(limits.disk_bytes)
        merged, changes = box.folder / "image", None if disk is None else box.folder / "disk"
        merged.mkdir(parents=True)
        with ExitStack() as attached:
            if disk is not None and changes is not None:
                changes.mkdir()
                mounts.copy_sparse(disk, box.disk_file)
                mounts.mount_disk(box.disk_file, changes)
                attached.callback(mounts.detach, changes)
                box.disk = box.handles.enter_context(mounts.opened(changes))
            mounts.mount_overlay(lowers, changes, merged)
            attached.callback(mounts.detach, merged)
            (box.folder / "config.json").write_text(json.dumps(bundle.configuration(root, merged, limits, calls)))
            arguments = ["run", "--detach", "--bundle", box.folder, "--pid-file", box.folder / "pid", box.folder.name]
            with (box.folder / "log").open("ab") as log:
                self._run(arguments, stdin=channel, stdout=log, stderr=log).check_returncode()
        box.agent = linux.open_pidfd(int((box.folder / "pid").read_text()))
        box.handles.callback(os.close, box.agent)

    def _trusted_root(self) -> Path:
        if self._root is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            toolkit = self._mounted(self._images.toolkit())
            (root := self.folder / "shared" / f"root-{uuid.uuid4().hex[:8]}").mkdir()
            bundle.mount_trusted_root(root, toolkit)
            self._root = root
        return self._root

    def _mounted(self, layer: Layer) -> Path:
        if layer.digest not in self._layers:
            (target := self.folder / "shared" / layer.digest).mkdir(parents=True, exist_ok=True)
            mounts.mount_layer(layer.path, target)
            self._layers[layer.digest] = target
        return self._layers[layer.digest]

    def _blank_disk(self, size: int) -> Path:
        if not (path := self.folder / "shared" / f"blank-{size}.img").exists():
            with (unfinished := path.with_suffix(".new")).open("wb") as file:
                file.truncate(size)
            subprocess.run([_program("mkfs.ext4"), "-F", *_EXT4.split(), unfinished], check=True, capture_output=True)
            unfinished.rename(path)
        return path

    def _command(self, *arguments: str) -> None:
        done = self._run(list(arguments), stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise SandboxError(f"runc {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")

    def _run(self, arguments: list[Any], **streams: Any) -> subprocess.CompletedProcess[Any]:
        # Rootless, runc would ignore limits that it cannot set. It also heeds systemd's variables.
        command = [_program("runc"), "--root", str(self.folder / "state"), "--rootless=false", *arguments]
        return subprocess.run(command, env={}, start_new_session=True, **streams)


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise IsolationUnavailable(f"containers need {name} on PATH: {_DOCTOR}")
    return path
