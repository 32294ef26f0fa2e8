"""How long the engine waits while many episodes call tools: python -m benchmarks.agents

The engine is a stand-in that says what it is told, with a fixed time for each step, so that it can be as quick as a
GPU. All else is real: the token log, Qwen2.5's template, reading the calls, and running and logging the tools.
"""

import asyncio
import random
import tempfile
import time

from transformers import AutoTokenizer

from benchmarks import harness
from posttrain.agents import AgentConfig, Task, Tool, forget_sandboxes, run_agents
from posttrain.chat import chat_format
from posttrain.rollout import RolloutClient
from tests import hub
from tests.chat.test_trl_templates import TEMPLATES
from tests.rewards.scripted import ScriptedEngine

CALL = '\n<tool_call>\n{"name": "wait", "arguments": {"seconds": %s}}\n</tool_call>'


def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)
    return "done " * 50


async def wait_async(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done " * 50


wait_async.__name__, wait_async.__doc__ = wait.__name__, wait.__doc__


class Waiting:
    def reset(self):
        self.waited = []

    def wait(self, seconds: float) -> str:
        self.waited.append(seconds)
        return wait(seconds)

    wait.__doc__ = wait_async.__doc__

    def get_reward(self):
        return len(self.waited)


async def wait_in_sandbox(sandbox, timeout, seconds):
    await sandbox.shell(f"sleep {seconds}", timeout)
    return "done " * 50


SCHEMA = {"type": "object", "properties": {"seconds": {"type": "number"}}}
KINDS = {
    "function": {"tools": [wait]},
    "async": {"tools": [wait_async]},
    "environment": {"environments": [Waiting]},
    "container": {"tools": [Tool("wait", "Waits.", SCHEMA, wait_in_sandbox)]},
}


class TimedEngine(ScriptedEngine):
    """Adds up the time in its steps, and the time between its first and last in which it had no request."""

    def __init__(self, script, tokenizer, step_seconds):
        super().__init__(script, 1, lambda: time.sleep(step_seconds), tokenizer)
        self.batches, self.busy, self.starved = [], 0.0, 0.0
        self.first = self.last = self.empty_since = None

    def submit(self, request, generated):
        start = time.perf_counter()
        if self.empty_since:
            self.starved, self.empty_since = self.starved + start - self.empty_since, None
        self.first = self.first or start
        super().submit(request, generated)
        self.busy += time.perf_counter() - start

    def step(self):
        start = time.perf_counter()
        self.batches.append(len(self.running))
        tokens, self.last = super().step(), time.perf_counter()
        self.busy += self.last - start
        self.empty_since = None if self.running else self.last
        return tokens


def measure(tokenizer, kind, options):
    def script(prompt, request):
        words = random.Random(request.id).randint(options.tokens // 4, options.tokens * 7 // 4)
        is_last = request.id.endswith(f"turn-{options.calls}")
        return " so" * words + ("" if is_last else CALL % (options.call_ms / 1000))

    engine = TimedEngine(script, tokenizer, options.step_ms / 1000)
    tasks = [Task(str(number), [{"role": "user", "content": "Go."}]) for number in range(options.episodes)]
    config = AgentConfig(concurrency=options.episodes, memory_mb=128)
    with tempfile.TemporaryDirectory() as folder:
        with RolloutClient(engine, folder) as client:
            episodes = run_agents(client, chat_format(tokenizer), tasks, config, **KINDS[kind])
        forget_sandboxes(folder)
    results = [message["content"] for episode in episodes for message in episode.messages if message["role"] == "tool"]
    assert results == ["done " * 50] * options.episodes * options.calls, {episode.error for episode in episodes}
    seconds = engine.last - engine.first
    row = {"tools": kind, "seconds": seconds, "waits for tools, %": 100 * engine.starved / seconds}
    row["outside the engine, %"] = 100 * (1 - engine.busy / seconds)
    return row | {"mean batch": sum(engine.batches) / len(engine.batches)}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tools", nargs="+", choices=KINDS, default=["function", "async", "environment"])
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--calls", type=int, default=3, help="in each episode")
    parser.add_argument("--tokens", type=int, default=96, help="the mean before each call")
    parser.add_argument("--call-ms", type=float, default=100)
    parser.add_argument("--step-ms", type=float, default=20)
    options = parser.parse_args()
    tokenizer, report = AutoTokenizer.from_pretrained(hub.INSTRUCT), harness.Report(options)
    tokenizer.chat_template = TEMPLATES["qwen2_5"].read_text("utf-8")
    title = f"{options.episodes} episodes, calls of {options.call_ms:g} ms and engine steps of {options.step_ms:g} ms"
    for kind in options.tools:
        report.row(title, measure(tokenizer, kind, options))


if __name__ == "__main__":
    main()
