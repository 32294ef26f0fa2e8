from dataclasses import replace

import pytest

from posttrain.agents import Tool
from posttrain.recipes import GRPOConfig, grpo
from tests.agents.scripts import bash
from tests.agents.test_recipes import ROWS, settings, texts  # noqa: F401
from tests.recipes.conftest import seen  # noqa: F401
from tests.rewards.scripted import ScriptedEngine


async def shout(box, timeout, command):
    return (await box.shell(f"echo {command}", timeout)).stdout.decode().strip().upper()


SHOUT = Tool("shout", "Says it aloud.", {"type": "object", "properties": {"command": {"type": "string"}}}, shout)


def script(prompt, request):
    return bash("hello").replace("bash", "shout") if request.id.endswith("turn-0") else "Hm.</think>Done."


def test_grpo_gives_agents_the_users_tools_in_place_of_ours(settings, tmp_path, seen):  # noqa: F811
    options = settings | {"prompts": ROWS[:1], "batch_size": 2, "group_size": 2}
    config = GRPOConfig(out=tmp_path, rewards=[lambda id: int(id[-1])], **options)
    grpo(config, engine=ScriptedEngine(script), tools=[SHOUT])
    assert len(seen[0]) == 2
    for trained, read in map(texts, seen[0]):
        assert "Says it aloud." in read and "write_file" not in read
        assert "<tool_result>HELLO</tool_result>" in read and "HELLO" not in trained
    with pytest.raises(ValueError, match="prompts was"):
        grpo(replace(config, steps=2), engine=ScriptedEngine(script))
