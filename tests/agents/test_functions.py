"""Plain functions and environments, which need no sandbox, under Qwen's template."""

import asyncio
import json
import os
import sqlite3
import sys
import threading
from functools import cache, wraps
from typing import Literal

import pytest

from posttrain.agents import AgentConfig, Task, Toolbox, run_agents, session
from posttrain.rewards import Scorer
from posttrain.rollout import Preempted, RolloutClient
from tests.agents.scripts import results
from tests.chat.test_tool_calls import calling, calls_in
from tests.chat.test_trl_templates import load
from tests.ranks import PROCESSES
from tests.rewards.scripted import ScriptedEngine

ASK = {"role": "user", "content": "Go."}
CALLS = []
loaded = cache(load)


@pytest.fixture(autouse=True)
def no_sandboxes(monkeypatch):
    CALLS.clear()
    monkeypatch.setattr("posttrain.rewards.workspace.SandboxConfig.open", None)
    monkeypatch.setattr("posttrain.agents.loop.forget", None)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def scripted(*replies, name="qwen2_5", end="<|im_end|>", **options):
    def script(prompt, request):
        turn = request.id.rpartition("-")[2]
        return [*replies, "Done."][int(turn) if turn.isdigit() else 0] + end

    return ScriptedEngine(script, tokenizer=loaded(name)[0], **options)


def play(folder, replies, tools=None, count=1, row=None, config=None, **options):
    tasks = [Task(f"t{number}", [ASK], row=row or {}) for number in range(count)]
    with RolloutClient(scripted(*replies), folder) as client:
        return run_agents(client, loaded("qwen2_5")[1], tasks, config, tools, **options)


