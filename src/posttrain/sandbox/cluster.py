"""Sandboxes on many hosts: the edge as a detached Ray actor on each node, and a directory of which has which name.

Ray chooses a new name's node, and says which nodes live.
"""

import asyncio
import contextlib
import math
import os
import secrets
import sqlite3
import time
import weakref
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from posttrain.disk import sync_path
from posttrain.sandbox.edge.server import Server, Stopping
from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.home import claim, home_path, make_home
from posttrain.sandbox.link import Asyncio, Blocking, HostLost, LocalLink, Waiting, ask, finish
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.wire import pack, unpack

NAMESPACE = "posttrain-sandbox"
# Ray may send a call again after restarting its actor, which is safe for every request.
DETACHED: dict[str, Any] = {
    "namespace": NAMESPACE,
    "lifetime": "detached",
    "get_if_exists": True,
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": 3,
    "max_concurrency": 100_000,  # a call lasts as long as its command
}
FORMAT_VERSION = 1
RESOURCE = "sandbox"  # if any node has it, only those nodes get sandboxes
_REFRESH_SECONDS = 1.0
_PLACE_SECONDS = 60.0
_SCHEMA = f"""
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, home TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS forgotten (home TEXT NOT NULL, name TEXT NOT NULL);  -- while their node was away
PRAGMA user_version = {FORMAT_VERSION};
"""


class NodeEdge:
    """It also listens on the node's socket. If a local client has started an edge there before, that one serves.

    Without root, a local edge always does: an actor has threads, so it cannot enter a user namespace.
    """

    def __init__(self) -> None:
        self._home = home_path()
        self._server: Server | None = None

    async def home_id(self) -> str:
        """It stays with the logs, whereas a node has a new id each time it joins."""
        link = make_home(self._home) / "id"
        with contextlib.suppress(FileExistsError):
            link.symlink_to(secrets.token_hex(16))  # unlike a file, it is never seen half written
        sync_path(self._home)
        return str(link.readlink())

    async def answer(self, request: bytes) -> bytes:
        while True:
            if self._server is None or self._server.done.done():
                if os.geteuid() or (claimed := claim(make_home(self._home))) is None:
                    return bytes(await LocalLink(Asyncio(), self._home).exchange(request))
                self._server = Server(self._home, *claimed)
            server = self._server
            with contextlib.suppress(Stopping):
                return await server.answer(request)
            await asyncio.wait([server.done])


class NodeLink:
    def __init__(self, waiting: Waiting, edge: Any) -> None:
        self.waiting, self.edge = waiting, edge

    async def exchange(self, request: bytes, naming: bool = False) -> bytes:
        try:
            return await self.waiting.result(self.edge.answer.remote(request).future())
        except (RayActorError, ActorUnschedulableError) as error:
            raise HostLost(f"its node is gone, or cannot run the edge ({type(error).__name__})") from error


@ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
def _next_node() -> str:
    return ray.get_runtime_context().get_node_id()


