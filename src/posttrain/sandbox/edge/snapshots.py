"""Where snapshots are kept, and for how long."""

import asyncio
import contextlib
import json
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from posttrain.disk import sync_path
from posttrain.sandbox.edge.log import Log, Origin, Trajectory
from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.substrates.base import Instance

_ORIGINS = "origins.json"


class Snapshots:
    """A snapshot lasts until its sandbox and all that were started from it have been over for their time to live.

    It may refer to the files of the snapshot that its own sandbox was started from, so it keeps that one too.
    """

    def __init__(self, folder: Path, log: Log) -> None:
        self._folder, self._log = folder, log
        self._held: Counter[Origin] = Counter()
        folder.mkdir(exist_ok=True)

    async def take(self, instance: Instance, owner: Trajectory, position: int) -> None:
        origin = (owner.name, owner.id, position)
        path = self._path(origin)
        (path / "state").mkdir(parents=True)
        try:
            (path / _ORIGINS).write_text(json.dumps([origin, owner.origin]))
            await instance.snapshot(path / "state")
            await asyncio.to_thread(_sync_tree, path)
        except Exception:
            await asyncio.to_thread(shutil.rmtree, path)
            raise

    @contextlib.contextmanager
    def hold(self, origin: Origin | None) -> Iterator[Path | None]:
        """The folder to start from, which stays while a sandbox is started from it."""
        if origin is None:
            yield None
            return
        if not self._path(origin).exists():
            raise SandboxLost(f"the snapshot {origin[0]}@{origin[2]} has expired")
        self._held[origin] += 1
        try:
            yield self._path(origin) / "state"
        finally:
            self._held -= Counter([origin])

    def unused(self) -> list[Path]:
        """Folders to delete. They are renamed already, so that nothing more starts from them."""
        parents: dict[Origin, Origin | None] = {}
        for path in self._folder.glob("*-*"):
            with contextlib.suppress(FileNotFoundError, ValueError):  # cut short by a crash
                origin, parent = json.loads((path / _ORIGINS).read_text())
                parents[tuple(origin)] = parent and tuple(parent)
        kept: set[Path] = set()
        for origin in filter(self._is_wanted, parents):
            while origin is not None and self._path(origin) not in kept:
                kept.add(self._path(origin))
                origin = parents.get(origin)
        return [path.rename(self._folder / path.name.replace("-", ".")) for path in set(self._folder.iterdir()) - kept]

    def _is_wanted(self, origin: Origin) -> bool:
        users = filter(None, [self._log.by_id(origin[1]), *self._log.forks(origin)])
        return origin in self._held or any((user.ended or math.inf) + user.ttl > time.time() for user in users)

    def _path(self, origin: Origin) -> Path:
        return self._folder / f"{origin[1]}-{origin[2]}"


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder, folder.parent):
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            sync_path(path)
