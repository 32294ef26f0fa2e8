"""The agent loop. It keeps no state of its own: run again, it is fast-forwarded by the token and trajectory logs."""

import asyncio
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from posttrain.agents.episode import AgentConfig, Episode, FinishReason, Task
from posttrain.agents.tools import DEFAULT_TOOLS, Tool, tool_schemas
from posttrain.chat import ChatFormat
from posttrain.chat.controls import END_THINK, thinks
from posttrain.rewards.shortening import shorten
from posttrain.rewards.workspace import Workspace, collect_changes, record_files
from posttrain.rollout import Request, Rollout, RolloutClient, WalDamaged, read_wal
from posttrain.rollout.wal.log import LOG_NAME
from posttrain.sandbox import AsyncSandbox, Diverged, IsolationUnavailable, SandboxError, forget

_SUFFIX = "/sandbox"


def run_agents(
    client: RolloutClient,
    chat: ChatFormat,
    tasks: Sequence[Task],
    config: AgentConfig | None = None,
    tools: Sequence[Tool] = DEFAULT_TOOLS,
    *,
    pause_at: Mapping[str, int] | None = None,
    on_end: Callable[[Episode], None] | None = None,
) -> list[Episode]:
    """The episodes in task order. They run concurrently and share the engine's batches.

    If it raises, as it does when the client is preempted, open sandboxes stay for their `ttl`: call it again to resume.
    The same holds for an episode that has sampled as many tokens as `pause_at` gives its task's id. `on_end` gets each
    episode as soon as it has ended.
    """
    loop = asyncio.new_event_loop()
    running = loop.create_task(arun_agents(client, chat, tasks, config, tools, pause_at=pause_at, on_end=on_end))
    # In a thread, since a notebook has a loop already, and a SIGTERM handler waits for the engine.
    with ThreadPoolExecutor(1, "agents") as thread:
        try:
            return thread.submit(loop.run_until_complete, running).result()
        finally:
            loop.call_soon_threadsafe(running.cancel)
            thread.submit(loop.run_until_complete, loop.shutdown_asyncgens())
            thread.submit(loop.close)


async def arun_agents(
    client: RolloutClient,
    chat: ChatFormat,
    tasks: Sequence[Task],
    config: AgentConfig | None = None,
    tools: Sequence[Tool] = DEFAULT_TOOLS,
    *,
    pause_at: Mapping[str, int] | None = None,
    on_end: Callable[[Episode], None] | None = None,
) -> list[Episode]:
    """`run_agents` for asyncio."""
    config, by_name = config or AgentConfig(), {tool.name: tool for tool in tools}
    if not tools or len(by_name) < len(tools):
        raise ValueError("an agent needs at least one tool, and each tool its own name")
    if len({task.id for task in tasks}) < len(tasks):
        raise ValueError("each task needs its own id")
    chat.tool_results([{"role": "tool", "content": ""}])  # a format without tool calls refuses here
    prompts = [_first_prompt(task, chat, config, tools) for task in tasks]
    names = await asyncio.to_thread(_sandbox_names, client, [task.id for task in tasks])
    episodes = [Episode(task, name, list(task.messages)) for task, name in zip(tasks, names, strict=True)]
    slots = asyncio.Semaphore(config.concurrency)

    async def play(episode: Episode, prompt_ids: list[int]) -> None:
        async with slots:
            pause = (pause_at or {}).get(episode.task.id, episode.task.window)
            await _Player(episode, client, chat, config, by_name).play(prompt_ids, pause)
        if on_end and episode.finish_reason != "paused":
            on_end(episode)

    try:
        async with asyncio.TaskGroup() as group:
            for episode, prompt_ids in zip(episodes, prompts, strict=True):
                group.create_task(play(episode, prompt_ids))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return episodes


def _first_prompt(task: Task, chat: ChatFormat, config: AgentConfig, tools: Sequence[Tool]) -> list[int]:
    try:
        config.check(task.row)
        prompt_ids = chat.prompt(task.messages, tool_schemas(tools), task.effort)
        if len(prompt_ids) >= task.window:
            raise ValueError(f"with the tools its prompt has {len(prompt_ids)} tokens, and fills its window")
    except ValueError as error:
        raise ValueError(f"task {task.id!r}: {error}") from error
    return prompt_ids


class _ToolFailed(Exception):
    pass


