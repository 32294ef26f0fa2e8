"""Functions and environments in `grpo`, `distill` and `eval`, under Qwen's template."""

import json
from collections import Counter as Tally

import pytest

from posttrain import rollout
from posttrain.cli import main
from posttrain.recipes import DistillConfig, GRPOConfig, distill, grpo
from tests.agents.scripts import as_servers
from tests.agents.test_functions import ASK, CALLS, Connected, Counter, call, divide, loaded, no_sandboxes  # noqa: F401
from tests.recipes.conftest import seen  # noqa: F401
from tests.recipes.support import column
from tests.rewards.scripted import ScriptedEngine
from tests.saved_models import save_tiny


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    tokenizer = loaded("qwen2_5")[0]
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("agent") / "model", tokenizer=tokenizer, **shape)


def use_engine(monkeypatch, script, **options):
    def make(*_, **__):
        return ScriptedEngine(lambda *given: script(*given) + "<|im_end|>", tokenizer=loaded("qwen2_5")[0], **options)

    monkeypatch.setattr(rollout, "LocalEngine", make)


def adding(prompt, request):
    """The first sample of each group reaches its target."""
    if request.id.endswith("turn-0"):
        return call("add", amount=int(prompt.partition("Reach ")[2][0]) + int(request.id.partition("/")[0][-1]))
    return "Done."


def test_grpo_needs_only_rows_and_an_environment(student, tmp_path, monkeypatch, seen):  # noqa: F811
    use_engine(monkeypatch, adding)
    rows = [{"target": 3}, {"target": 4}]
    settings = {"steps": 1, "batch_size": 4, "group_size": 2, "device": "cpu"}
    grpo(run := GRPOConfig(student=student, prompts=rows, out=tmp_path, environments=[Counter], **settings))
    assert (column(run, "reward/environment"), column(run, "failed_rewards")) == ([0.5], [0])
    for sample in seen[0]:
        trained, read = (
            loaded("qwen2_5")[0].decode(sample.token_ids[mask]) for mask in (sample.loss_mask, ~sample.loss_mask)
        )
        assert "<|im_start|>user\n Reach" in read and "<tool_response>" in read and "tool_response" not in trained
        assert sample.metadata["prompt_length"] == sample.loss_mask.tolist().index(True)


def test_distill_takes_functions(student, tmp_path, monkeypatch, seen):  # noqa: F811
    use_engine(monkeypatch, lambda _, request: call("divide", a=9, b=2) if request.id.endswith("-0") else "Done.")
    settings = {"teachers": {"a": student}, "steps": 1, "batch_size": 2, "device": "cpu"}
    distill(
        run := DistillConfig(student=student, prompts=[{"prompt": [ASK]}], out=tmp_path, **settings), tools=[divide]
    )
    assert CALLS == [9, 9] and column(run, "loss")[0] < 1e-6
    assert "<tool_response>\n4.5\n" in loaded("qwen2_5")[0].decode(seen[0][0].token_ids)


def test_a_teacher_reads_its_own_prompt_before_an_observation_and_plays_held_out_episodes(
    student, tmp_path, monkeypatch
):
    prompts = []
    use_engine(monkeypatch, lambda prompt, request: prompts.append(prompt) or adding(prompt, request))
    rows = [{"prompt": [ASK], "target": 3}]
    settings = {"teachers": {"a": student}, "teacher_system_prompts": {"a": "Be exact."}, "steps": 1, "batch_size": 1}
    settings |= {"prompts": rows, "eval_prompts": rows, "eval_samples": 2, "environments": [Counter], "device": "cpu"}
    distill(run := DistillConfig(student=student, out=tmp_path, rewards=[lambda completion: 1], **settings))
    assert column(run, "eval_teacher/a/pass@1") == column(run, "eval_pass@1") == [0.5]
    assert any(
        "Be exact." in prompt and "Go. Reach 3." in prompt and "<tool_response>\n3" in prompt for prompt in prompts
    )


def test_eval_loads_them_from_a_file_and_calls_none_twice(student, tmp_path, monkeypatch):
    use_engine(
        monkeypatch, lambda prompt, request: adding(prompt, request) + call("divide", a=1) * ("turn-0" in request.id)
    )
    (own := tmp_path / "own.py").write_text("from tests.agents.test_functions import Connected, Counter, divide\n")
    rows = [{"question": "Go.", "target": 3, "environment": name} for name in ("Counter", "Connected")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = f"eval --model {student} --prompts {tmp_path}/rows.jsonl --out {tmp_path}/out --samples 2 --device cpu"
    words += f" --tool {own}:divide --environment {own}:Counter --environment {own}:Connected"
    for _ in range(2):
        assert not main(words.split())
        (result,) = json.loads((tmp_path / "out/results.json").read_text()).values()
        assert (result["pass@1"], result["pass@2"]) == (0.5, 1)
        assert Tally(CALLS) == {"reset": 4, "reward": 4, 1: 4, 3: 2, 4: 2}


@pytest.mark.parametrize("on_servers", [False, True])
def test_live_environments_are_carried_past_checkpoints(student, tmp_path, monkeypatch, seen, on_servers):  # noqa: F811
    def script(prompt, request):
        """One episode of the first group is long, after its call."""
        is_long = request.id.endswith("0000/turn-1") and int(request.id[:12]) == 0
        return adding(prompt, request) + "." * 700 * is_long

    def looks(environments, **_):
        return [len(instance.added) for instance in environments]

    use_engine(monkeypatch, script, burst=4)
    engine = rollout.LocalEngine() if on_servers else None
    if engine:
        as_servers(engine, lambda id: int(id[:12]) == 0 and id.endswith("0000/turn-1") and not seen)
    settings = {"steps": 4, "batch_size": 2, "group_size": 2, "max_staleness": 2, "checkpoint_every": 1}
    settings |= {"prompts": [{"target": 3}], "environments": [Connected], "rewards": [looks], "device": "cpu"}
    grpo(run := GRPOConfig(student=student, out=tmp_path, **settings), engine=engine)
    order = [int(samples[0].id[:12]) for samples in seen]
    assert sorted(order) == [0, 1, 2, 3] and order[0] != 0
    assert column(run, "reward") == [1.5] * 4 and column(run, "failed_rewards") == [0] * 4
    assert Tally(CALLS) == {"reset": 8, "reward": 8, 3: 4, 4: 4}
