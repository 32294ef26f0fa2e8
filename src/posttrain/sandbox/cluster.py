"""Sandboxes on many hosts: the edge as a detached Ray actor on each node, and a directory of which has which name."""

import asyncio
import math
import time
from collections import Counter
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from posttrain.sandbox.edge.server import Server, Stopping
from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.home import home_path, make_home
from posttrain.sandbox.sdk.launch import claim
from posttrain.sandbox.sdk.link import HostLost, LocalLink, ask
from posttrain.sandbox.sdk.waiting import Asyncio, Blocking, Waiting, finish

NAMESPACE = "posttrain-sandbox"
RESOURCE = "sandbox"  # if any node has it, only those nodes get sandboxes
_REFRESH_SECONDS = 1.0
_ROOM_SECONDS = 5.0
# Ray may send a call again after restarting its actor, which is safe for every request.
_DETACHED: dict[str, Any] = {
    "namespace": NAMESPACE,
    "lifetime": "detached",
    "get_if_exists": True,
    "num_cpus": 0,
    "max_restarts": -1,
    "max_task_retries": 3,
    "max_concurrency": 100_000,  # a call lasts as long as its command
}


class NodeEdge:
    """It also listens on the node's socket. If a local client has started an edge there before, that one serves."""

    def __init__(self) -> None:
        self._home = make_home(home_path())
        self._server: Server | None = None

    async def answer(self, request: bytes) -> bytes:
        while True:
            if self._server is None or self._server.done.done():
                if (claimed := claim(self._home)) is None:
                    return bytes(await LocalLink(Asyncio(), self._home).exchange(request))
                self._server = Server(self._home, *claimed)
            try:
                return await self._server.answer(request)
            except Stopping:
                await asyncio.wait([self._server.done])


class Directory:
    """Gives each name one node for good. The logs on the nodes are the truth, and a restart reads them again.

    It remembers the names of a node that has died, so that their commands are not run again elsewhere.
    """

    def __init__(self) -> None:
        self._edges: dict[str, Any] = {}  # by node
        self._nodes: dict[str, str] = {}  # by name
        self._openers: Counter[str] = Counter()  # by name: the clients that have not reported a failure
        self._room: dict[str, int] = {}  # of the living nodes
        self._placed: Counter[str] = Counter()
        self._refreshed = -math.inf
        self._refreshing = asyncio.Lock()

    async def locate(self, name: str, place: bool, near: str | None) -> Any:
        await self._refresh()
        node = self._nodes.get(name) or (near and self._nodes.get(near))
        if not node:
            node = max(self._room, key=lambda each: self._room[each] / (1 + self._placed[each]))
            self._placed[node] += place
        if place:
            self._nodes[name] = node
            self._openers[name] += 1
        return self._edges[node]

    async def release(self, name: str, forgotten: bool) -> None:
        self._openers[name] -= 1
        if forgotten or self._openers[name] <= 0:
            del self._openers[name]
            self._nodes.pop(name, None)

    async def living(self) -> list[Any]:
        await self._refresh()
        return [self._edges[node] for node in self._room]

    async def _refresh(self) -> None:
        async with self._refreshing:
            if time.monotonic() - self._refreshed < _REFRESH_SECONDS:
                return
            nodes = await asyncio.to_thread(ray.nodes)
            chosen = [node for node in nodes if RESOURCE in node["Resources"]] or nodes
            living = [node["NodeID"] for node in chosen if node["Alive"]]
            if not living:
                raise SandboxError(f"no node with the resource {RESOURCE!r} is alive")
            await asyncio.gather(*(self._adopt(node) for node in living if node not in self._edges))
            self._room = dict(zip(living, await asyncio.gather(*map(self._room_of, living)), strict=True))
            self._placed.clear()
            self._refreshed = time.monotonic()

    async def _adopt(self, node: str) -> None:
        pinned = NodeAffinitySchedulingStrategy(node, soft=False)
        actor = ray.remote(NodeEdge).options(name=f"edge-{node}", scheduling_strategy=pinned, **_DETACHED)
        edge = await asyncio.to_thread(actor.remote)
        names = await ask(RayLink(Asyncio(), edge), "names")
        self._nodes |= dict.fromkeys(names, node)
        self._openers.update(names)
        self._edges[node] = edge

    async def _room_of(self, node: str) -> int:
        try:
            async with asyncio.timeout(_ROOM_SECONDS):
                return max(1, await ask(RayLink(Asyncio(), self._edges[node]), "room"))
        except (TimeoutError, SandboxError):
            return 0


class RayLink:
    def __init__(self, waiting: Waiting, edge: Any, directory: Any = None) -> None:
        self.waiting, self.edge, self._directory = waiting, edge, directory

    async def exchange(self, request: bytes) -> bytes:
        try:
            return await self.waiting.result(self.edge.answer.remote(request).future())
        except (RayActorError, ActorUnschedulableError) as error:
            raise HostLost(f"its node is gone, or cannot run the edge ({type(error).__name__})") from error

    async def release(self, name: str, forgotten: bool) -> None:
        # Unlike a request to an edge, it counts, so it must not be sent twice.
        await self.waiting.result(self._directory.release.options(max_task_retries=0).remote(name, forgotten).future())


async def ray_link(name: str, waiting: Waiting, place: bool, near: str | None) -> RayLink:
    directory = await waiting.run(_directory)
    try:
        edge = await waiting.result(directory.locate.remote(name, place, near).future())
    except RayError as error:
        raise SandboxError(f"the Ray cluster cannot find a node for {name!r}: {error}") from error
    return RayLink(waiting, edge, directory)


def all_ray_links() -> list[RayLink]:
    return [RayLink(Blocking(), edge) for edge in ray.get(_directory().living.remote())]


def stop_ray_edges() -> None:
    for link in all_ray_links():
        finish(ask(link, "stop"))
        ray.kill(link.edge)
    ray.kill(_directory())


def _directory() -> Any:
    if not ray.is_initialized():
        ray.init(address="auto", ignore_reinit_error=True)  # joins a cluster, and never starts one
    try:
        return ray.get_actor("directory", NAMESPACE)
    except ValueError:
        on_head = {"node:__internal_head__": 0.001}  # which lives as long as the cluster does
        return ray.remote(Directory).options(name="directory", resources=on_head, **_DETACHED).remote()
