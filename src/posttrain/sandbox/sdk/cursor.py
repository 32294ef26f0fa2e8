"""A client's place in a trajectory, on the edge that has its name."""

import functools
import logging
import os
import secrets
import socket
import sys
from pathlib import Path
from typing import Any

from posttrain.sandbox.errors import OutcomeUnknown, SandboxError
from posttrain.sandbox.home import home_path
from posttrain.sandbox.link import Link, LocalLink, Unreachable, Waiting, ask
from posttrain.sandbox.results import result_of
from posttrain.sandbox.spec import check_seconds
from posttrain.sandbox.wire import pack_action, same_action, value_of

MAX_NAME_LENGTH = 512

logger = logging.getLogger(__name__)


class Cursor:
    """Numbers the actions of one handle. The edge runs an action only if its position is the first free one."""

    _warned = False  # once is enough, where a run resumes thousands of episodes

    def __init__(self, link: Link, name: str, trajectory: int, position: int, recorded: int) -> None:
        self.link, self.name, self.trajectory = link, name, trajectory
        self.position, self.recorded = position, recorded
        self._interrupted: bytes | None = None

    @classmethod
    async def open(
        cls,
        waiting: Waiting,
        name: str | None,
        options: dict[str, Any],
        ttl: float | None = None,
        snapshot: str | None = None,
        fast_forward: bool = True,
        edge: str | None = None,
        near: str | None = None,
    ) -> "Cursor":
        """`options` are the fields of the spec that the caller gave."""
        name = f"unnamed-{secrets.token_hex(12)}" if name is None else check_name(name)
        ttl = None if ttl is None else float(check_seconds("ttl", ttl))
        origin = None if snapshot is None else split_snapshot(snapshot)
        link = link_to(name, edge, waiting, near=origin[0] if origin else near)
        who = _who(os.getpid())
        number, length, state = await ask(link, "open", name=name, options=options, ttl=ttl, origin=origin, who=who)
        if length and fast_forward and not Cursor._warned:
            Cursor._warned = True
            logger.warning(
                f"posttrain: resuming sandbox {name!r} ({state}): the {length} operations in its log return their "
                "recorded results and do not run again. To start afresh, use a new name or sandbox.forget(name). "
                "Further resumptions are not reported."
            )
        return cls(link, name, number, 0 if fast_forward else length, length)

    async def perform(self, operation: str, **arguments: Any) -> Any:
        action = pack_action(operation, arguments)
        async with self.link.waiting.turn():
            # The edge may have an interrupted action already, so it keeps its position. Asking for it again joins it.
            if self._interrupted is not None and not same_action(self._interrupted, action):
                await self._send(self._interrupted)
            outcome = await self._send(action)
        return result_of(operation, value_of(outcome))

    async def ask(self, request: str, **fields: Any) -> Any:
        """A request that takes no position."""
        return await ask(self.link, request, name=self.name, trajectory=self.trajectory, **fields)

    async def _send(self, action: bytes) -> bytes:
        self._interrupted = action
        try:
            outcome = await self.ask("run", position=self.position, action=action, who=_who(os.getpid()))
        except Unreachable as error:
            raise OutcomeUnknown(f"sandbox {self.name!r}, position {self.position}: {error}") from error
        except SandboxError:  # refused, so the position is still free
            self._interrupted = None
            raise
        self.position, self._interrupted = self.position + 1, None
        return outcome


def check_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a sandbox's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r}")
    return name


def split_snapshot(snapshot: str) -> tuple[str, int]:
    name, _, position = snapshot.rpartition("@") if isinstance(snapshot, str) else ("", "", "")
    if not name or not position.isdecimal() or len(position) > 18:
        raise ValueError(f"a snapshot is NAME@POSITION, as snapshot() returns it, not {snapshot!r}")
    return check_name(name), int(position)


def edge_kind(edge: str | None) -> str:
    edge = edge or os.environ.get("POSTTRAIN_SANDBOX_EDGE") or "local"
    if edge not in ("local", "ray"):
        raise ValueError(f"edge must be 'local' or 'ray', not {edge!r}")
    return edge


def link_to(name: str, edge: str | None, waiting: Waiting, near: str | None = None) -> Link:
    """The edge that has a name. A new name goes to that of the name `near`, if any."""
    if edge_kind(edge) == "local":
        return LocalLink(waiting, home_path())
    from posttrain.sandbox.cluster import NameLink

    return NameLink(waiting, name, near)


@functools.cache
def _who(pid: int) -> str:
    """Who this process is, for the log."""
    program = Path(sys.argv[0]).name if sys.argv else ""
    return (
        f"{program if program.isprintable() else ascii(program)} pid {pid} uid {os.getuid()} on {socket.gethostname()}"
    )