class Directory:
    """A name's node is on the head's disk before its sandbox starts, so that no failure lets it start on another."""

    def __init__(self) -> None:
        path = make_home(home_path()) / "directory.sqlite"
        self._database = sqlite3.connect(path, check_same_thread=False)  # Ray runs the methods in another thread
        if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) not in (0, FORMAT_VERSION):
            raise ValueError(f"{path} has format version {version}, and this posttrain reads {FORMAT_VERSION}")
        self._database.executescript(_SCHEMA)
        self._nodes: dict[str, tuple[str, NodeLink]] = {}  # by node: its home's id and its edge
        self._links: dict[str, NodeLink] = {}  # by home, of the living nodes
        self._resources: dict[str, float] = {}
        self._refreshed = -math.inf
        self._refreshing, self._placing = asyncio.Lock(), asyncio.Lock()
        self._name_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def locate(self, name: str) -> Any:
        """The name's edge. Any edge can say that a name is unknown."""
        await self._refresh()
        return self._link(self._home_of(name) or next(iter(self._links))).edge

    async def relay(self, name: str, near: str | None, request: bytes) -> tuple[Any, bytes]:
        """The edge, and its reply to "open" or "forget". These pass through here, one at a time for each name."""
        async with self._name_locks.setdefault(name, asyncio.Lock()):
            await self._refresh()
            home = self._home_of(name)
            if unpack(request)[1] == "forget":
                homes = [home] if home else self._links  # a node's local client may have opened it
                replies = await asyncio.gather(*(self._forget(home, name, request) for home in homes))
                return None, next((reply for reply in replies if "error" in unpack(reply)), replies[0])
            if home is None:
                home = (near and self._home_of(near)) or await self._place()
                await self._delete_forgotten(home, self._link(home))
                with self._database:
                    self._database.execute("INSERT OR REPLACE INTO names VALUES (?, ?)", (name, home))
            link = self._link(home)
            reply = await link.exchange(request)
            if "error" in unpack(reply):  # another try may find a node with room
                await self._free_if_absent(name, link)
            return link.edge, reply

    async def living(self) -> list[Any]:
        await self._refresh()
        return [link.edge for link in self._links.values()]

    def _home_of(self, name: str) -> str | None:
        row = self._database.execute("SELECT home FROM names WHERE name = ?", (name,)).fetchone()
        return row and row[0]

    def _link(self, home: str) -> NodeLink:
        if home not in self._links:
            raise HostLost("the node that has this name's log is gone; bring it back, or forget the name")
        return self._links[home]

    async def _place(self) -> str:
        """The next node that Ray offers whose edge has room. If none has, the sandbox waits on the last."""
        async with self._placing, asyncio.timeout(_PLACE_SECONDS):  # at the same time, each would need a worker
            for _ in range(len(self._links)):
                node = await _next_node.options(resources=self._resources).remote()
                await self._refresh(now=node not in self._nodes)
                home, link = self._nodes[node]
                if await ask(link, "room") >= Limits().memory_bytes:
                    break
        return home

    async def _forget(self, home: str, name: str, request: bytes) -> bytes:
        try:
            reply = await (link := self._link(home)).exchange(request)
            await self._free_if_absent(name, link)
            return reply
        except HostLost:
            with self._database:
                self._database.execute("INSERT INTO forgotten VALUES (?, ?)", (home, name))
                self._database.execute("DELETE FROM names WHERE name = ?", (name,))
            return pack({"value": None})

    async def _free_if_absent(self, name: str, link: NodeLink) -> None:
        if not await ask(link, "has", name=name):
            with self._database:
                self._database.execute("DELETE FROM names WHERE name = ?", (name,))

    async def _delete_forgotten(self, home: str, link: NodeLink) -> None:
        for (name,) in self._database.execute("SELECT name FROM forgotten WHERE home = ?", (home,)).fetchall():
            if self._home_of(name) != home:  # or another call has deleted it meanwhile, and the name has a new log
                await ask(link, "forget", name=name, trajectory=None)
            with self._database:
                self._database.execute("DELETE FROM forgotten WHERE home = ? AND name = ?", (home, name))

    async def _refresh(self, now: bool = False) -> None:
        async with self._refreshing:
            if not now and time.monotonic() - self._refreshed < _REFRESH_SECONDS:
                return
            nodes = await asyncio.to_thread(ray.nodes)
            marked = [node for node in nodes if RESOURCE in node["Resources"]]
            living = [node["NodeID"] for node in marked or nodes if node["Alive"]]
            if not living:
                raise HostLost(f"no node with the resource {RESOURCE!r} is alive")
            await asyncio.gather(*(self._adopt(node) for node in living if node not in self._nodes))
            self._links = dict(self._nodes[node] for node in living)
            self._resources = {RESOURCE: 0.001} if marked else {}
            self._refreshed = time.monotonic()

    async def _adopt(self, node: str) -> None:
        pinned = NodeAffinitySchedulingStrategy(node, soft=False)
        actor = ray.remote(NodeEdge).options(name=f"edge-{node}", scheduling_strategy=pinned, **DETACHED)
        link = NodeLink(Asyncio(), await asyncio.to_thread(actor.remote))
        home = await link.edge.home_id.remote()
        await self._delete_forgotten(home, link)
        rows = [(name, home) for name in await ask(link, "names")]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO names VALUES (?, ?)", rows)
        self._nodes[node] = (home, link)


class NameLink:
    """To the node that has a name. Once that is known, operations go straight to it."""

    def __init__(self, waiting: Waiting, name: str, near: str | None) -> None:
        self.waiting, self._name, self._near = waiting, name, near
        self._edge: Any = None

    async def exchange(self, request: bytes, naming: bool) -> bytes:
        if naming:
            edge, reply = await _ask_directory(self.waiting, "relay", self._name, self._near, request)
            self._edge = self._edge or edge
            return reply
        self._edge = self._edge or await _ask_directory(self.waiting, "locate", self._name)
        return await NodeLink(self.waiting, self._edge).exchange(request)


def all_ray_links() -> list[NodeLink]:
    return [NodeLink(Blocking(), edge) for edge in finish(_ask_directory(Blocking(), "living"))]


def stop_ray_edges() -> None:
    for link in all_ray_links():
        finish(ask(link, "stop"))
        ray.kill(link.edge)
    ray.kill(_directory())


async def _ask_directory(waiting: Waiting, method: str, *arguments: Any) -> Any:
    directory = await waiting.run(_directory)
    try:
        return await waiting.result(getattr(directory, method).remote(*arguments).future())
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, SandboxError):
            raise error.cause from None
        raise SandboxError(f"the Ray cluster cannot find the sandboxes' nodes: {error}") from error


def _directory() -> Any:
    if not ray.is_initialized():
        ray.init(address="auto", ignore_reinit_error=True)  # joins a cluster, and never starts one
    try:
        return ray.get_actor("directory", NAMESPACE)
    except ValueError:
        on_head = {"node:__internal_head__": 0.001}  # which lives as long as the cluster does
        return ray.remote(Directory).options(name="directory", resources=on_head, **DETACHED).remote()
