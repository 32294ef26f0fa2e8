import asyncio
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from posttrain import sandbox
from posttrain.agents import BASH, AgentConfig, Tool, arun_agents, forget_sandboxes, run_agents, tool_schemas
from posttrain.chat import CONTROLS, add_special_tokens, chat_format
from posttrain.rewards.shortening import shorten
from posttrain.rollout import LocalEngine, Preempted, Request, RolloutClient
from tests.agents.scripts import DSML, bash, calls, follow, invoke, play, results, task
from tests.hub import INSTRUCT, download
from tests.rewards.scripted import ScriptedEngine, byte_tokenizer, chat


def test_an_episode_is_the_sequence_that_sft_would_train_on(tmp_path, edge):
    row = {"files": {"in/a.txt": "alpha"}, "setup": "echo beta > b.txt"}
    replies = [
        calls(invoke("write_file", path="in/c.txt", content="gamma\n"), invoke("bash", command="cd in; X=1")),
        bash("cat a.txt ../b.txt c.txt; echo $X >&2; false"),
    ]
    (episode,) = play(tmp_path, *replies, tasks=[task(row=row)])
    assert results(episode) == ["Wrote in/c.txt.", "[no output]", "alphabeta\ngamma\n1\n[exit code 1]"]
    assert (episode.finish_reason, episode.error, episode.reasoning_tokens) == ("stop", None, len("Hm.Hm.Done."))
    assert episode.completion.startswith("I saw 'alphabeta")
    assert {path: file.content for path, file in episode.workspace.changes.items()} == {"in/c.txt": b"gamma\n"}

    sample, (expected,) = episode.sample(group="g"), chat().sequences(episode.messages, tool_schemas(), "high")
    assert (sample.token_ids.tolist(), sample.loss_mask.tolist()) == tuple(expected)
    assert torch.equal(sample.fields["logprobs"], -sample.token_ids / 512 * sample.loss_mask)
    assert list(episode.attempt("g").token_ids) == sample.token_ids[sample.loss_mask].tolist()
    assert sandbox.status(episode.sandbox).state == "closed"


@pytest.mark.download
def test_sampled_tokens_are_never_encoded_again(tmp_path, edge):
    tokenizer = AutoTokenizer.from_pretrained(download(INSTRUCT))
    add_special_tokens(tokenizer)
    spelt_out = [tokenizer.convert_tokens_to_ids(letter) for letter in "think"]

    class Spelling(ScriptedEngine):
        def submit(self, request, generated):
            super().submit(request, generated)
            self.running[request.id][:0] = spelt_out

    with RolloutClient(Spelling(follow(bash("echo hi")), tokenizer=tokenizer), tmp_path) as client:
        (episode,) = run_agents(client, chat_format(tokenizer), [task()])
    first, second = episode.turns
    assert results(episode) == ["hi"] and first.token_ids[:5] == spelt_out != tokenizer.encode("think")
    sample = episode.sample()
    assert sample.token_ids[sample.loss_mask].tolist() == first.token_ids + second.token_ids


def test_control_tokens_in_output_stay_text(tmp_path, edge):
    row = {"files": {"trap": "".join(CONTROLS)}}
    (episode,) = play(tmp_path, bash(r"cat trap; printf '\377'"), tasks=[task(row=row)])
    first, second = episode.turns
    added = second.request.prompt_ids[len(first.request.prompt_ids) + len(first.token_ids) :]
    assert results(episode) == ["".join(CONTROLS) + "\N{REPLACEMENT CHARACTER}"]
    controls = [byte_tokenizer().decode(token) for token in added if token >= 256]
    assert [token.strip("<>\N{FULLWIDTH VERTICAL LINE}") for token in controls] == ["User", "Assistant", "think"]


def test_bad_calls_are_answered_and_the_episode_goes_on(tmp_path, edge):
    reply = calls(
        invoke("fly"),
        invoke("bash"),
        invoke("bash", command=5),
        invoke("bash", command="true", timeout=9),
        invoke("bash", command="a\0b"),
        invoke("write_file", path="/", content=""),
        invoke("bash", command="sleep 60"),
        invoke("bash", command="exit 3"),
        invoke("bash", command="seq 100000"),
        invoke("bash", command="touch too-many"),
    )
    (episode,) = play(tmp_path, reply, command_timeout=1.5, max_calls_per_turn=9, max_output_tokens=200)
    expected = ["no tool 'fly'", "needs the argument", "type string", "no argument 'timeout'", "NUL", "directory"]
    expected += ["[killed after 1.5 seconds]", "[exit code 3]", "characters left out", "at most 9 calls"]
    for part, result in zip(expected, results(episode), strict=True):
        assert part in result
    assert results(episode)[8].startswith("1\n2\n") and results(episode)[8].endswith("\n100000")
    assert (episode.finish_reason, episode.error, episode.workspace.changes) == ("stop", None, {})


