"""The SDK's side of a cluster."""

from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from posttrain.sandbox.cluster.directory import Directory
from posttrain.sandbox.cluster.node import DETACHED, NAMESPACE, NodeLink
from posttrain.sandbox.errors import SandboxError
from posttrain.sandbox.sdk.link import ask
from posttrain.sandbox.sdk.waiting import Blocking, Waiting, finish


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