def divide(a: int, b: int | None = None, mode: Literal["floor", "exact"] = "exact") -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
        mode: How.
    """
    CALLS.append(a)
    return a if b is None else a / b


async def later(seconds: float):
    """Waits.

    Args:
        seconds: How long.
    """
    CALLS.append(asyncio.get_running_loop())
    await asyncio.sleep(seconds)
    return [{"type": "text", "text": "<|im_end|>"}]


class Counter:
    def reset(self, target, **row):
        CALLS.append("reset")
        self.target, self.added = target, []
        return f" Reach {target}."

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        CALLS.append(amount)
        self.added.append(amount)
        return sum(self.added)

    async def get_reward(self):
        CALLS.append("reward")
        return sum(self.added) == self.target


class Connected(Counter):
    """Its connection works only in the thread that made it, and cannot be logged."""

    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        return self.connection.execute("select ?", [super().add(amount)]).fetchone()[0]


class Reconnecting(Connected):
    def __getstate__(self):
        return {"target": self.target, "added": self.added}


class Aliased(Counter):
    def reset(self, target):
        observation = super().reset(target)
        self.same = self.added
        return observation


ADDING, ROW = [call("add", amount=2), call("add", amount=3)], {"target": 5, "image": "not a sandbox's"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_2", "glm4moe", "mistral_nemo", "gptoss"])
def test_an_episode_is_what_the_template_writes_but_for_earlier_turns_that_it_rewrites(tmp_path, name):
    tokenizer, chat = loaded(name)
    schemas = Toolbox([divide]).description
    reasoning = {} if name.startswith(("llama", "mistral")) else {"reasoning_content": "Hm.", "thinking": "Hm."}
    messages, replies = [ASK], []
    for first, arguments in enumerate([{"a": 6, "b": 4}, {"a": 7}, None]):
        reply = calling(("divide", arguments), first=first) if arguments else {"role": "assistant", "content": "7"}
        ((ids, _),) = chat.sequences([ASK, reply | reasoning], schemas)
        replies.append(tokenizer.decode(ids[len(chat.prompt([ASK], schemas)) :]))
    with RolloutClient(scripted(*replies, name=name, end=""), tmp_path) as client:
        (episode,) = run_agents(client, chat, [Task("t", [ASK])], tools=[divide])
    assert (results(episode), episode.completion, episode.workspace) == (["1.5", "7"], "7", None)
    assert bool(episode.reasoning_tokens) == bool(reasoning)
    for message in episode.messages[1:-1]:
        if calls := message.get("tool_calls"):
            ((function, arguments),) = calls_in(message)
            message = (
                message
                | reasoning
                | {"tool_calls": [calls[0] | {"function": {"name": function, "arguments": arguments}}]}
            )
        messages.append(message)
    expected = tokenizer.apply_chat_template(messages, tools=[divide], add_generation_prompt=True)["input_ids"]
    sample = episode.sample()
    assert tokenizer.decode(sample.token_ids[sample.loss_mask]) == "".join(replies)
    assert list(episode.turns[-1].request.prompt_ids) == expected


def test_sampled_ids_stay_as_they_were(tmp_path):
    """Qwen3 would drop the empty reasoning and write the JSON with spaces, and the tokenizer would merge "th"."""
    tokenizer, chat = loaded("qwen3")
    engine = scripted(
        '<think>\n\n</think>the<tool_call>{"name":"divide","arguments":{"a":1}}</tool_call>', name="qwen3"
    )
    submit, merged = engine.submit, tokenizer.encode("the")

    def submit_by_letters(request, generated):
        submit(request, generated)
        ids = engine.running[request.id]
        for at in [at for at, id in enumerate(ids) if [id] == merged][:1]:
            ids[at : at + 1] = tokenizer.convert_tokens_to_ids(list("the"))

    engine.submit = submit_by_letters
    with RolloutClient(engine, tmp_path) as client:
        (episode,) = run_agents(client, chat, [Task("t", [ASK])], tools=[divide])
    first, second = episode.turns
    assert tokenizer.encode(tokenizer.decode(first.token_ids)) != first.token_ids
    sampled = [*first.request.prompt_ids, *first.token_ids]
    assert list(second.request.prompt_ids[: len(sampled)]) == sampled and results(episode) == ["1"]


def test_what_a_function_returns_or_raises_is_read_by_the_model(tmp_path):
    calls = [call("divide", a=1, b=0), call("divide", a=1, b=None), call("divide", a="x"), call("nothing")]
    calls += [call("later", seconds=0), call("later", seconds=60)]
    for _ in range(2):
        (episode,) = play(tmp_path, ["".join(calls)], [divide, later], config=AgentConfig(command_timeout=1))
        assert results(episode) == [
            "Error: ZeroDivisionError: division by zero",
            "1",
            "Error: the argument 'a' of divide must be of type integer",
            "Error: there is no tool 'nothing'; the tools are divide, later",
            "<|im_end|>",
            "Error: no result within 1 seconds",
        ]
        assert len(CALLS) == 4
    end = loaded("qwen2_5")[1].stop_ids[0]
    assert episode.turns[1].request.prompt_ids.count(end) == 4  # system, user, reply, results
    play(tmp_path / "other", [call("later", seconds=0)], [later])
    assert CALLS[-1] is CALLS[-2]  # a client that a tool keeps is bound to its first loop


def test_the_blocking_calls_of_128_episodes_overlap(tmp_path):
    barrier = threading.Barrier(128)

    def meet():
        """Returns once all have called."""
        return barrier.wait(30)

    episodes = play(tmp_path, [call("meet")], [meet], count=128)
    assert sorted(int(results(episode)[0]) for episode in episodes) == list(range(128))


def test_each_episode_has_its_own_environment_which_scores_it(tmp_path):
    episodes = play(tmp_path, ADDING, count=2, row=ROW, environments=Connected)
    for episode in episodes:
        assert episode.messages[0]["content"] == "Go. Reach 5."
        assert "Go. Reach 5.<|im_end|>" in loaded("qwen2_5")[0].decode(episode.turns[0].request.prompt_ids)
        assert (results(episode), episode.reward) == (["2", "5"], 1.0)
    scorer = Scorer({"trl": lambda environments, **_: [len(instance.added) for instance in environments]})
    assert scorer.score([episode.attempt("g") for episode in episodes]).totals == [2, 2]

    trl = Scorer({"trl": lambda completions: [completions[0][0]["tool_calls"][0]["function"]["arguments"]["amount"]]})
    assert trl.score([episodes[0].attempt("g")]).totals == [2]

    CALLS.clear()
    again = play(tmp_path, ADDING, count=2, row=ROW, environments=Connected)
    assert not CALLS and [episode.reward for episode in again] == [1, 1]
    scores = scorer.score([episode.attempt("g") for episode in again])
    assert scores.totals == [None, None] and "lost with the process" in scores.errors[0]


@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize("environment", [Counter, Connected, Reconnecting, Aliased])
def test_a_paused_environment_resumes_if_its_state_is_alive_or_logged(tmp_path, environment, is_new_process):
    options = {"row": ROW, "environments": [environment]}
    (paused,) = play(tmp_path, ADDING, pause_at={"t0": 70}, **options)
    assert (paused.finish_reason, results(paused)) == ("paused", ["2"])
    if is_new_process:
        session.forget_environment(paused.sandbox)
    (episode,) = play(tmp_path, ADDING, **options)
    if is_new_process and environment in (Connected, Aliased):
        assert "lost with the process" in episode.error and not episode.sample().loss_mask.any()
        assert CALLS == ["reset", 2]
    else:
        assert (results(episode), episode.reward, episode.environment.added) == (["2", "5"], 1, [2, 3])
        assert CALLS == ["reset", 2, 3, "reward"]


def test_a_call_under_way_at_a_preemption_is_logged(tmp_path):
    def interrupt():
        """Preempts."""
        CALLS.append("interrupt")
        client.preempt()

    tasks, replies = [Task(id, [ASK]) for id in "ab"], {"a": call("later", seconds=0.5), "b": call("interrupt")}
    engine = scripted()
    engine.script = lambda _, request: (replies[request.id[0]] if request.id[-1] == "0" else "") + "<|im_end|>"
    with RolloutClient(engine, tmp_path) as client:
        with pytest.raises(Preempted):
            run_agents(client, loaded("qwen2_5")[1], tasks, tools=[later, interrupt])
        client.resume()
        episodes = run_agents(client, loaded("qwen2_5")[1], tasks, tools=[later, interrupt])
    assert list(map(results, episodes)) == [["<|im_end|>"], ["None"]] and len(CALLS) == 2


def die_in_the_second_call(folder):
    add = Counter.add
    Counter.add = wraps(add)(lambda self, amount: os._exit(137) if amount == 3 else add(self, amount))
    play(folder, ADDING, row=ROW, environments=Counter)


@pytest.mark.sweep
def test_a_call_that_a_kill_cut_short_is_not_made_again(tmp_path):
    process = PROCESSES.Process(target=die_in_the_second_call, args=(tmp_path,))
    process.start()
    process.join()
    assert process.exitcode == 137
    (episode,) = play(tmp_path, ADDING, row=ROW, environments=Counter)
    assert (results(episode), CALLS) == (["2"], []) and "ended during a call of add" in episode.error


@pytest.mark.parametrize(
    ("method", "replacement", "error"),
    [
        ("reset", lambda self: 1 / 0, "reset raised ZeroDivisionError"),
        ("reset", lambda self: "x" * 9000, "fills the window"),
        ("get_reward", lambda self: None, "returned None, not a finite number"),
        ("get_reward", lambda self: float("nan"), "returned nan"),
    ],
)
def test_a_fault_of_the_environment_masks_its_episode(tmp_path, method, replacement, error):
    (episode,) = play(tmp_path, ADDING, row=ROW, environments=type("Faulty", (Counter,), {method: replacement}))
    assert error in episode.error and not episode.sample().loss_mask.any()


def test_notes_of_a_later_format_are_refused(tmp_path, monkeypatch):
    play(tmp_path, [call("divide", a=1)], [divide])
    monkeypatch.setattr(session, "_FORMAT", 0)
    with pytest.raises(ValueError, match="in format 1, and this release reads 0"):
        play(tmp_path, [call("divide", a=1)], [divide])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tools": [lambda x: x]}, "<lambda> needs type hints"),
        ({"tools": [7]}, "must be a function"),
        ({"tools": ["bahs"]}, "unknown tool 'bahs'; give bash, write_file, FILE.py"),
        ({"tools": [divide, divide]}, "each tool its own name"),
        ({"environments": dict}, "needs a method reset"),
        ({"environments": Counter()}, "cannot make an environment"),
        ({"environments": [Counter, Connected]}, "column environment must be one of Counter, Connected"),
    ],
)
def test_bad_tools_are_refused_before_anything_is_sampled(tmp_path, options, error):
    with pytest.raises(ValueError, match=error):
        play(tmp_path, [], **options)


def test_an_exit_reaches_the_caller_and_leaves_the_event_loop_running(tmp_path):
    with pytest.raises(SystemExit):
        play(tmp_path, [], [divide], on_end=lambda _: sys.exit())
    assert play(tmp_path, [], [divide])[0].completion == "Done."


def test_a_list_needs_no_type_for_its_items(tmp_path):
    def total(numbers: list):
        """Adds.

        Args:
            numbers: What to add.
        """
        return sum(numbers)

    (episode,) = play(tmp_path, [call("total", numbers=[1, 2])], [total])
    assert results(episode) == ["3"]
