import pytest

from posttrain import rollout, sandbox
from posttrain.agents import run_agents, tool_schemas
from posttrain.recipes import GRPOConfig, grpo
from posttrain.rollout import RolloutClient
from tests.agents.scripts import as_servers, bash, follow, play, results, task
from tests.agents.test_recipes import settings  # noqa: F401
from tests.recipes.conftest import seen  # noqa: F401
from tests.recipes.support import column
from tests.rewards.scripted import ScriptedEngine, chat


def test_an_episode_pauses_anywhere_and_keeps_its_sandbox(tmp_path, edge):
    replies, ended = [bash("X=kept; echo x >> count"), bash("echo $X; cat count")], []
    (whole,) = play(tmp_path / "whole", *replies)
    first = len(whole.turns[0].token_ids)
    with RolloutClient(ScriptedEngine(follow(*replies)), tmp_path / "paused") as client:
        for length in (5, first, first + 5):
            (episode,) = run_agents(client, chat(), [task()], pause_at={"t": length}, on_end=ended.append)
            assert (episode.finish_reason, sum(len(turn.token_ids) for turn in episode.turns)) == ("paused", length)
        assert not ended and sandbox.status(episode.sandbox).state != "closed"
        (episode,) = run_agents(client, chat(), [task()], on_end=ended.append)
    assert ended == [episode] and results(episode) == ["[no output]", "kept\nx"]
    assert episode.turns == whole.turns


@pytest.mark.sweep
@pytest.mark.parametrize("on_servers", [False, True])
def test_episodes_are_carried_past_checkpoints(settings, tmp_path, monkeypatch, seen, on_servers):  # noqa: F811
    def script(prompt, request):
        """The first group is long, after its command."""
        if request.id.endswith("turn-0"):
            return bash("echo x >> count")
        return "Hm." * (100 if int(request.id[:12]) == 0 else 1) + "</think>Done."

    engine = ScriptedEngine(script, burst=4)
    if on_servers:
        as_servers(engine, lambda id: int(id[:12]) == 0 and id.endswith("turn-1") and not seen)
    else:
        monkeypatch.setattr(rollout, "LocalEngine", lambda *_, **__: engine)
    rows = [{"prompt": [{"role": "user", "content": "Count"}], "tests": "assert open('count').read() == 'x\\n'"}]
    options = {"prompts": rows, "steps": 4, "batch_size": 2, "group_size": 2, "max_staleness": 2, "checkpoint_every": 1}
    window = len(chat().prompt(rows[0]["prompt"], tool_schemas(), "high")) + 700  # the first pause is after 350
    options |= {"rewards": ["unit_tests", lambda id: int(id[-1])], "effort_windows": {"high": window}}
    grpo(run := GRPOConfig(out=tmp_path, **settings | options), engine=engine if on_servers else None)
    order = [int(samples[0].id[:12]) for samples in seen]
    assert sorted(order) == [0, 1, 2, 3] and order[0] != 0
    assert column(run, "reward/unit_tests") == [1] * 4  # each command ran once, in a sandbox that was kept
    assert column(run, "truncated") == [0] * 4
    assert not [box for box in sandbox.list_sandboxes(ended=True) if "seed0" in box.name]
