"""The edge's answers to requests. Each request gives the same answer, and does no more, when it comes twice."""

import asyncio
import os
import shutil
import socket
import time
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from posttrain.sandbox.edge.live import Live, Snapshots, outcome_unknown
from posttrain.sandbox.edge.log import LOG_NAME, Log, Origin, Trajectory
from posttrain.sandbox.edge.resources import Admission, Substrates, bury_orphans
from posttrain.sandbox.errors import Diverged, SandboxClosed, SandboxError, SandboxLost, encode_error
from posttrain.sandbox.spec import MIB, Spec
from posttrain.sandbox.wire import brief, describe_action, pack, same_action, unpack

DEFAULT_TTL = 3600.0
_START_OVER = "To start over, use a new name, or delete the log with posttrain.sandbox.forget(name)."


class Edge:
    """The caller holds the home's lock. Call `recover` first, and `check` and `sweep` now and then."""

    def __init__(self, home: Path) -> None:
        self._log = Log(home / LOG_NAME)
        self._substrates = Substrates(home)
        self._snapshots = Snapshots(home / "snapshots", self._log)
        self._admission = Admission(
            int(os.environ.get("POSTTRAIN_SANDBOX_RESERVE_MIB", 512)) * MIB,
            float(os.environ.get("POSTTRAIN_SANDBOX_ADMIT_SECONDS", 60)),
        )
        self._name_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._sweeping = asyncio.Lock()
        self.live: dict[str, Live] = {}

    async def recover(self) -> None:
        await self._substrates.reap()
        await self._log.lose_all("its edge died")

    def check(self) -> None:
        for box in self.live.values():
            box.check()
        self._substrates.rest({box.trajectory.spec.substrate for box in self.live.values()})
        bury_orphans()

    async def sweep(self) -> None:
        async with self._sweeping:
            for path in self._snapshots.unused():
                await asyncio.to_thread(shutil.rmtree, path)

    async def end_all(self) -> None:
        await asyncio.gather(*(box.end("lost", "its edge was stopped") for box in self.live.values()))

    async def shut_down(self, replaced: bool = False) -> None:
        """No request may be under way. If another edge has `replaced` this one, what is in the home is that one's."""
        try:
            await self.end_all()
            if not replaced:
                await self._substrates.close()
                bury_orphans()
                await self.sweep()
        finally:
            self._log.close()

    async def open(
        self, name: str, options: dict[str, Any], ttl: float | None, origin: tuple[str, int] | None, who: str
    ) -> tuple[int, int, str]:
        """The trajectory's id, length and state. A sandbox that fails to start leaves no log, and its name free."""
        async with self._name_locks.setdefault(name, asyncio.Lock()):
            if (known := self._find(name)) is None:
                return (await self._create(name, options, ttl, origin, who)).id, 0, "live"
            _check_options(known, options)
            if origin is not None:
                self._check_origin(known, *origin)
            if known.state == "live":
                await self.set_ttl(name, known.id, ttl or known.ttl)
            return known.id, self._log.length(known.id), known.state

    async def run(self, name: str, trajectory: int, position: int, action: bytes, who: str) -> bytes:
        """The outcome at a position. An error raised here is a refusal, which leaves the position free."""
        known = self._get(name, trajectory)
        box = self.live.get(name)
        if box is not None and box.ending is None and position == box.length:
            return await box.perform(action, who)
        if (logged := self._log.read(known.id, position)) is None:
            raise _ended(known, position)
        if not same_action(logged.action, action):
            raise Diverged(
                f"sandbox {name!r} has {describe_action(*unpack(logged.action))} at position {position} of its log, "
                f"from {logged.who}, and now gets {describe_action(*unpack(action))}. {_START_OVER}"
            )
        if box is not None:
            box.used = time.monotonic()
            if outcome := await box.join(position):
                return outcome
        return logged.outcome or _unknown(known, position)

    async def set_ttl(self, name: str, trajectory: int, ttl: float) -> None:
        """On a sandbox that has ended it does nothing, so that a program can pass it while it is fast-forwarded."""
        if (known := self._get(name, trajectory)).state == "live":
            self.live[name].used = time.monotonic()
            if ttl != known.ttl:
                known.ttl = ttl
                await self._log.update(known)

    async def close(self, name: str, trajectory: int | None = None) -> None:
        if trajectory is None:
            trajectory = self._get(name).id
        if (box := self.live.get(name)) and box.trajectory.id == trajectory:
            box.check()
            await asyncio.shield(box.end("closed", "it was closed"))

    async def forget(self, name: str, trajectory: int | None) -> None:
        """An old handle cannot delete the log of the name's next sandbox."""
        async with self._name_locks.setdefault(name, asyncio.Lock()):
            if (known := self._find(name)) and trajectory in (None, known.id):
                await self.close(name, known.id)
                await self._log.delete(known.id)

    async def status(self, name: str, trajectory: int | None = None) -> dict[str, Any]:
        return await self._status(self._get(name, trajectory))

    async def statuses(self, prefix: str, ended: bool) -> list[dict[str, Any]]:
        self.check()
        found = {known.name: known for known in self._log.starting_with(prefix)} if ended else {}
        found |= {name: box.trajectory for name, box in self.live.items() if name.startswith(prefix)}
        return [await self._status(known) for known in found.values() if ended or known.state == "live"]

    async def entry(self, name: str, trajectory: int, position: int) -> dict[str, Any]:
        known = self._get(name, trajectory)
        if (logged := self._log.read(known.id, position)) is None:
            raise ValueError(f"the log of {name!r} has no position {position}")
        box = self.live.get(name)
        if logged.outcome is None and not (box and (position in box.running or position in box.unlogged)):
            logged.outcome = _unknown(known, position)
        return {"position": position, **vars(logged)}

    async def names(self) -> list[str]:
        return self._log.names()

    async def has(self, name: str) -> bool:
        async with self._name_locks.setdefault(name, asyncio.Lock()):
            return self._find(name) is not None

    async def room(self) -> int:
        return self._admission.room()

    def _find(self, name: str) -> Trajectory | None:
        if (box := self.live.get(name)) is not None:
            box.check()
            return box.trajectory
        known = self._log.find(name)
        if known is not None and known.state == "live":
            known.state, known.reason = "lost", "its end could not be logged"
        return known

    def _get(self, name: str, trajectory: int | None = None) -> Trajectory:
        known = self._find(name)
        if known is None and trajectory is None:
            raise ValueError(f"no sandbox is named {name!r}")
        if known is None or trajectory not in (None, known.id):
            raise SandboxClosed(f"sandbox {name!r} was forgotten, with its log, after this handle was opened")
        return known

    def _check_origin(self, known: Trajectory, parent_name: str, position: int) -> None:
        parent = self._find(parent_name)  # which may have been forgotten since, and even opened anew
        if known.origin is None or known.origin != (parent_name, parent.id if parent else known.origin[1], position):
            raise Diverged(f"sandbox {known.name!r} was not started from this {parent_name}@{position}. {_START_OVER}")

    async def _create(
        self, name: str, options: dict[str, Any], ttl: float | None, source: tuple[str, int] | None, who: str
    ) -> Trajectory:
        origin: Origin | None = None
        if source is None:
            spec = Spec.from_json(Spec().to_json() | options)
        else:
            parent = self._get(source[0])
            logged = self._log.read(parent.id, source[1])
            if not logged or logged.outcome != pack({"value": f"{parent.name}@{source[1]}"}):
                raise ValueError(f"{source[0]}@{source[1]} is not a snapshot")
            _check_options(parent, options)
            spec, origin, ttl = parent.spec, (parent.name, parent.id, source[1]), ttl or parent.ttl
        with self._snapshots.hold(origin) as folder, self._substrates.hold(spec.substrate):
            async with self._admission.admit(spec.limits.memory_bytes):
                instance = await self._substrates.start(replace(spec, waive=options.get("waive", ())), folder)
            try:
                trajectory = await self._log.begin(name, spec, origin, ttl or DEFAULT_TTL, who)
            except BaseException:
                await instance.destroy()
                raise
        self.live[name] = Live(trajectory, instance, self._log, self._snapshots, lambda: self._gone(name))
        return trajectory

    def _gone(self, name: str) -> None:
        del self.live[name]
        bury_orphans()

    async def _status(self, known: Trajectory) -> dict[str, Any]:
        memory = None
        if known.state == "live" and (box := self.live.get(known.name)):
            try:
                memory = await box.instance.memory_bytes()
            except SandboxLost:
                box.check()
        fields = vars(known) | {"spec": known.spec.to_json(), "operations": self._log.length(known.id)}
        fields["trajectory"] = fields.pop("id")
        return fields | {"memory_bytes": memory, "host": socket.gethostname()}


def _check_options(known: Trajectory, options: dict[str, Any]) -> None:
    recorded = known.spec.to_json()
    for field, value in options.items():
        if field != "waive" and value != recorded[field]:
            raise Diverged(
                f"sandbox {known.name!r} was opened with {field}={brief(recorded[field])}, "
                f"not {brief(value)}. {_START_OVER}"
            )


def _ended(known: Trajectory, position: int) -> SandboxError:
    if known.state == "live":
        return SandboxError(f"position {position} is past the end of the log of {known.name!r}")
    message = f"sandbox {known.name!r} is gone ({known.reason}), and its log ends before position {position}."
    return (SandboxClosed if known.state == "closed" else SandboxLost)(f"{message} {_START_OVER}")


def _unknown(known: Trajectory, position: int) -> bytes:
    return pack(encode_error(outcome_unknown(known.name, position, known.reason)))
