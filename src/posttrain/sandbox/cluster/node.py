"""The edge as a Ray actor, and the link to it."""

import asyncio
import contextlib
import secrets
from typing import Any

from ray.exceptions import ActorUnschedulableError, RayActorError

from posttrain.disk import sync_path
from posttrain.sandbox.edge.server import Server, Stopping
from posttrain.sandbox.home import home_path, make_home
from posttrain.sandbox.sdk.launch import claim
from posttrain.sandbox.sdk.link import HostLost, LocalLink
from posttrain.sandbox.sdk.waiting import Asyncio, Waiting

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


class NodeEdge:
    """It also listens on the node's socket. If a local client has started an edge there before, that one serves."""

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
                if (claimed := claim(make_home(self._home))) is None:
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
