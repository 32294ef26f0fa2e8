"""Where snapshots are kept, and for how long."""

import asyncio
import contextlib
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from posttrain.disk import sync_path
from posttrain.sandbox.edge.log import Log, Origin
from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.substrates.base import Instance


class Snapshots:
    """A snapshot lasts until its sandbox, and all that were started from it, have been over for their time to live.

    So a program that is killed between closing a sandbox and starting a fork of it can still be resumed.
    """

    def __init__(self, folder: Path, log: Log) -> None:
        self._folder, self._log = folder, log
        self._held: Counter[Path] = Counter()
        folder.mkdir(exist_ok=True)

    async def take(self, instance: Instance, trajectory: int, position: int) -> None:
        path = self._path(trajectory, position)
        path.mkdir()
        try:
            await instance.snapshot(path)
        except Exception:
            await asyncio.to_thread(shutil.rmtree, path)
            raise
        await asyncio.to_thread(sync_path, self._folder)

    @contextlib.contextmanager
    def hold(self, origin: Origin | None) -> Iterator[Path | None]:
        """The folder to start from, which stays while a sandbox is started from it."""
        if origin is None:
            yield None
            return
        if not (path := self._path(*origin[1:])).exists():
            raise SandboxLost(f"the snapshot {origin[0]}@{origin[2]} has expired")
        self._held[path] += 1
        try:
            yield path
        finally:
            self._held -= Counter([path])

    def unused(self) -> list[Path]:
        """Folders to delete. They are renamed already, so that nothing more starts from them."""
        return [path.rename(path.with_suffix(".gone")) for path in list(self._folder.glob("*")) if self._is_over(path)]

    def _is_over(self, path: Path) -> bool:
        trajectory, position = map(int, path.stem.split("-"))
        if path in self._held:
            return False
        if path.suffix or (owner := self._log.by_id(trajectory)) is None:
            return True
        users = [owner, *self._log.forks((owner.name, trajectory, position))]
        return all((user.ended or math.inf) + user.ttl < time.time() for user in users)

    def _path(self, trajectory: int, position: int) -> Path:
        return self._folder / f"{trajectory}-{position}"
