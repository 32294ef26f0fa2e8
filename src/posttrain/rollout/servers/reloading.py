"""Weight updates for servers that can reload, such that no token is labelled with the wrong version."""

import asyncio
import os
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from posttrain.rollout.servers.engine import ServerEngine
from posttrain.rollout.servers.http import Connection, ServerError
from posttrain.rollout.servers.replicas import Abilities, Replica


class ReloadingEngine(ServerEngine):
    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        super().__init__(urls, **options)
        self._folder: str | None = None
        self._label = uuid.uuid4().hex  # new with each update, even if its folder and version were used before

    @abstractmethod
    async def _load(self, connection: Connection, folder: str, label: str) -> None:
        """Load the weights, keep the old prefix cache from being used, and give the server the label."""

    @abstractmethod
    async def _loaded_label(self, connection: Connection) -> str: ...

    def update_weights(self, folder: str | os.PathLike[str], version: int) -> None:
        """Make all replicas load a folder that they can read. Requests under way go on with the new weights.

        A replica that is down, or that restarts later, loads it before its next request, so the folder has to stay
        until the next update. It raises if no replica could load it.
        """
        self._wait(self._interrupt())
        self._folder, self.policy_version = os.path.abspath(folder), version  # noqa: PTH100 (the servers resolve links)
        self._label = f"{version}-{uuid.uuid4().hex}"
        try:
            self._wait(self._prepare_all())
        finally:
            for job in self._jobs.values():
                self._launch(job)

    async def _prepare_all(self) -> None:
        attempts = [self._replicas.use(replica, self._prepare) for replica in self._replicas.all]
        errors = [
            each for each in await asyncio.gather(*attempts, return_exceptions=True) if isinstance(each, Exception)
        ]
        for error in errors:
            if len(errors) == len(attempts) or not isinstance(error, ServerError):
                raise error

    async def _prepare(self, replica: Replica) -> Abilities:
        abilities = await super()._prepare(replica)
        # Asked before every attempt, because a server that restarted unseen is back on its first weights.
        if self._folder is not None and await self._loaded_label(replica.connection) != self._label:
            async with replica.preparing:
                if await self._loaded_label(replica.connection) != self._label:
                    await self._load(replica.connection, self._folder, self._label)
        return abilities