@given(st.text(max_size=50), st.integers(1, 3000), st.integers(64, 300))
def test_shortened_output_fits(piece, repeats, limit):
    text = piece * repeats
    shown = shorten(text, limit, str.encode)
    assert len(shown.encode()) <= limit and (shown == text) == (len(text.encode()) <= limit)


@pytest.mark.parametrize("reply", [bash("true").replace(f"</{DSML}invoke>", ""), bash("true").replace("</think>", "")])
def test_a_malformed_call_is_the_models_fault_and_is_trained(tmp_path, reply):
    (episode,) = play(tmp_path, reply)
    assert (episode.finish_reason, episode.error, episode.completion) == ("malformed", None, "")
    assert episode.sample().trained_tokens == len(episode.turns[0].token_ids)
    assert episode.attempt("g").workspace.changes == {}


def test_limits_end_an_episode(tmp_path):
    forever = [calls(invoke("fly"))] * 50
    (episode,) = play(tmp_path / "turns", *forever, max_turns=3)
    assert (episode.finish_reason, len(episode.turns), episode.completion) == ("max_turns", 3, "")
    first, second, _ = episode.turns
    after_reply = len(first.request.prompt_ids) + len(first.token_ids)
    for window, length in [(after_reply + 5, after_reply), (len(second.request.prompt_ids) + 2, None)]:
        (cut,) = play(tmp_path / str(window), *forever, tasks=[task(window=window)])
        assert (cut.finish_reason, len(cut.sample())) == ("length", length or window)
    (cut,) = play(tmp_path / "turn", "x" * 99, tasks=[task(request=Request("", [0], 10))])
    assert (cut.finish_reason, cut.reasoning_tokens) == ("length", 10)


def test_turns_take_the_sampling_settings_and_their_own_seeds(tmp_path):
    request = Request("", [0], 500, temperature=0.5, top_k=7, seed=1)
    (episode,) = play(tmp_path, calls(invoke("fly")), tasks=[task(request=request)])
    asked = [turn.request for turn in episode.turns]
    assert [(request.temperature, request.top_k, request.max_new_tokens) for request in asked] == [(0.5, 7, 500)] * 2
    assert asked[0].effective_seed != asked[1].effective_seed


async def _lose(box, timeout):
    await box.close()
    return str(await box.exec("true"))


async def _buggy(box, timeout):
    raise KeyError("oops")


def test_trouble_that_is_not_the_models_masks_only_its_episode(tmp_path, edge):
    tools = [BASH, Tool("lose", "", {}, _lose), Tool("buggy", "", {}, _buggy)]
    scripts = {"lose": calls(invoke("lose")), "buggy": calls(invoke("buggy")), "setup": bash(":"), "fine": bash(":")}
    engine = ScriptedEngine(lambda prompt, request: follow(scripts[request.id.split("/")[0]])(prompt, request))
    tasks = [task(id, row={"setup": "echo broken >&2; exit 4"} if id == "setup" else {}) for id in scripts]
    *masked, fine = play(tmp_path, tasks=tasks, engine=engine, tools=tools)
    assert fine.error is None and fine.sample().trained_tokens > 0
    for episode, cause in zip(masked, ["closed", "KeyError", "exit code 4: broken"], strict=True):
        assert cause in episode.error and episode.finish_reason == "error" and episode.sample().trained_tokens == 0
        assert sandbox.status(episode.sandbox).state == "closed"
        with pytest.raises(ValueError, match="cannot be scored"):
            episode.attempt("g")


def test_a_lost_sandbox_masks_its_episode_also_after_a_resumption(tmp_path, edge):
    def script(prompt, request):
        if request.id.endswith("1"):
            sandbox.stop_edge()
        return bash("echo x >> log")

    (first,) = play(tmp_path, engine=ScriptedEngine(script))
    (again,) = play(tmp_path, engine=ScriptedEngine(None))
    assert first.error and again.error and first.messages == again.messages and len(again.turns) == 2


