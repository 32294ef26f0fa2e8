"""Runs a user's tools and environment for one episode. Each call is logged, and none is ever made twice."""

import ast
import asyncio
import inspect
import json
import math
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from typing import Any

from posttrain.agents.episode import AgentConfig, ToolFailed
from posttrain.agents.tools import Environment, Function
from posttrain.chat.messages import is_data, text_of
from posttrain.columns import Row, TableRow
from posttrain.rewards.calling import Failure, failure
from posttrain.rollout import RolloutClient

_FORMAT = 1
_LARGEST_STATE = 1 << 18  # characters; it is logged again whenever it changes
_GONE = "its environment was lost with the process that ran it, and its attributes were not plain data to be logged"


class _Thread:
    """Runs calls in turn, until it is dropped. Unlike an executor's, it does not keep a process from ending."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._serve, args=(self._calls,), name="tool", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    async def run(self, call: Callable[[], Any], timeout: float) -> Any:
        """The value of a sync or async call, or a Failure for what it raised. Raises TimeoutError if it is late."""
        future: Future[Any] = Future()
        self._calls.put((future, call))
        async with asyncio.timeout(timeout):
            try:
                value = await asyncio.wrap_future(future)
                return await value if inspect.isawaitable(value) else value
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from error
                return failure(error)

    @staticmethod
    def _serve(calls: "SimpleQueue[Any]") -> None:
        for future, call in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except (Exception, SystemExit) as error:
                    future.set_result(failure(error))


class _Live:
    """An environment's instance, with the one thread that calls it."""

    def __init__(self) -> None:
        self.thread, self.calls = _Thread(), 0  # how many of its episode's calls it has seen
        self.instance: Any = None


class _Lost:
    """Stands for the instance of an episode that ended in another process, and fails the rewards that look at it."""

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("__") else ToolFailed)(_GONE)


_paused: dict[str, _Live] = {}  # by the episode's name


def forget_environment(name: str) -> None:
    _paused.pop(name, None)


