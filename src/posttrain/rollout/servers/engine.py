"""What all server engines share: an event loop in a thread, and requests that resume wherever a server left off."""

import asyncio
import contextlib
import hashlib
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp
import numpy as np

from posttrain.rollout.engine import Tokens
from posttrain.rollout.identity import ModelIdentity
from posttrain.rollout.request import Request
from posttrain.rollout.servers.fields import ExtraFields
from posttrain.rollout.servers.http import Connection, ServerError
from posttrain.rollout.servers.replicas import Abilities, Replica, Replicas

T = TypeVar("T")
Sampled = list[tuple[int, float]]  # token ids with their log-probabilities

_STEP_WAIT = 0.05  # seconds; how long a preemption may go unnoticed while the servers are silent
_CONNECT_TIMEOUT = 10.0
_IDENTITY_TIMEOUT = 2.0
_KEEP_ALIVE = 2.0  # the servers close an idle connection after 5, and the steps of an update cannot be tried twice
_MOST_BIASES = 1024  # vLLM's limit for a request
_LOWEST_BIAS = -100.0


class Burst(NamedTuple):
    """Tokens that a server sent together."""

    tokens: Sampled
    masks: list[list[int]] | None = None  # the ids that each was drawn from
    experts: np.ndarray | None = None  # with a stream's last tokens: [all positions but the last, layers, k]


@dataclass(eq=False)
class _Job:
    request: Request
    generated: list[int]  # belongs to the loop's thread, and runs ahead of what `step` has returned
    finished: bool = False
    redraws: int = 0  # of padding ids
    task: Future[None] | None = None


class _Delivery(NamedTuple):
    job: _Job
    tokens: Sampled
    policy_version: int
    last: bool = False
    error: Exception | None = None
    support: np.ndarray | None = None
    routing: np.ndarray | None = None


def derived_seed(request: Request, offset: int) -> int:
    """A 31-bit seed for resuming at `offset`. A server that restarted the first seed would repeat its own noise."""
    return int.from_bytes(hashlib.sha256(b"%d %d" % (request.effective_seed, offset)).digest()[:4]) >> 1


