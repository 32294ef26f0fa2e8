"""Sandboxes that are runc containers: read-only EROFS layers under overlayfs, with a disk of their own for changes.

A container's mounts are detached from the host as soon as it runs. They go with it, even if the edge is killed, and
the next container does not have to copy them.
"""

import asyncio
import json
import os
import select
import shutil
import socket
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from posttrain.disk import sync_path
from posttrain.sandbox.errors import IsolationUnavailable, SandboxError, SandboxLost
from posttrain.sandbox.guest.agent import linux
from posttrain.sandbox.images import Image, ImageStore, Layer
from posttrain.sandbox.images.upper import Entry, upper_entries
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.substrates import bundle, mounts, rootless
from posttrain.sandbox.substrates.base import GuestInstance, Substrate
from posttrain.sandbox.substrates.mounts import copy_sparse

_DYING_SECONDS = 30
_DOCTOR = "run `posttrain sandbox doctor`"
# No journal and no spare copies: a blank disk is then a few blocks, quick to copy.
_EXT4 = "-q -m 0 -b 4096 -I 256 -i 8192 -O ^has_journal,^resize_inode,sparse_super2 -E num_backup_sb=0"
SNAPSHOT_FORMAT = 1
T = TypeVar("T")


@dataclass
class Box:
    """One container, as the host holds it."""

    folder: Path
    channel: socket.socket
    agent: int | None = None  # a pidfd
    disk: int | None = None  # the detached file system that holds its changes
    delegated: set[str] | None = None  # without root, the limits that cgroups enforce
    handles: ExitStack = field(default_factory=ExitStack)

    @property
    def disk_file(self) -> Path:
        return self.folder / "disk.img"

    @property
    def pid(self) -> int:
        return int((self.folder / "pid").read_text())

    def last_words(self) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / "log").read_bytes()[-2000:].decode(errors="replace").strip()
        return ""


class Runc:
    """Starts and removes containers. Every method blocks, and is called from threads."""

    def __init__(self, folder: Path, images: ImageStore) -> None:
        self.folder, self._images = folder.resolve(), images
        self.is_rootless, self._sharing = rootless.is_rootless(), threading.Lock()
        self.snapshot_name = "disk.tar" if self.is_rootless else "disk.img"
        self._layers: dict[str, Path] = {}
        self._root: Path | None = None

    def launch(self, image: Image, spec: Spec, calls: str | None, disk: Path | None = None) -> Box:
        """A container for stateless `calls` has no disk. Another starts with a copy of `disk`, or a blank one."""
        if os.geteuid() != 0:
            raise IsolationUnavailable(rootless.NO_NAMESPACES)
        _program("runc")
        delegated = rootless.cgroup_limits(spec) if self.is_rootless else None
        ours, theirs = socket.socketpair()
        box = Box(self.folder / "boxes" / f"posttrain-{uuid.uuid4().hex[:16]}", ours, delegated=delegated)
        try:
            with theirs:
                self._launch(box, theirs, image, spec, calls, disk)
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
        if self.is_rootless:
            with rootless.stopped(box.pid):
                yield
            return
        self._command("pause", box.folder.name)
        try:
            yield
        finally:
            self._command("resume", box.folder.name)

    def memory_bytes(self, box: Box) -> int:
        if box.delegated is not None and "memory_bytes" not in box.delegated:
            return rootless.resident_bytes(box.pid)
        cgroups = json.loads((self.folder / "state" / box.folder.name / "state.json").read_bytes())["cgroup_paths"]
        controller, name = ("memory", "memory.usage_in_bytes") if "memory" in cgroups else ("", "memory.current")
        return int(Path(cgroups[controller], name).read_text())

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
        self, box: Box, channel: socket.socket, image: Image, spec: Spec, calls: str | None, disk: Path | None
    ) -> None:
        with self._sharing:
            root = self._trusted_root()
            # A read-only overlay needs two folders, so an empty one stands in for an image with no layers.
            lowers = [*(list(map(self._mounted, image.layers)) or [root / "proc"]), root / bundle.SKELETON]
            if not (calls or self.is_rootless):
                disk = disk or self._blank_disk(spec.limits.disk_bytes)
        merged, changes = box.folder / "image", None if calls else box.folder / "disk"
        merged.mkdir(parents=True)
        with ExitStack() as attached:
            if changes is not None:
                changes.mkdir()
                if box.delegated is not None:
                    rootless.mount_disk(changes, spec, "memory_bytes" in box.delegated)
                elif disk is not None:
                    mounts.copy_sparse(disk, box.disk_file)
                    mounts.mount_disk(box.disk_file, changes)
                attached.callback(mounts.detach, changes)
                if self.is_rootless and disk is not None:
                    rootless.restore_changes(disk, changes)
                box.disk = box.handles.enter_context(mounts.opened(changes))
            mounts.mount_overlay(lowers, changes, merged, self.is_rootless)
            attached.callback(mounts.detach, merged)
            configuration = bundle.configuration(root, merged, spec.limits, calls, box.delegated)
            (box.folder / "config.json").write_text(json.dumps(configuration))
            arguments = ["run", "--detach", "--bundle", box.folder, "--pid-file", box.folder / "pid", box.folder.name]
            with (box.folder / "log").open("ab") as log:
                self._run(arguments, stdin=channel, stdout=log, stderr=log).check_returncode()
        box.agent = linux.open_pidfd(box.pid)
        box.handles.callback(os.close, box.agent)

    def _trusted_root(self) -> Path:
        if self._root is None:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            toolkit = self._mounted(self._images.toolkit())
            (root := self.folder / "shared" / f"root-{uuid.uuid4().hex[:8]}").mkdir()
            bundle.mount_trusted_root(root, toolkit, self.is_rootless)
            self._root = root
        return self._root

    def _mounted(self, layer: Layer) -> Path:
        if layer.digest not in self._layers:
            target = self.folder / "shared" / layer.digest
            shutil.rmtree(target, ignore_errors=True)  # half of it, if the disk was full
            target.mkdir(parents=True)
            (rootless.unpack_layer if self.is_rootless else mounts.mount_layer)(layer.path, target)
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
        # Rootless, runc does without the cgroups that have no limit to enforce. It would heed systemd's variables.
        mode = f"--rootless={self.is_rootless}".lower()
        command = [_program("runc"), "--root", str(self.folder / "state"), mode, *arguments]
        return subprocess.run(command, env={}, start_new_session=True, **streams)


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise IsolationUnavailable(f"containers need {name} on PATH: {_DOCTOR}")
    return path