class Session:
    """`name` is unique to the episode and its token log, and `notes` are that log's.

    A call has two notes: its name and arguments, before it runs, and then its outcome with the environment's state.
    """

    def __init__(
        self,
        task_id: str,
        name: str,
        environment: Environment | None,
        client: RolloutClient,
        notes: Mapping[str, str],
        config: AgentConfig,
    ) -> None:
        self._task_id, self._name, self._environment = task_id, name, environment
        self._client, self._notes, self._config = client, notes, config
        self._live, self._calls = _paused.pop(name, None), 0
        self._state: str | None = None  # as last logged; None if it cannot be

    def keep(self) -> None:
        """The instance stays in this process for the episode to resume."""
        if self._live:
            _paused[self._name] = self._live

    async def reset(self, row: Row) -> str:
        """The environment's first observation."""

        async def run() -> str:
            live = self._live = await self._new_instance()
            observation = await self._method(live, "reset", _reset_arguments(live.instance, row))
            return "" if observation is None else _text(observation)

        return await self._logged("reset", {}, run) if self._environment else ""

    async def call(self, tool: Function, arguments: Mapping[str, Any], shorten: Callable[[str], str]) -> str:
        """What the tool raises is its result, as in TRL."""
        timeout = self._config.command_timeout

        async def run() -> str:
            live = await self._instance() if tool.is_method else None
            function = getattr(live.instance, tool.name) if live else tool.run
            try:
                value = await (live.thread if live else _Thread()).run(partial(function, **arguments), timeout)
            except TimeoutError:
                if live:  # it may still be changing the instance
                    raise ToolFailed(f"the environment's {tool.name} took over {timeout:g} seconds") from None
                value = Failure(f"no result within {timeout:g} seconds")
            return shorten(f"Error: {value.reason}" if isinstance(value, Failure) else _text(value))

        return await self._logged(tool.name, arguments, run)

    async def finish(self) -> tuple[Any, float | None]:
        """The instance, and its reward if it has one."""

        async def run() -> float:
            value = await self._method(await self._instance(), "get_reward", {})
            if not hasattr(value, "__float__") or not math.isfinite(value):
                raise ToolFailed(f"the environment's get_reward returned {value!r:.80}, not a finite number")
            return float(value)

        if self._environment is None:
            return None, None
        reward = await self._logged("get_reward", {}, run) if self._environment.has_reward else None
        try:
            return (await self._instance()).instance, reward
        except ToolFailed:
            return _Lost(), reward

    async def _logged(self, name: str, arguments: Mapping[str, Any], run: Callable[[], Awaitable[Any]]) -> Any:
        id, call = f"{self._task_id}/call-{self._calls}", {"name": name, "arguments": deepcopy(arguments)}
        if (begun := self._read(id)) is None:
            running = asyncio.ensure_future(self._run(id, call, run))
            try:
                outcome = await asyncio.shield(running)
            except asyncio.CancelledError:  # a call that has begun is seen through, or its episode would be lost
                await asyncio.wait([running])
                raise
        elif begun != call:
            raise ValueError(f"the token log has {id!r} as a call of {begun['name']} that differs from this one")
        elif (outcome := self._read(f"{id}/outcome")) is None:
            raise ToolFailed(f"the process ended during a call of {name}, which is not made again")
        self._calls, self._state = self._calls + 1, outcome.get("state", self._state)
        if "error" in outcome:
            raise ToolFailed(outcome["error"])
        return outcome["result"]

    async def _run(self, id: str, call: Mapping[str, Any], run: Callable[[], Awaitable[Any]]) -> Any:
        await self._write(id, call)
        try:
            outcome = {"result": await run()}
            if (live := self._live) and live.calls == self._calls:
                live.calls += 1
                state = await self._in_time(live, "__getstate__", partial(_state_of, live.instance))
                state = None if isinstance(state, Failure) else state
                outcome |= {} if state == self._state else {"state": state}
        except ToolFailed as error:
            outcome = {"error": str(error)}
        except Exception as error:  # such as a value that cannot be written as text
            outcome = {"error": f"the call of {call['name']} failed: {failure(error).reason}"}
        await self._write(f"{id}/outcome", outcome)
        return outcome

    def _read(self, id: str) -> Any:
        if id not in self._notes:
            return None
        note = json.loads(self._notes[id])
        if (version := note.pop("format")) != _FORMAT:
            raise ValueError(f"the token log has {id!r} in format {version}, and this release reads {_FORMAT}")
        return note

    async def _write(self, id: str, note: Mapping[str, Any]) -> None:
        await self._client.anote(id, json.dumps({"format": _FORMAT, **note}))

    async def _instance(self) -> _Live:
        """As the calls so far have left it."""
        if self._live and self._live.calls == self._calls:
            return self._live
        if self._state is None:
            raise ToolFailed(_GONE)
        live = await self._new_instance()
        await self._required(live, "__setstate__", partial(_restore, live.instance, self._state))
        self._live = live
        return live

    async def _new_instance(self) -> _Live:
        assert self._environment
        live = _Live()
        live.instance, live.calls = await self._required(live, "factory", self._environment.factory), self._calls
        return live

    async def _method(self, live: _Live, name: str, arguments: Mapping[str, Any]) -> Any:
        return await self._required(live, name, partial(getattr(live.instance, name), **arguments))

    async def _required(self, live: _Live, name: str, call: Callable[[], Any]) -> Any:
        if isinstance(value := await self._in_time(live, name, call), Failure):
            raise ToolFailed(f"the environment's {name} raised {value.reason}")
        return value

    async def _in_time(self, live: _Live, name: str, call: Callable[[], Any]) -> Any:
        try:
            return await live.thread.run(call, self._config.setup_timeout)
        except TimeoutError:
            raise ToolFailed(f"the environment's {name} took over {self._config.setup_timeout:g} seconds") from None


def _text(value: Any) -> str:
    """TRL's tools may also return a list of content parts."""
    text = text_of({"content": value}) if isinstance(value, list) and not is_data(value) else str(value)
    return text.encode(errors="replace").decode()


def _reset_arguments(instance: Any, row: Row) -> dict[str, Any]:
    """The row's columns as the data set has them, as far as `reset` takes them. A group shares its row."""
    columns = {**row, **row.original} if isinstance(row, TableRow) else row
    parameters = inspect.signature(instance.reset).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: deepcopy(value) for name, value in columns.items() if takes_all or name in parameters}


def _state_of(instance: Any) -> str | None:
    """A Python literal from which `_restore` makes an equal instance, if there is one."""
    state = instance.__getstate__()
    can_be_set = hasattr(instance, "__setstate__") or isinstance(state, dict | None)
    return text if can_be_set and _is_plain(state, set()) and len(text := repr(state)) <= _LARGEST_STATE else None


def _is_plain(value: Any, seen: set[int]) -> bool:
    """A list, dict or set that occurs twice is not, since a literal would make two of it."""
    if type(value) not in (dict, list, set, tuple):
        return type(value) in (str, int, bool, bytes, type(None)) or (type(value) is float and math.isfinite(value))
    if not isinstance(value, tuple):
        if id(value) in seen:
            return False
        seen.add(id(value))
    return all(_is_plain(item, seen) for item in (value.items() if isinstance(value, dict) else value))


def _restore(instance: Any, text: str) -> None:
    state = ast.literal_eval(text)
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    elif state:
        vars(instance).update(state)