class ServerEngine(ABC):
    """`urls` are the roots of servers that hold the same model.

    Only a stop id or the budget ends a request. After anything else it resumes from its last token, on any replica.
    It fails after `retries` further attempts in a row without a token; the waits start at `backoff` seconds and
    double. A server may be silent for `timeout` seconds. `max_in_flight` is the number of requests for each replica.
    `exact_logprobs=False` allows settings for which the server reports another distribution than it samples.
    `keep_support` and `keep_routing` are as in `LocalEngine`; the second needs `model`, one of the served architecture.
    `padding_ids` are the rows of the model's head that stand for no token. None of them is ever returned.
    `admit(url, abilities)` may raise ValueError to refuse a server. It is called again for one that has failed.
    """

    _default_in_flight = 256

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        api_key: str | None = None,
        policy_version: int = 0,
        max_in_flight: int | None = None,
        retries: int = 8,
        backoff: float = 0.5,
        timeout: float = 600.0,
        exact_logprobs: bool = True,
        keep_support: int | None = None,
        keep_routing: bool = False,
        model: Any = None,
        padding_ids: range = range(0),
        admit: Callable[[str, Abilities], None] = lambda url, abilities: None,
    ) -> None:
        self._urls = [url.rstrip("/") for url in ([urls] if isinstance(urls, str) else urls)]
        if not self._urls or not all(url.startswith(("http://", "https://")) for url in self._urls):
            raise ValueError(f"urls must be one or more http:// or https:// addresses, got {urls!r}")
        max_in_flight = self._default_in_flight if max_in_flight is None else max_in_flight
        if max_in_flight < 1 or retries < 0 or not 0 <= backoff < math.inf or not 0 < timeout < math.inf:
            raise ValueError("max_in_flight and timeout must be positive, and retries and backoff at least 0")
        self.policy_version = policy_version
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._max_in_flight, self._retries, self._backoff, self._timeout = max_in_flight, retries, backoff, timeout
        self._exact_logprobs, self._padding_ids, self._admit = exact_logprobs, padding_ids, admit
        self._fields = ExtraFields(keep_support, keep_routing, model)
        bias = {str(token): _LOWEST_BIAS for token in padding_ids[:_MOST_BIASES]}
        self._without_padding = {"logit_bias": bias} if bias else {}  # a sampling setting of vLLM and SGLang
        self._jobs: dict[str, _Job] = {}
        self._arrived: queue.SimpleQueue[_Delivery] = queue.SimpleQueue()
        self._held: deque[_Delivery] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._abilities: Abilities | None = None

    @abstractmethod
    async def _inspect(self, connection: Connection) -> Abilities: ...

    @abstractmethod
    def _sample(self, connection: Connection, request: Request, generated: list[int]) -> AsyncGenerator[Burst, None]:
        """The tokens after `generated`, with none left out. It may end early, or run past a stop id."""

    def abilities(self) -> Abilities:
        """What one of the replicas says of itself."""
        if self._abilities is None:
            self._start()
            self._abilities = self._wait(self._replicas.retry(self._prepare))
        return self._abilities

    def identity(self) -> ModelIdentity | None:
        """None if no server names its model at once: a finished log must answer while they are all down."""
        name = self._abilities.model if self._abilities else self._wait(self._ask_name())
        return ModelIdentity(name, self.policy_version) if name else None

    def check(self, request: Request) -> None:
        self._fields.check(request)
        self._check_against(self.abilities(), request)

    def submit(self, request: Request, generated: Sequence[int] = ()) -> None:
        job = self._jobs[request.id] = _Job(request, list(generated))
        self._launch(job)

    def step(self) -> Tokens:
        with contextlib.suppress(queue.Empty):
            if not self._held:
                self._held.append(self._arrived.get(timeout=_STEP_WAIT))
        self._held.extend(self._arrived.get() for _ in range(self._arrived.qsize()))
        request_ids: list[str] = []
        sampled: Sampled = []
        supports: list[np.ndarray] = []
        routings, version = {}, self.policy_version
        while self._held:
            job, tokens, made_by, last, error, support, routing = self._held[0]
            if sampled and (error or made_by != version):
                break
            self._held.popleft()
            if self._jobs.get(job.request.id) is not job:
                continue
            if last:
                del self._jobs[job.request.id]
            if error:
                raise error
            version = made_by
            request_ids += [job.request.id] * len(tokens)
            sampled += tokens
            if support is not None:
                supports.append(support)
            if routing is not None:
                routings[job.request.id] = {"routing": routing}
        fields = {"support": np.concatenate(supports)} if supports else {}
        token_ids, logprobs = [token for token, _ in sampled], [logprob for _, logprob in sampled]
        return Tokens(request_ids, token_ids, logprobs, version, fields, routings)

    def cancel(self, request_id: str) -> None:
        """Closing its connection makes the server drop it."""
        if (job := self._jobs.pop(request_id, None)) and job.task:
            job.task.cancel()

    def suspend(self, folder: Path) -> None:
        """The caches are the servers', so there is nothing to save."""
        for request_id in list(self._jobs):
            self.cancel(request_id)

    def restore(self, folder: Path) -> None:  # noqa: B027 (empty on purpose)
        """A server that still has the prefix cached reuses it by itself."""

    def close(self) -> None:
        self._jobs.clear()
        if self._loop is not None:
            self._wait(self._interrupt())
            self._wait(self._session.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._loop = self._abilities = None

    def _check_against(self, abilities: Abilities, request: Request) -> None:
        if len(request.prompt_ids) + request.max_new_tokens > abilities.context:
            raise ValueError(
                f"request {request.id!r} does not fit the server's context of {abilities.context} tokens: it has "
                f"{len(request.prompt_ids)} prompt tokens and up to {request.max_new_tokens} new ones"
            )
        if abilities.needs_top_k and not (request.top_k and request.temperature):
            raise ValueError(
                f"request {request.id!r}: a server that was started with --return-sampling-mask takes only requests "
                "with a top_k and a temperature above 0; start it without that flag"
            )
        if not self._exact_logprobs or not request.temperature:
            return
        for setting, is_used, is_reported in (
            ("temperature", request.temperature != 1, abilities.logprobs_after_temperature),
            ("top_k and top_p", request.truncates, abilities.logprobs_after_truncation),
        ):
            if is_used and not is_reported:
                raise ValueError(
                    f"request {request.id!r}: this server reports log-probabilities from before {setting}, which are "
                    "not those of the sample. Change the request or the server (vLLM takes --logprobs-mode "
                    "processed_logprobs), or give the engine exact_logprobs=False."
                )

    def _start(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, name="rollout-http", daemon=True)
            self._thread.start()
            self._wait(self._connect())
        return self._loop

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._start())
        try:
            return future.result()
        finally:
            future.cancel()

    def _launch(self, job: _Job) -> None:
        job.task = asyncio.run_coroutine_threadsafe(self._serve(job), self._start())

    async def _connect(self) -> None:
        timeout = aiohttp.ClientTimeout(sock_connect=min(_CONNECT_TIMEOUT, self._timeout), sock_read=self._timeout)
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout)
        self._replicas = Replicas([Connection(self._session, url) for url in self._urls], self._retries, self._backoff)
        self._admission = asyncio.Semaphore(self._max_in_flight * len(self._urls))

    async def _interrupt(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask_name(self) -> str | None:
        attempts = (self._inspect(replica.connection) for replica in self._replicas.all)
        answers = await asyncio.gather(
            *(asyncio.wait_for(attempt, _IDENTITY_TIMEOUT) for attempt in attempts), return_exceptions=True
        )
        return next((answer.model for answer in answers if isinstance(answer, Abilities)), None)

    async def _prepare(self, replica: Replica) -> Abilities:
        async with replica.preparing:
            if replica.abilities is None:
                abilities = await self._inspect(replica.connection)
                self._admit(replica.connection.url, abilities)
                replica.abilities = abilities
            return replica.abilities

    async def _serve(self, job: _Job) -> None:
        try:
            async with self._admission:
                while not job.finished:
                    await self._replicas.retry(partial(self._attempt, job), lambda: len(job.generated))
        except Exception as error:
            job.finished = True
            error.add_note(f"while sampling request {job.request.id!r}")
            self._arrived.put(_Delivery(job, [], self.policy_version, last=True, error=error))

    async def _attempt(self, job: _Job, replica: Replica) -> None:
        request, before, url = job.request, len(job.generated), replica.connection.url
        self._check_against(await self._prepare(replica), request)
        if job.redraws:  # the same seed would draw the same id again
            request = replace(request, seed=derived_seed(request, -job.redraws))
        async with contextlib.aclosing(self._sample(replica.connection, request, job.generated.copy())) as stream:
            async for burst in stream:
                if not all(type(token) is int and token >= 0 and math.isfinite(value) for token, value in burst.tokens):
                    raise ServerError(f"{url} sent a bad token or log-probability: {burst.tokens[:8]}")
                kept = self._before_padding(burst)
                self._deliver(job, kept)
                if job.finished:
                    return
                if len(kept.tokens) < len(burst.tokens):
                    job.redraws += 1
                    raise ServerError(f"{url} sampled {burst.tokens[len(kept.tokens)][0]}, a padding row of the head")
        if len(job.generated) == before:
            raise ServerError(f"{url} ended a stream without a token")

    def _before_padding(self, burst: Burst) -> Burst:
        """For the padding ids that a request has no room to rule out. Drawing again gives the right distribution."""
        padding = self._padding_ids
        if not padding:
            return burst
        tokens = list(takewhile(lambda sampled: sampled[0] not in padding, burst.tokens))
        masks = burst.masks and [[token for token in mask if token not in padding] for mask in burst.masks]
        return Burst(tokens, masks, burst.experts)

    def _deliver(self, job: _Job, burst: Burst) -> None:
        request, left = job.request, job.request.max_new_tokens - len(job.generated)
        token_ids = [token for token, _ in burst.tokens]
        ends = (count for count, token in enumerate(token_ids, 1) if token in request.stop_ids or count >= left)
        end = next(ends, None)
        token_ids = token_ids[:end]
        support = self._fields.support_field(request, token_ids, burst.masks) if self._fields.support else None
        length = len(request.prompt_ids) + len(job.generated) + len(token_ids)
        routing = self._fields.routing_field(burst.experts, length - 1) if self._fields.routing and end else None
        job.generated += token_ids
        job.finished = end is not None
        self._arrived.put(_Delivery(job, burst.tokens[:end], self.policy_version, job.finished, None, support, routing))