class _Player:
    """Plays one episode."""

    def __init__(
        self, episode: Episode, client: RolloutClient, chat: ChatFormat, config: AgentConfig, tools: Mapping[str, Tool]
    ) -> None:
        self._episode, self._task = episode, episode.task
        self._client, self._chat, self._config, self._tools = client, chat, config, tools
        self._box: AsyncSandbox | None = None

    async def play(self, prompt_ids: list[int], pause: int) -> None:
        episode = self._episode
        try:
            finish_reason = await self._converse(prompt_ids, pause)
            if finish_reason == "paused":  # its sandbox stays open
                episode.finish_reason = finish_reason
                return
            changes = await collect_changes(self._box) if self._box else {}
            episode.finish_reason, episode.workspace = finish_reason, Workspace(self._config, changes)
        except (Diverged, IsolationUnavailable):  # these would mask every episode
            raise
        except (SandboxError, _ToolFailed) as error:
            episode.error = str(error)
        if self._box:
            with suppress(SandboxError):  # the episode is complete, and the time to live will see to it
                await self._box.close()

    async def _converse(self, prompt_ids: list[int], pause: int) -> FinishReason:
        episode, effort = self._episode, self._task.effort
        for number in range(self._config.max_turns):
            if len(prompt_ids) >= self._task.window:
                return "length"
            request, sampled = self._request(number, prompt_ids), sum(len(turn.token_ids) for turn in episode.turns)
            (turn,) = await self._client.agenerate([request], pause_at={request.id: max(0, pause - sampled)})
            episode.turns.append(turn)
            if turn.finish_reason is None:
                return "paused"
            if (reply := self._read(turn)) is None:
                return "length" if turn.finish_reason == "length" else "malformed"
            episode.messages.append(reply)
            if not reply["tool_calls"]:
                return "stop"
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": await self._result(place, call["function"])}
                for place, call in enumerate(reply["tool_calls"])
            ]
            episode.messages += results
            prompt_ids = [*prompt_ids, *turn.token_ids, *self._chat.tool_results(results, effort)]
        return "max_turns"

    def _request(self, number: int, prompt_ids: list[int]) -> Request:
        task = self._task
        settings = task.request or Request("", [0], task.window)
        return replace(
            settings,
            id=f"{task.id}/turn-{number}",
            prompt_ids=prompt_ids,
            max_new_tokens=min(settings.max_new_tokens, task.window - len(prompt_ids)),
            # With one seed, each turn would draw the same random numbers.
            seed=None if settings.seed is None else Request(f"{settings.seed}/{number}", [0]).effective_seed,
            stop_ids=[*settings.stop_ids, *self._chat.stop_ids],
        )

    def _read(self, turn: Rollout) -> dict[str, Any] | None:
        """None unless the reply is whole and well formed. Its reasoning is counted either way."""
        ids, effort = turn.token_ids, self._task.effort
        if thinks(effort or "high"):
            closing = self._chat.prompt(END_THINK)[-1]
            self._episode.reasoning_tokens += ids.index(closing) if closing in ids else len(ids)
        if ids and ids[-1] in self._chat.stop_ids:
            with suppress(ValueError):
                return self._chat.reply(ids, effort).message
        return None

    async def _result(self, place: int, call: Mapping[str, str]) -> str:
        config, tool, arguments = self._config, self._tools.get(call["name"]), json.loads(call["arguments"])
        try:
            if place >= config.max_calls_per_turn:
                raise ValueError(f"a reply may make at most {config.max_calls_per_turn} calls, so this one was not run")
            if tool is None:
                raise ValueError(f"there is no tool {call['name']!r}; the tools are {', '.join(self._tools)}")
            tool.check(arguments)
        except ValueError as error:
            text = f"Error: {error}"
        else:
            text = await self._run(tool, await self._sandbox(), arguments)
        # A JSON argument can hold a lone surrogate, which no tokenizer takes, and an error can repeat it.
        return shorten(text.encode(errors="replace").decode(), config.max_output_tokens, self._chat.completion)

    async def _run(self, tool: Tool, box: AsyncSandbox, arguments: dict[str, Any]) -> str:
        try:
            text = await tool.run(box, self._config.command_timeout, **arguments)
        except SandboxError:
            raise
        except (ValueError, OSError) as error:
            return f"Error: {error}"
        except Exception as error:
            raise _ToolFailed(f"the tool {tool.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(text, str):
            raise _ToolFailed(f"the tool {tool.name} returned a {type(text).__name__}, not text")
        return text

    async def _sandbox(self) -> AsyncSandbox:
        if self._box is None:
            self._box = await self._config.open(self._task.row, self._episode.sandbox)
            await self._config.prepare(self._box, self._task.row)
            await record_files(self._box)
        return self._box


def _sandbox_names(client: RolloutClient, task_ids: Sequence[str]) -> list[str]:
    """Names that last exactly as long as the token log. They are on the disk when this returns.

    A name has to be new in a new run, or the run would be served an old one's results, and the same after a
    resumption. So its random part is kept in the token log, as the seed of a request for no tokens.
    """
    logged = set(client.request_ids())
    markers = [
        client.logged(id).request if id in logged else Request(id, [0], 0, seed=secrets.randbits(63))
        for id in (task_id + _SUFFIX for task_id in task_ids)
    ]
    client.generate(markers)
    return list(map(_name, markers))


def forget_sandboxes(wal_dir: str | PathLike[str]) -> None:
    """Deletes the sandboxes, trajectory logs and snapshots of the episodes in the token logs at or under a folder.

    Call it just before deleting that folder, on each host that ran episodes. A second call does no harm.
    """
    for log in Path(wal_dir).rglob(LOG_NAME):
        with suppress(WalDamaged):  # a log that is about to be deleted must not stop a run
            for id, rollout in read_wal(log.parent).items():
                if id.endswith(_SUFFIX) and rollout.request.max_new_tokens == 0:
                    forget(_name(rollout.request))


def _name(marker: Request) -> str:
    readable = re.sub(r"[^\w.-]", "-", marker.id.removesuffix(_SUFFIX)[:100], flags=re.ASCII)
    return f"agent-{readable}-{marker.seed:016x}"
