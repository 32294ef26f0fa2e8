"""Agents whose replies are written in advance."""

import json
import re
import time

from posttrain.agents import AgentConfig, Task, run_agents
from posttrain.rollout import RolloutClient
from tests.rewards.scripted import ScriptedEngine, chat

DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"


def invoke(name, **arguments):
    lines = [
        f'<{DSML}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</{DSML}parameter>"
        for key, value in arguments.items()
    ]
    return "\n".join([f'<{DSML}invoke name="{name}">', *(lines or [""]), f"</{DSML}invoke>"])


def calls(*invocations, thought="Hm."):
    return "\n".join([f"{thought}</think>\n\n<{DSML}tool_calls>", *invocations, f"</{DSML}tool_calls>"])


def bash(*commands):
    return calls(*(invoke("bash", command=command) for command in commands))


def task(id="t", **settings):
    return Task(id, [{"role": "user", "content": "Do it."}], **{"effort": "high", **settings})


def follow(*replies):
    """The given replies in turn, and then an answer that repeats the last result."""

    def script(prompt, request):
        number = int(request.id.rpartition("-")[2])
        last = re.findall("<tool_result>(.*?)</tool_result>", prompt, re.DOTALL) or [""]
        return replies[number] if number < len(replies) else f"Done.</think>I saw {last[-1][:100]!a}"

    return script


def play(folder, *replies, tasks=None, engine=None, tools=None, **config):
    with RolloutClient(engine or ScriptedEngine(follow(*replies)), folder) as client:
        return run_agents(client, chat(), tasks or [task()], AgentConfig(**config), *([tools] if tools else []))


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def as_servers(engine, is_late):
    """They sample on while a run trains. A request gets no tokens for as long as `is_late(id)`."""
    step = engine.step

    def step_the_others():
        late = {id: engine.running.pop(id) for id in list(engine.running) if is_late(id)}
        time.sleep(0.01 * (not engine.running))
        tokens = step()
        engine.running |= late
        return tokens

    engine.step, engine.update_weights = step_the_others, lambda folder, version: None
    return engine
