"""Engines whose servers take new weights, from a folder or as tensors, and give up their GPUs' memory in between."""

import asyncio
import os
import uuid
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from posttrain.rollout.servers.engine import ServerEngine
from posttrain.rollout.servers.http import Connection, Refused, ServerError
from posttrain.rollout.servers.replicas import Abilities, Replica

T = TypeVar("T")


class Receiver(NamedTuple):
    url: str
    workers: int
    is_new: bool  # it lacks the last update, so it may have restarted


class ReloadingEngine(ServerEngine):
    """For servers that take weight updates. No token is labelled with the wrong version."""

    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        super().__init__(urls, **options)
        self._folder: str | None = None
        self._label = uuid.uuid4().hex  # new with each update, even if its folder and version were used before
        self._has_updated = self._is_asleep = False

    @abstractmethod
    async def _load(self, connection: Connection, folder: str, label: str) -> None:
        """Load the weights, keep the old prefix cache from being used, give the server the label, and resume it."""

    @abstractmethod
    async def _loaded_label(self, connection: Connection) -> str: ...

    @abstractmethod
    async def _sleep(self, connection: Connection) -> None: ...

    @abstractmethod
    async def _make_ready(self, connection: Connection) -> None:
        """Leave it with room for weights, no request and no prefix cache."""

    @abstractmethod
    async def _begin_update(self, connection: Connection) -> None: ...

    @abstractmethod
    async def _end_update(self, connection: Connection) -> None: ...

    @abstractmethod
    async def _resume(self, connection: Connection, label: str) -> None:
        """Give it the label, and have it sample again."""

    def all_abilities(self) -> dict[str, Abilities]:
        """Of each replica that answers, by its URL."""
        self.abilities()  # it waits for the first
        return self._on_replicas(super()._prepare)

    def update_weights(self, folder: str | os.PathLike[str], version: int) -> None:
        """Make all replicas load a folder that they can read. Requests under way resume with the new weights.

        A replica that is down, or that restarts later, loads it before its next request, so the folder has to stay
        until the next update. It raises if no replica could load it.
        """
        with self._changing(version, os.path.abspath(folder)):  # noqa: PTH100 (the servers resolve links)
            self._on_replicas(self._prepare)

    def sleep(self) -> None:
        """Have the servers drop their weights and caches. They wake with the next `receiving`."""
        self._is_asleep = True
        self._on_all(self._urls, self._sleep).result()

    def receivers(self) -> list[Receiver]:
        """The replicas that answer."""
        inspect = super()._prepare

        async def ask(replica: Replica) -> Receiver:
            workers, label = (await inspect(replica)).workers, await self._loaded_label(replica.connection)
            return Receiver(replica.connection.url, workers, label != self._label)

        return list(self._on_replicas(ask).values())

    @contextmanager
    def receiving(self, version: int, urls: Collection[str]) -> Iterator[None]:
        """The block must send every tensor to each of these replicas. Requests under way resume after it.

        Any other replica, and one that restarts later, gets no request until the next update.
        """

        async def begin(connection: Connection) -> None:
            await self._make_ready(connection)
            try:
                await self._begin_update(connection)
            except (Refused, ServerError):  # a trainer that was killed may have left its update open
                with suppress(Refused, ServerError):
                    await self._end_update(connection)
                await self._begin_update(connection)

        async def end(connection: Connection) -> None:
            await self._end_update(connection)
            await self._resume(connection, self._label)

        with self._changing(version, None):
            self._on_all(urls, begin).result()
            yield
            self._on_all(urls, end).result()
            self._is_asleep = False

    def post(self, route: str, bodies: Mapping[str, Any]) -> Future[Any]:
        """Begin a call to each of these replicas, by URL. The future fails as soon as one of them does."""
        return self._on_all(bodies, lambda connection: connection.post(route, bodies[connection.url]))

    def _on_all(self, urls: Collection[str], call: Callable[[Connection], Awaitable[None]]) -> Future[Any]:
        async def call_all() -> None:
            await asyncio.gather(*(call(Connection(self._session, url)) for url in urls))

        return asyncio.run_coroutine_threadsafe(call_all(), self._start())

    @contextmanager
    def _changing(self, version: int, folder: str | None) -> Iterator[None]:
        self._wait(self._interrupt())
        self._folder, self.policy_version, self._has_updated = folder, version, True
        self._label = f"{version}-{uuid.uuid4().hex}"
        try:
            yield
        finally:
            for job in self._jobs.values():
                self._launch(job)

    def _on_replicas(self, attempt: Callable[[Replica], Awaitable[T]]) -> dict[str, T]:
        """The results by URL. Replicas that are down are left out, unless all are."""

        async def attempt_all() -> list[T | BaseException]:
            attempts = (self._replicas.use(replica, attempt) for replica in self._replicas.all)
            return await asyncio.gather(*attempts, return_exceptions=True)

        results = self._wait(attempt_all())
        errors = [result for result in results if isinstance(result, BaseException)]
        for error in errors:
            if len(errors) == len(results) or not isinstance(error, ServerError):
                raise error
        pairs = zip(self._urls, results, strict=True)
        return {url: result for url, result in pairs if not isinstance(result, BaseException)}

    async def _prepare(self, replica: Replica) -> Abilities:
        abilities, connection = await super()._prepare(replica), replica.connection
        # Asked before every attempt, because a server that restarted unseen is back on its first weights.
        if self._has_updated and await self._loaded_label(connection) != self._label:
            if self._folder is None:
                raise ServerError(f"{connection.url} lacks the latest weights, and gets none before the next update")
            async with replica.preparing:
                if await self._loaded_label(connection) != self._label:
                    await self._load(connection, self._folder, self._label)
        return abilities
