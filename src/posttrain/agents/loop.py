"""The agent loop. It keeps no state of its own: run again, it is fast-forwarded by the token and trajectory logs."""

import asyncio
import json
import os
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from posttrain.agents.episode import AgentConfig, Episode, FinishReason, Task, ToolFailed
from posttrain.agents.session import Session, forget_environment
from posttrain.agents.tools import AnyTool, Environments, Function, Tool, Toolbox, tool_schemas
from posttrain.chat import ChatFormat, MalformedReply
from posttrain.chat.messages import text_of
from posttrain.columns import check_depth
from posttrain.rewards.calling import event_loop
from posttrain.rewards.shortening import shorten
from posttrain.rewards.workspace import Workspace, collect_changes, record_files
from posttrain.rollout import Request, Rollout, RolloutClient, WalDamaged, read_wal
from posttrain.rollout.wal.log import LOG_NAME
from posttrain.sandbox import AsyncSandbox, Diverged, IsolationUnavailable, SandboxError, forget

_WITH_SANDBOX, _WITHOUT = "/sandbox", "/episode"


def run_agents(
    client: RolloutClient,
    chat: ChatFormat,
    tasks: Sequence[Task],
    config: AgentConfig | None = None,
    tools: Sequence[AnyTool] | Toolbox | None = None,
    *,
    environments: Environments = (),
    pause_at: Mapping[str, int] | None = None,
    on_end: Callable[[Episode], None] | None = None,
) -> list[Episode]:
    """The episodes in task order. They run concurrently and share the engine's batches.

    If it raises, as it does when the client is preempted, open sandboxes stay for their `ttl`: call it again to resume.
    The same holds for an episode that has sampled as many tokens as `pause_at` gives its task's id. `on_end` gets each
    episode as soon as it has ended.
    """
    toolbox = tools if isinstance(tools, Toolbox) else Toolbox(tools, environments)
    # In another thread, since a notebook has a loop already, and a SIGTERM handler waits for the engine.
    loop, ended, started = event_loop(os.getpid()), threading.Event(), list[asyncio.Task[list[Episode]]]()

    def start() -> None:
        started.append(loop.create_task(arun_agents(client, chat, tasks, config, toolbox, **options)))
        started[0].add_done_callback(lambda _: ended.set())

    options: dict[str, Any] = {"pause_at": pause_at, "on_end": on_end}
    loop.call_soon_threadsafe(start)
    try:
        ended.wait()
    finally:
        loop.call_soon_threadsafe(lambda: started[0].cancel())
        ended.wait()
    return started[0].result()


async def arun_agents(
    client: RolloutClient,
    chat: ChatFormat,
    tasks: Sequence[Task],
    config: AgentConfig | None = None,
    tools: Sequence[AnyTool] | Toolbox | None = None,
    *,
    environments: Environments = (),
    pause_at: Mapping[str, int] | None = None,
    on_end: Callable[[Episode], None] | None = None,
) -> list[Episode]:
    """`run_agents` for asyncio."""
    config, toolbox = config or AgentConfig(), tools if isinstance(tools, Toolbox) else Toolbox(tools, environments)
    if len({task.id for task in tasks}) < len(tasks):
        raise ValueError("each task needs its own id")
    players = [_Player(task, client, chat, config, toolbox) for task in tasks]
    suffix = _WITH_SANDBOX if toolbox.needs_sandbox else _WITHOUT
    names = await asyncio.to_thread(_episode_names, client, [task.id + suffix for task in tasks])
    notes, slots = await asyncio.to_thread(client.notes), asyncio.Semaphore(config.concurrency)

    async def play(player: _Player, task: Task, name: str) -> Episode:
        async with slots:
            episode = await player.play(name, notes, (pause_at or {}).get(task.id, task.window))
        if on_end and episode.finish_reason != "paused":
            on_end(episode)
        return episode

    try:
        async with asyncio.TaskGroup() as group:
            playing = [group.create_task(play(*own)) for own in zip(players, tasks, names, strict=True)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in playing]