class Container(GuestInstance):
    def __init__(self, spec: Spec, image: Image, substrate: "ContainerSubstrate", box: Box) -> None:
        super().__init__(spec)
        self.image, self._images, self._runc, self._box = image, substrate.images, substrate.runc, box
        self._host_work = asyncio.Lock()  # so that it is not removed while its disk is read

    async def snapshot(self, folder: Path) -> None:
        """Of its files. Processes, the persistent shell among them, are not saved."""

        saved = folder / self._runc.snapshot_name

        def save() -> None:
            if self._runc.is_rootless:
                return rootless.save_changes(f"/proc/{os.getpid()}/fd/{self._box.disk}", saved)
            linux.call("syncfs", self._box.disk)
            copy_sparse(self._box.disk_file, saved)

        await self._while_paused(save)
        layers = [layer.digest for layer in self.image.layers]
        image = {"name": self.image.name, "layers": layers, "env": dict(self.image.env), "workdir": self.image.workdir}
        (folder / "container.json").write_text(json.dumps({"format": SNAPSHOT_FORMAT, "image": image}))
        for path in (saved, folder / "container.json", folder):
            await asyncio.to_thread(sync_path, path)

    async def commit(self, name: str) -> Image:
        return await self._while_paused(lambda: self._images.commit(self._changes(), self.image, name))

    async def memory_bytes(self) -> int:
        self.client.check()
        return self._runc.memory_bytes(self._box)

    async def destroy(self) -> None:
        self.disconnect()
        async with self._host_work:
            await _finishing(lambda: self._runc.remove(self._box))

    def _changes(self) -> Iterator[Entry]:
        room = self.spec.limits.disk_bytes
        for info, content in upper_entries(f"/proc/self/fd/{self._box.disk}/upper"):
            if (room := room - info.size) < 0:  # a layer stores a sparse file at its full size
                raise ValueError(f"with /{info.name}, the changed files are larger than the sandbox's disk")
            if self._runc.is_rootless:
                info.pax_headers = rootless.as_root_marks(info.pax_headers)
            yield info, content

    async def _while_paused(self, work: Callable[[], T]) -> T:
        def paused() -> T:
            with self._runc.paused(self._box):
                return work()

        async with self._host_work, self.client.quiet():
            return await _finishing(paused)


class ContainerSubstrate(Substrate):
    def __init__(self, folder: Path, images: ImageStore) -> None:
        super().__init__(folder, images)
        self.runc = Runc(folder, images)

    async def start(self, spec: Spec, snapshot: Path | None = None) -> Container:
        if snapshot is None:
            return await self.launch(spec, await self.image(spec))
        image, saved = self._image_of(snapshot), snapshot / self.runc.snapshot_name
        if not saved.exists():
            raise ValueError(f"{snapshot} was taken {'with' if self.runc.is_rootless else 'without'} root")
        return await self.launch(spec, image, disk=saved)

    async def reap(self) -> None:
        await _finishing(self.runc.reap)

    async def image(self, spec: Spec) -> Image:
        return await asyncio.to_thread(self.images.get, spec.image)

    async def launch(self, spec: Spec, image: Image, calls: str | None = None, disk: Path | None = None) -> Container:
        made: list[Container] = []

        def launch() -> Box:
            box = self.runc.launch(image, spec, calls, disk)
            made.append(Container(spec, image, self, box))
            return box

        try:
            box = await _finishing(launch)
            try:
                await made[0].connect(*await asyncio.open_unix_connection(sock=box.channel), image.env, image.workdir)
            except SandboxLost as error:
                raise IsolationUnavailable(f"a container's agent did not start: {box.last_words() or error}") from None
        except BaseException:
            for container in made:
                await container.destroy()
            raise
        return made[0]

    def _image_of(self, snapshot: Path) -> Image:
        try:
            record = json.loads((snapshot / "container.json").read_bytes())
        except FileNotFoundError:
            raise ValueError(f"{snapshot} holds no snapshot of a container") from None
        if record["format"] != SNAPSHOT_FORMAT:
            raise ValueError(f"{snapshot} has format {record['format']}, and this version reads {SNAPSHOT_FORMAT}")
        return Image(**{**record["image"], "layers": tuple(map(self.images.layer, record["image"]["layers"]))})


async def _finishing(work: Callable[[], T]) -> T:
    """In a thread. A thread cannot be stopped, so a cancellation waits for it and cleans up after it."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        with suppress(Exception):
            await future
        raise