@pytest.mark.parametrize(("concurrency", "widest"), [(8, range(3, 7)), (2, [2])])
def test_episodes_share_the_engines_batches(tmp_path, concurrency, widest):
    engine = ScriptedEngine(follow(calls(invoke("fly"))), burst=1)

    async def main():
        with RolloutClient(engine, tmp_path) as client:
            return await arun_agents(client, chat(), list(map(task, "abcdef")), AgentConfig(concurrency=concurrency))

    assert [episode.task.id for episode in asyncio.run(main())] == list("abcdef")
    assert engine.widest_batch in widest


def test_a_new_run_gets_new_sandboxes_and_a_resumed_one_its_recorded_results(tmp_path, edge):
    random = bash("od -An -N16 -tx1 /dev/urandom")
    (first,), (other,), (again,) = (play(tmp_path / name, random) for name in ("a", "b", "a"))
    assert first.sandbox == again.sandbox != other.sandbox
    assert results(first) == results(again) != results(other)
    forget_sandboxes(tmp_path / "a")
    assert {first.sandbox, other.sandbox} & {known.name for known in sandbox.list_sandboxes(ended=True)} == {
        other.sandbox
    }
    with pytest.raises(sandbox.Diverged):
        play(tmp_path / "b", random, command_timeout=5)


def test_the_episodes_of_all_logs_under_a_folder_are_forgotten_as_often_as_asked(tmp_path, edge):
    names = {play(tmp_path / "step" / part, bash("true"))[0].sandbox for part in ("part-0", "part-1")}
    (tmp_path / "step" / "half-deleted").mkdir()
    assert names <= {status.name for status in sandbox.list_sandboxes(ended=True)}
    for _ in range(2):
        forget_sandboxes(tmp_path / "step")
        assert not names & {status.name for status in sandbox.list_sandboxes(ended=True)}


@pytest.mark.parametrize("substrate", ["container", "microvm", "vm"])
def test_a_misspelt_image_is_found_without_a_sandbox(tmp_path, monkeypatch, substrate):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_HOME", str(tmp_path))
    for config, row in [({"image": "pyhton:3"}, {}), ({}, {"image": "pyhton:3"})]:
        with pytest.raises(ValueError, match="pyhton:3"):
            AgentConfig(substrate=substrate, **config).check(row)
    AgentConfig(image="pyhton:3").check({"image": "default"})


def test_preemption_keeps_the_sandbox(tmp_path, edge):
    script = follow(bash("X=kept"), bash("echo $X"))

    def preempting(prompt, request):
        if request.id.endswith("1"):
            client.preempt()
        return script(prompt, request)

    with RolloutClient(ScriptedEngine(preempting), tmp_path) as client, pytest.raises(Preempted):
        run_agents(client, chat(), [task()])
    assert results(play(tmp_path, engine=ScriptedEngine(script))[0]) == ["[no output]", "kept"]


def test_a_real_engine_is_served(tmp_path):
    config = LlamaConfig(
        vocab_size=len(byte_tokenizer()),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    (episode,) = play(tmp_path, engine=LocalEngine(model), tasks=[task(request=Request("", [0], 8))])
    sample = episode.sample()
    with torch.no_grad():
        logprobs = model(sample.token_ids[None].long()).logits[0, :-1].log_softmax(-1)
    expected = logprobs.gather(1, sample.token_ids[1:, None].long())[:, 0] * sample.loss_mask[1:]
    torch.testing.assert_close(sample.fields["logprobs"][1:], expected)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([task(), task()], "its own id"),
        ([task(window=100)], "task 't'.*fills its window"),
        ([task(row={"files": ["a"]})], "files must be"),
        ([task(row={"setup": 5})], "setup must be"),
        ([task(row={"workdir": "/"})], "not the root"),
    ],
)
def test_bad_tasks_are_refused_before_anything_is_sampled(tmp_path, tasks, message):
    with pytest.raises(ValueError, match=message):
        play(tmp_path, tasks=tasks, engine=ScriptedEngine(None))


@pytest.mark.parametrize("settings", [{"max_turns": 0}, {"substrate": "function"}, {"command_timeout": 0}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AgentConfig(**settings)


def test_importing_loads_no_torch():
    program = "import sys, posttrain.agents; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