class _Player:
    """Plays one episode. Making it checks the task."""

    def __init__(
        self, task: Task, client: RolloutClient, chat: ChatFormat, config: AgentConfig, toolbox: Toolbox
    ) -> None:
        self._task, self._client, self._chat, self._config, self._toolbox = task, client, chat, config, toolbox
        self._stop_ids = chat.stop_ids_with_tools
        self._box: AsyncSandbox | None = None
        try:
            if toolbox.needs_sandbox:
                config.check(task.row)
            self._tools = {tool.name: tool for tool in toolbox.of_row(task.row)}
            self._schemas = tool_schemas(toolbox.of_row(task.row))
            self._prompt_ids = chat.prompt(task.messages, self._schemas, task.effort)
            if (length := len(self._prompt_ids)) >= task.window:
                raise ValueError(f"with the tools its prompt has {length} tokens, and fills its window")
        except ValueError as error:
            raise ValueError(f"task {task.id!r}: {error}") from error

    async def play(self, name: str, notes: Mapping[str, str], pause: int) -> Episode:
        task, config = self._task, self._config
        episode = self._episode = Episode(task, name, list(task.messages))
        self._session = Session(task.id, name, self._toolbox.environment(task.row), self._client, notes, config)
        try:
            finish_reason = await self._converse(await self._first_prompt(), pause)
            if finish_reason == "paused":  # its sandbox stays open
                self._session.keep()
                episode.finish_reason = finish_reason
                return episode
            changes = await collect_changes(self._box) if self._box else {}
            episode.environment, episode.reward = await self._session.finish()
            episode.finish_reason = finish_reason
            episode.workspace = Workspace(config, changes) if self._toolbox.needs_sandbox else None
        except (Diverged, IsolationUnavailable):  # these would mask every episode
            raise
        except (SandboxError, ToolFailed) as error:
            episode.error = str(error)
        except BaseException:
            self._session.keep()
            raise
        if not episode.turns:  # a sample needs a token, and the engine's fields for it
            request = replace(self._request(0, self._prompt_ids), id=f"{task.id}/not-begun", max_new_tokens=1)
            episode.turns += await self._client.agenerate([request])
        if self._box:
            with suppress(SandboxError):  # the episode is complete, and the time to live will see to it
                await self._box.close()
        return episode

    async def _first_prompt(self) -> list[int]:
        """As in TRL, an environment's first observation is appended to the last message."""
        task, messages = self._task, self._episode.messages
        if not (observation := await self._session.reset(task.row)):
            return self._prompt_ids
        messages[-1] = {**messages[-1], "content": text_of(messages[-1]) + observation}
        try:
            prompt_ids = self._chat.prompt(messages, self._schemas, task.effort)
        except ValueError as error:
            raise ToolFailed(f"the environment's first observation cannot be shown: {error}") from error
        if len(prompt_ids) >= task.window:
            raise ToolFailed(f"the environment's first observation fills the window of {task.window} tokens")
        return prompt_ids

    async def _converse(self, prompt_ids: list[int], pause: int) -> FinishReason:
        episode = self._episode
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
            for place, call in enumerate(reply["tool_calls"]):
                about = {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
                episode.messages.append(about | {"content": await self._result(place, call["function"])})
            try:
                result_ids = self._chat.tool_results(episode.messages, self._task.effort, self._schemas)
            except ValueError:  # the template refuses what the model called
                return "malformed"
            prompt_ids = [*prompt_ids, *turn.token_ids, *result_ids]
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
            stop_ids=[*settings.stop_ids, *self._stop_ids],
        )

    def _read(self, turn: Rollout) -> dict[str, Any] | None:
        """None unless the reply is whole and well formed. Its reasoning is counted either way."""
        ids, request = turn.token_ids, turn.request
        is_whole = bool(ids) and ids[-1] in request.stop_ids
        try:
            reply = self._chat.reply(ids, self._task.effort, self._schemas if is_whole else [], request.prompt_ids)
        except ValueError as error:
            self._episode.reasoning_tokens += error.reasoning_tokens if isinstance(error, MalformedReply) else 0
            return None
        self._episode.reasoning_tokens += reply.reasoning_tokens
        return reply.message if is_whole else None

    async def _result(self, place: int, call: Mapping[str, str]) -> str:
        config, tool, arguments = self._config, self._tools.get(call["name"]), json.loads(call["arguments"])
        try:
            if place >= config.max_calls_per_turn:
                raise ValueError(f"a reply may make at most {config.max_calls_per_turn} calls, so this one was not run")
            if tool is None:
                raise ValueError(f"there is no tool {call['name']!r}; the tools are {', '.join(self._tools)}")
            check_depth(arguments)
            tool.check(arguments)
        except ValueError as error:
            return self._shortened(f"Error: {error}")
        if isinstance(tool, Function):
            return await self._session.call(tool, arguments, self._shortened)
        return self._shortened(await self._run(tool, await self._sandbox(), arguments))

    def _shortened(self, text: str) -> str:
        # A JSON argument can hold a lone surrogate, which no tokenizer takes, and an error can repeat it.
        return shorten(text.encode(errors="replace").decode(), self._config.max_output_tokens, self._chat.completion)

    async def _run(self, tool: Tool, box: AsyncSandbox, arguments: dict[str, Any]) -> str:
        try:
            text = await tool.run(box, self._config.command_timeout, **arguments)
        except SandboxError:
            raise
        except (ValueError, OSError) as error:
            return f"Error: {error}"
        except Exception as error:
            raise ToolFailed(f"the tool {tool.name} raised {type(error).__name__}: {error}") from error
        if not isinstance(text, str):
            raise ToolFailed(f"the tool {tool.name} returned a {type(text).__name__}, not text")
        return text

    async def _sandbox(self) -> AsyncSandbox:
        if self._box is None:
            self._box = await self._config.open(self._task.row, self._episode.sandbox)
            await self._config.prepare(self._box, self._task.row)
            await record_files(self._box)
        return self._box


def _episode_names(client: RolloutClient, ids: Sequence[str]) -> list[str]:
    """Names that last exactly as long as the token log. They are on the disk when this returns.

    A name has to be new in a new run, or the run would be served an old one's results, and the same after a
    resumption. So its random part is kept in the token log, as the seed of a request for no tokens.
    """
    logged = set(client.request_ids())
    markers = [
        client.logged(id).request if id in logged else Request(id, [0], 0, seed=secrets.randbits(63)) for id in ids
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
                if id.endswith((_WITH_SANDBOX, _WITHOUT)) and rollout.request.max_new_tokens == 0:
                    forget_environment(name := _name(rollout.request))
                    if id.endswith(_WITH_SANDBOX):
                        forget(name)


def _name(marker: Request) -> str:
    readable = re.sub(r"[^\w.-]", "-", marker.id.rpartition("/")[0][:100], flags=re.ASCII)
    return f"agent-{readable}-{marker.seed:016x}"
