"""Which replica gets the next attempt, and how long to wait after a failure."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from posttrain.rollout.servers.http import Connection, ServerError

T = TypeVar("T")

_LONGEST_WAIT = 10.0  # seconds; also how long a failed replica is passed over while another is healthy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Abilities:
    context: int  # the most tokens in a prompt and its completion together
    logprobs_after_temperature: bool = True
    logprobs_after_truncation: bool = True
    needs_top_k: bool = False
    # What it was started on and with, where it says so.
    model: str | None = None
    quantization: str | None = None
    dtype: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # entries that hold, whatever its model's config.json says
    workers: int = 1  # processes that each take the weights
    takes_broadcasts: bool = False  # of weights, by NCCL


@dataclass(eq=False)
class Replica:
    connection: Connection
    abilities: Abilities | None = None  # asked for again after each failure, as the server may have been replaced
    attempts: int = 0  # under way
    failed_at: float = -math.inf
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def recently_failed(self) -> bool:
        return time.monotonic() - self.failed_at < _LONGEST_WAIT


class Replicas:
    def __init__(self, connections: Sequence[Connection], retries: int, backoff: float) -> None:
        self.all = [Replica(connection) for connection in connections]
        self._retries, self._backoff = retries, backoff
        self._jitter = random.Random()

    async def retry(self, attempt: Callable[[Replica], Awaitable[T]], progress: Callable[[], int] = int) -> T:
        """Try until an attempt succeeds. Only failures in a row with no `progress` between them count to the limit."""
        failures = 0
        while True:
            healthy = [replica for replica in self.all if not replica.recently_failed()]
            if healthy:
                replica = min(healthy, key=attrgetter("attempts"))
            else:
                replica = min(self.all, key=attrgetter("failed_at"))
            before = progress()
            try:
                return await self.use(replica, attempt)
            except ServerError as error:
                failures = failures + 1 if progress() == before else 0
                if failures > self._retries:
                    raise ServerError(f"gave up after {failures} failures in a row; the last was: {error}") from error
            if failures and all(replica.recently_failed() for replica in self.all):
                wait = min(self._backoff * 2.0 ** min(failures - 1, 32), _LONGEST_WAIT)
                await asyncio.sleep(wait * self._jitter.uniform(0.5, 1))

    async def use(self, replica: Replica, attempt: Callable[[Replica], Awaitable[T]]) -> T:
        replica.attempts += 1
        try:
            try:
                result = await attempt(replica)
            except (LookupError, TypeError, AttributeError) as error:
                raise ServerError(f"{replica.connection.url} sent an answer of another shape: {error!r}") from error
        except ServerError as error:
            if not replica.recently_failed():
                logger.warning("%s", error)
            replica.failed_at, replica.abilities = time.monotonic(), None
            raise
        finally:
            replica.attempts -= 1
        replica.failed_at = -math.inf
        return result
