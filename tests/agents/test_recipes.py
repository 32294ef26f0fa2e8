"""Agents in `grpo` and `distill`, with real containers and replies that are written in advance."""

import os

import pytest

from posttrain import rollout, sandbox
from posttrain.recipes import DistillConfig, GRPOConfig, distill, estimate_memory, grpo
from tests.agents.scripts import bash
from tests.ranks import PROCESSES
from tests.recipes.conftest import seen  # noqa: F401
from tests.recipes.support import assert_same_run, column
from tests.rewards.scripted import ScriptedEngine, byte_tokenizer
from tests.saved_models import save_tiny

ROWS = [
    {
        "prompt": [{"role": "user", "content": "Mend calc.py"}],
        "files": {"calc.py": "def add(a, b): return a - b\n"},
        "tests": "from calc import add\nassert add(1, 2) == 3\nassert open('count').read() == 'x\\n'",
    },
    {"prompt": [{"role": "user", "content": "Write one()"}], "agent": False, "tests": "assert one() == 1"},
]


def script(prompt, request):
    """The first sample of each group is right."""
    is_right = "-0000" in request.id[12:]
    if "Write one()" in prompt:
        return f"Hm.</think>```python\ndef one(): return {1 if is_right else 2}\n```"
    if request.id.endswith("turn-0"):
        return bash("echo x >> count; echo SECRET" + "; sed -i s/-/+/ calc.py" * is_right)
    return "Hm.</think>Done."


def scripted(*_, **__):
    engine = ScriptedEngine(script)
    engine.weights_changed = lambda version: None
    return engine


@pytest.fixture(scope="module")
def settings(tmp_path_factory, edge):
    shape = {"vocab_size": len(byte_tokenizer()), "max_position_embeddings": 4096, "num_hidden_layers": 1}
    student = save_tiny(tmp_path_factory.mktemp("agent") / "model", tokenizer=byte_tokenizer(), **shape)
    return {"student": student, "prompts": ROWS, "agent_turns": 3, "effort": "high", "steps": 1, "device": "cpu"}


def texts(sample):
    return [byte_tokenizer().decode(sample.token_ids[mask]) for mask in (sample.loss_mask, ~sample.loss_mask)]


def train(config, environment, dies=False):
    os.environ.update(environment)
    patch = pytest.MonkeyPatch()
    patch.setattr(rollout, "LocalEngine", scripted)
    if dies:
        patch.setattr(sandbox.AsyncSandbox, "close", lambda _: os._exit(137))
    grpo(config)


def test_grpo_trains_agents_on_their_tests_and_survives_a_kill(settings, tmp_path, monkeypatch, seen):  # noqa: F811
    whole, killed = (
        GRPOConfig(out=tmp_path / name, rewards=["unit_tests"], batch_size=4, group_size=2, lr=1e-3, **settings)
        for name in ("whole", "killed")
    )
    monkeypatch.setattr(rollout, "LocalEngine", scripted)
    grpo(whole)
    assert [sample.reward for sample in sorted(seen[0], key=lambda each: each.id)] == [1, 0, 1, 0]
    episodes = [texts(sample) for sample in seen[0] if "Mend" in texts(sample)[1]]
    assert len(episodes) == 2
    for trained, read in episodes:
        assert "<tool_result>SECRET</tool_result>" in read
        assert "tool_result" not in trained and "echo x" in trained and "Done." in trained

    process = PROCESSES.Process(target=train, args=(killed, dict(os.environ), True))
    process.start()
    process.join()
    assert process.exitcode == 137
    grpo(killed)
    assert column(killed, "reward") == [0.5]  # a command that ran twice would fail the tests
    assert_same_run(whole, killed)
    assert not sandbox.list_sandboxes(ended=True)  # the last checkpoint covers every episode


def test_a_lost_sandbox_masks_its_sample(settings, tmp_path, monkeypatch, capsys):
    async def lost(*_):
        raise sandbox.SandboxLost("it is gone")

    monkeypatch.setattr(rollout, "LocalEngine", scripted)
    monkeypatch.setattr(sandbox.AsyncSandbox, "shell", lost)
    grpo(run := GRPOConfig(out=tmp_path, rewards=["unit_tests"], batch_size=4, group_size=2, **settings))
    assert (column(run, "failed_rewards"), column(run, "reward")) == ([2], [0.5])
    assert "it is gone" in capsys.readouterr().err


def test_distillation_scores_only_what_the_agent_said(settings, tmp_path, monkeypatch, seen):  # noqa: F811
    monkeypatch.setattr(rollout, "LocalEngine", scripted)
    for name, systems in {"same": {}, "prompted": {"a": "Be careful."}}.items():
        teachers = {"a": settings["student"]}
        run = DistillConfig(
            out=tmp_path / name, teachers=teachers, teacher_system_prompts=systems, batch_size=2, **settings
        )
        distill(run)
        assert column(run, "tokens") == [sum(sample.trained_tokens for sample in seen[-1])]
        assert (column(run, "loss")[0] < 1e-6) == (name == "same")
    assert any("<tool_result>SECRET" in texts(sample)[1] for sample in seen[0])


@pytest.mark.parametrize("agent_turns", [0, 3])
def test_a_misspelt_image_fails_a_dry_run(settings, tmp_path, agent_turns):
    settings = settings | {"out": tmp_path, "rewards": ["unit_tests"], "agent_turns": agent_turns}
    for change in ({"sandbox_image": "pyhton"}, {"prompts": [ROWS[0] | {"image": "pyhton"}]}):
        with pytest.raises(ValueError, match="no image 'pyhton'"):
            estimate_memory(GRPOConfig(**settings | change))
