"""Which node has which name. Ray chooses a new name's node, and says which nodes live."""

import asyncio
import math
import sqlite3
import time
import weakref
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from posttrain.sandbox.cluster.node import DETACHED, NodeEdge, NodeLink
from posttrain.sandbox.home import home_path, make_home
from posttrain.sandbox.sdk.link import HostLost, ask
from posttrain.sandbox.sdk.waiting import Asyncio
from posttrain.sandbox.spec import Limits
from posttrain.sandbox.wire import pack, unpack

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
                replies = await asyncio.gather(*(self._forget(each, name, request) for each in homes))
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
