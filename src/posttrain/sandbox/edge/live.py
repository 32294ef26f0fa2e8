"""One live sandbox: the order of its actions, its end, and the snapshots that outlast it."""

import asyncio
import contextlib
import json
import logging
import math
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from posttrain.disk import sync_path
from posttrain.sandbox.edge.log import Log, Origin, Trajectory
from posttrain.sandbox.errors import OutcomeUnknown, SandboxError, SandboxLost, encode_error
from posttrain.sandbox.spec import Command
from posttrain.sandbox.substrates.base import Instance
from posttrain.sandbox.wire import pack, unpack

# Operations whose arguments and value are those of the instance's method of that name.
_PLAIN = {"read_file", "write_file", "open_terminal", "write_terminal", "resize_terminal", "close_terminal"}

logger = logging.getLogger(__name__)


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


class Live:
    def __init__(
        self, trajectory: Trajectory, instance: Instance, log: Log, snapshots: Snapshots, on_gone: Callable[[], object]
    ) -> None:
        self.trajectory, self.instance, self._log, self._snapshots = trajectory, instance, log, snapshots
        self._on_gone = on_gone
        self.length = 0
        self.used = time.monotonic()
        self.running: dict[int, asyncio.Future[bytes | None]] = {}  # None: it was not logged
        self.unlogged: dict[int, bytes] = {}  # outcomes on their way to the log, or kept out by a full disk
        self.ending: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()

    async def perform(self, action: bytes, who: str) -> bytes:
        """Give an action the next position and run it. A request is never cancelled, even if its client dies."""
        position = self.length
        try:
            self._log.add_intent(self.trajectory.id, position, who, action)
        except sqlite3.Error as error:
            raise SandboxError(f"nothing was run, because {self._log.path} cannot be written: {error}") from error
        self.length += 1
        return await self._settle(position, action)

    async def join(self, position: int) -> bytes | None:
        """The outcome of an action that is not in the log yet, once it is. None for any other."""
        while position in self.running:
            if outcome := await asyncio.shield(self.running[position]):
                return outcome
        return await self._settle(position, None) if position in self.unlogged else None

    def end(self, state: str, reason: str) -> asyncio.Task[None]:
        """The first end counts: a lost sandbox stays lost when it is closed."""
        if self.ending is None:
            self.trajectory.state, self.trajectory.reason, self.trajectory.ended = state, reason, time.time()
            self.ending = asyncio.create_task(self._end())
        return self.ending

    def check(self) -> None:
        """End it if it has died or expired."""
        if not self.instance.alive:
            self.end("lost", "it died")
        elif not self.running and time.monotonic() - self.used > self.trajectory.ttl:
            self.end("expired", f"it was not used for {self.trajectory.ttl:g} seconds, its time to live")

    async def _end(self) -> None:
        # A failure of one step must not keep the others from being done.
        for step in (lambda: self._log.update(self.trajectory), self.instance.destroy):
            try:
                await step()
            except Exception:
                logger.exception("while ending %r", self.trajectory.name)
        while self.running:
            await asyncio.wait(self.running.values())
        self._on_gone()

    async def _settle(self, position: int, action: bytes | None) -> bytes:
        """Run an action, unless that is done, and log its outcome."""
        joined = self.running[position] = asyncio.get_running_loop().create_future()
        logged = None
        try:
            if action is not None:
                self.unlogged[position] = await self._run(position, action)
            await self._log.add_outcome(self.trajectory.id, position, self.unlogged[position])
            logged = self.unlogged.pop(position)
            return logged
        except (sqlite3.Error, OSError) as error:
            raise SandboxError(
                f"the operation ran, but {self._log.path} cannot be written: {error}. "
                "Free some space and make the same call again to get its result."
            ) from error
        finally:
            del self.running[position]
            joined.set_result(logged)
            self.used = time.monotonic()

    async def _run(self, position: int, action: bytes) -> bytes:
        try:
            async with self._turn:
                return pack({"value": await self._dispatch(position, *unpack(action))})
        except Exception as error:
            if isinstance(error, SandboxLost) or not isinstance(error, SandboxError | ValueError | OSError):
                cause = self.trajectory.reason or str(error) or repr(error)
                error = outcome_unknown(self.trajectory.name, position, cause)
                if not self.instance.alive:
                    self.end("lost", cause)
            return pack(encode_error(error))

    async def _dispatch(self, position: int, operation: str, arguments: dict[str, Any]) -> Any:
        instance = self.instance
        if operation == "exec":
            return vars(await instance.exec(Command(**arguments)))
        if operation in _PLAIN:
            return await getattr(instance, operation)(**arguments)
        if operation in ("shell", "read_terminal"):
            return vars(await getattr(instance, operation)(**arguments))
        if operation == "call":
            args, kwargs = json.loads(arguments.pop("arguments"))
            result = await instance.call(args=args, kwargs=kwargs, **arguments)
            return vars(result) | {"value": json.dumps(result.value)}  # JSON's integers have no size limit
        if operation == "snapshot":
            await self._snapshots.take(instance, self.trajectory.id, position)
            return f"{self.trajectory.name}@{position}"
        if operation == "commit":
            await instance.commit(**arguments)
            return None
        raise ValueError(f"this edge knows no operation {operation!r}")


def outcome_unknown(name: str, position: int, cause: str | None) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"sandbox {name!r}: the outcome of the operation at position {position} is unknown, "
        f"and it will not be run again ({cause})"
    )
