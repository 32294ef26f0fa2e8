"""Real kills at every point at which the loop touches a log, the engine or the edge."""

import functools
import itertools
import multiprocessing
import os

from posttrain import sandbox
from posttrain.rollout import WriteAheadLog
from posttrain.sandbox.link import Asyncio, LocalLink
from tests.agents.scripts import bash, calls, follow, invoke, play, results, task
from tests.rewards.scripted import ScriptedEngine, chat

SCRIPT = follow(
    calls(
        invoke("bash", command="N=$((N+1)); sleep 0.05; echo one >> log"), invoke("write_file", path="f", content="x")
    ),
    bash("echo two $N >> log; cat log"),
)
ROW = {"setup": "echo setup >> log"}


def run(folder, tasks):
    return play(folder, tasks=tasks, engine=ScriptedEngine(SCRIPT, burst=150))


def die_at(point, folder, tasks):
    points = itertools.count()

    def passing(result):
        if next(points) == point:
            os._exit(137)
        return result

    def after(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args: passing(original(*args))))

    def after_awaiting(owner, name):
        original = getattr(owner, name)

        async def wrapper(*args):
            return passing(await original(*args))

        setattr(owner, name, wrapper)

    after(ScriptedEngine, "step")  # sampled, and not logged
    after(WriteAheadLog, "begin")
    after(WriteAheadLog, "append")
    after_awaiting(Asyncio, "send")  # the edge has the request, and may be running it
    after_awaiting(LocalLink, "exchange")  # done, the closing of the sandbox included
    run(folder, tasks)


def killed(point, folder, tasks):
    worker = multiprocessing.get_context("fork").Process(target=die_at, args=(point, folder, tasks))
    worker.start()
    worker.join()
    assert worker.exitcode in (0, 137)
    return worker.exitcode == 137


def trajectory(episode):
    sample, log = episode.sample(), list(sandbox.read_log(episode.sandbox))
    tensors = [part.numpy().tobytes() for part in (sample.token_ids, sample.loss_mask, sample.fields["logprobs"])]
    operations = [(entry.operation, entry.arguments, entry.result) for entry in log]
    return (
        tensors,
        episode.messages,
        episode.workspace,
        episode.error,
        operations,
        sandbox.status(episode.sandbox).state,
    )


def count_sandboxes():
    return len(sandbox.list_sandboxes("agent-killed", ended=True))


def test_a_kill_at_any_point_changes_nothing(tmp_path, edge):
    tasks, before = [task("killed", row=ROW)], count_sandboxes()
    (unbroken,) = run(tmp_path / "unbroken", tasks)
    assert results(unbroken)[-1] == "setup\none\ntwo 1"
    expected, states = trajectory(unbroken), set()
    for point in itertools.count():
        if not killed(point, tmp_path / str(point), tasks):
            break
        states.add(sandbox.list_sandboxes("agent-killed", ended=True)[-1].state)
        assert trajectory(run(tmp_path / str(point), tasks)[0]) == expected, f"killed at point {point}"
    assert point > 25 and states == {"live", "closed"}
    assert count_sandboxes() - before == point + 2  # one for each run: none was done over in a second sandbox


def test_concurrent_episodes_survive_kill_after_kill(tmp_path, edge):
    chat()
    tasks = [task(f"many-{number}", row=ROW) for number in range(3)]
    kills = next(number for number in itertools.count() if not killed(1 + 5 * number, tmp_path / "killed", tasks))
    assert kills > 5
    assert list(map(trajectory, run(tmp_path / "killed", tasks))) == list(map(trajectory, run(tmp_path / "new", tasks)))
