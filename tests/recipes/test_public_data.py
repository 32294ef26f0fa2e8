"""Rows in the shapes of public data sets, in each recipe. Their texts are made up."""

import json
from collections import Counter
from functools import partial

import pytest
from transformers import AutoTokenizer

from posttrain import recipes
from posttrain.cli import main
from posttrain.data import Sample
from posttrain.recipes import distillation, rl, sft, supervised
from posttrain.rewards import exact_match, math
from posttrain.training import TrainingConfig, read_examples
from tests.recipes.conftest import conversation
from tests.recipes.test_sft import shown
from tests.rows.support import write_jsonl
from tests.saved_models import TEMPLATE, save_tiny

ROLES = (
    "{% for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>'}.get(m.role, 'system:') }}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
Q, CHAT = conversation("Q"), conversation("Hi", "Hey", "Q", "A")
ASKED, ASKED_LATER = "<user>Q<end><bot>", "<user>Hi<end><bot>Hey<end><user>Q<end><bot>"
BOTH_TRAINED = "<user>Hi<end><bot>[Hey<end>]<user>Q<end><bot>[A<end>]"
TURNS = [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in CHAT]
BOXED = r"So $\boxed{\frac{1}{2}}$."
VERL = {"data_source": "a", "prompt": Q, "reward_model": {"style": "rule", "ground_truth": "72"}}
# A row, its prompt, what sft trains (a reply to that prompt, or a whole text), and its gold answer.
SHAPES = {
    "GSM8K": ({"question": "Q", "answer": "2*617=1234\n#### 1,234"}, ASKED, "2*617=1234\n#### 1,234", "1234"),
    "MATH": ({"problem": "Q", "level": "Level 1", "type": "Algebra", "solution": BOXED}, ASKED, BOXED, r"\frac{1}{2}"),
    "MATH-500": ({"problem": "Q", "solution": BOXED, "answer": "1/2", "level": 2}, ASKED, BOXED, "1/2"),
    "AIME": ({"Problem": "Q", "Answer": 0}, ASKED, "0", 0),
    "Alpaca": ({"instruction": "Q", "input": "", "output": "A", "text": "Below is"}, ASKED, "A", None),
    "Alpaca input": ({"instruction": "Q", "input": "I", "output": "A"}, "<user>Q\n\nI<end><bot>", "A", None),
    "Alpaca written out": ({"instruction": "Q", "output": "A", "prompt": "Q A"}, ASKED, "A", None),
    "Dolly": ({"instruction": "Q", "context": "I", "response": "A"}, "<user>Q\n\nI<end><bot>", "A", None),
    "OpenOrca": ({"system_prompt": "S", "question": "Q", "response": "A"}, f"system:S<end>{ASKED}", "A", None),
    "MetaMath": ({"query": "Q", "response": "#### 5\nThe answer is: 5"}, ASKED, "#### 5\nThe answer is: 5", "5"),
    "history": ({"instruction": "Q", "output": "A", "history": [["Hi", "Hey"]]}, ASKED_LATER, "A", None),
    "Tulu": ({"id": "a", "messages": CHAT, "source": "b"}, ASKED_LATER, [BOTH_TRAINED], None),
    "Tulu RLVR": ({"messages": Q, "ground_truth": "7", "dataset": "gsm8k"}, ASKED, None, "7"),
    "UltraChat": ({"prompt": "Hi", "prompt_id": "a", "messages": CHAT}, ASKED_LATER, [BOTH_TRAINED], None),
    "first UltraChat": ({"id": "0", "data": ["Hi", "Hey", "Q", "A"]}, ASKED_LATER, [BOTH_TRAINED], None),
    "reply apart": ({"messages": Q, "response": "A"}, ASKED, "A", None),
    "Alpaca repeats": ({"instruction": "Q I", "input": "I", "output": "A"}, "<user>Q I\n\nI<end><bot>", "A", None),
    "ShareGPT": ({"id": "a", "conversations": TURNS}, ASKED_LATER, [BOTH_TRAINED], None),
    "ShareGPT part": ({"conversations": TURNS[1:]}, ASKED, "A", None),
    "ShareGPT open": ({"conversations": TURNS[:3]}, ASKED_LATER, ["<user>Hi<end><bot>[Hey<end>]"], None),
    "TRL prompt": ({"prompt": Q, "solution": "$7$"}, ASKED, "$7$", "$7$"),
    "TRL preference": ({"prompt": Q, "chosen": CHAT[3:], "rejected": CHAT[1:2]}, ASKED, "A", None),
    "TRL implicit prompt": ({"chosen": CHAT[2:], "rejected": conversation("Q", "B")}, ASKED, "A", None),
    "TRL text": ({"prompt": "Q", "chosen": " A", "rejected": " B"}, "Q", " A", None),
    "TRL implicit text": ({"chosen": "Q is blue", "rejected": "Q is black"}, "Q is", " blue", None),
    "a conversation's id": ({"prompt": "Q", "completion": " A", "conversation": "c-17"}, "Q", " A", None),
    "JSON as output": ({"instruction": "Q", "output": json.dumps(Q)}, ASKED, json.dumps(Q), None),
    "verl": (VERL | {"extra_info": {"index": 0, "answer": "A\n#### 72"}}, ASKED, "A\n#### 72", "72"),
}


def asked(prompts):
    return [prompts.tokenizer.decode(prompt.token_ids) for prompt in prompts.items]


def test_public_shapes(config, grpo_config, sft_config):
    config, grpo_config, sft_config = (partial(make, chat_template=ROLES) for make in (config, grpo_config, sft_config))
    rows, texts, _, golds = zip(*SHAPES.values(), strict=True)
    prompts = rl.read(grpo_config(prompts=rows))[0]
    assert asked(prompts) == asked(distillation.read(config(prompts=rows))) == list(texts)
    assert [prompt.row.columns.get("answer") for prompt in prompts.items] == list(golds)
    trained = {
        json.dumps(row): reply[0] if isinstance(reply, list) else f"{text}[{reply}<end>]"
        for row, text, reply, _ in SHAPES.values()
        if reply
    }
    assert shown(sft_config(data=list(map(json.loads, trained)))) == list(trained.values())
    assert shown(sft_config(data=[{"text": "abc"}])) == ["a[bc<end>]"]


def test_gold_answers_reach_the_rewards(grpo_config):
    rows = [SHAPES[name][0] for name in ("GSM8K", "MATH", "MATH-500", "verl")]
    prompts, _ = rl.read(grpo_config(prompts=rows, rewards=["math", "exact_match"]))
    golds = [prompt.row.columns["answer"] for prompt in prompts.items]
    assert [math(r"\boxed{0.5}", gold) for gold in golds] == [0, 1, 1, 0]
    assert [exact_match("1234", gold) for gold in golds] == [1, 0, 0, 0]
    # A function that was written for TRL gets the cells as the data set has them, and every column.
    assert prompts.items[0].row.columns.original["answer"] == rows[0]["answer"]
    assert prompts.items[0].row.columns.original["solution"] is None


def test_preferences_share_their_prompt(models, tmp_path):
    row = {"prompt": "Q", "chosen": conversation("Q", "A"), "rejected": conversation("Q", "B")}
    settings = TrainingConfig(student=models["student"], out=tmp_path / "run")
    examples = read_examples(settings, [row], completions=["chosen", "rejected"])
    texts = [examples.tokenizer.decode(ids) for ids, _ in examples.items[0].sequences]
    assert texts == [f"{ASKED}A<end>", f"{ASKED}B<end>"]


def test_a_column_mapping(grpo_config, sft_config):
    rows = [
        {
            "Ask": "Q",
            "prompt": "no",
            "input": "no",
            "output": "no",
            "say": "A",
            "answer": "no",
            "meta": {"gold": ["7"]},
        },
        SHAPES["MATH-500"][0],
    ]
    columns = {"prompt": "ask", "completion": "say", "answer": "meta.gold.0"}
    prompts, _ = rl.read(grpo_config(prompts=rows, columns=columns))
    assert asked(prompts) == [ASKED] * 2
    assert [prompt.row.columns["answer"] for prompt in prompts.items] == ["7", "1/2"]
    assert shown(sft_config(data=rows[:1], columns=columns)) == [f"{ASKED}[A<end>]"]
    with pytest.raises(ValueError, match="no row has the column 'glod', for answer"):
        rl.read(grpo_config(prompts=rows, columns={"answer": "glod"}))


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            r"{prompt}\nUse \boxed{} or \boxed{answer}",
            {"problem": "Q", "answer": "7"},
            "Q\nUse \\boxed{} or \\boxed{answer}",
        ),
        ("{question} {{x}} {{}}", VERL, "Q {x} {}"),
        (
            "{Topic}: {note}{meta.n} {choices}",
            {"topic": "{note}", "note": "", "meta": {"n": 1}, "choices": ["a"]},
            '{note}: 1 ["a"]',
        ),
        ("{prompt}", {"prompt": "Q"}, "Q"),
    ],
)
def test_a_prompt_template(grpo_config, template, row, expected):
    prompts, _ = rl.read(grpo_config(prompts=[row], prompt_template=template))
    assert prompts.items[0].row.prompt == conversation(expected)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"topic": "Q"}, {}, r"row 1: no prompt; the columns are \['topic'\].*--column.*--prompt-template"),
        ({"question": "Q", "choices": ["x", "y"]}, {}, "row 1: the question lacks its choices"),
        ({"question": "Q"}, {"prompt_template": "{topic}"}, "row 1: the prompt template names {topic}"),
        ({"question": "Q"}, {"prompt_template": "{{ question }}"}, "must name a column in single braces"),
        ({"prompt": "Q", "response": "A"}, {}, "needs a completion; --column question=prompt"),
        ({"question": "Q"}, {"chat_template": "./absent"}, "cannot load a chat template from ./absent"),
    ],
)
def test_what_is_refused_says_what_to_give(sft_config, row, settings, message):
    with pytest.raises(ValueError, match=message):
        supervised.read(sft_config(data=[row], **settings))


def test_a_base_model_is_given_a_chat_template(sft_config, models, tmp_path):
    (base := save_tiny(tmp_path / "base")).joinpath("chat_template.jinja").unlink()
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    settings = {"student": base, "data": [{"question": "Q", "answer": "A"}], "steps": 1}
    with pytest.raises(ValueError, match="--chat-template"):
        shown(sft_config(**settings))
    for template in models["student"], tmp_path / "own.jinja":
        assert shown(sft_config(chat_template=template, **settings)) == [f"{ASKED}[A<end>]"]
    assert shown(sft_config(prompt_template="{question}=", **settings)) == ["Q=[A<end>]"]
    run = sft_config(chat_template="plain", **settings)
    assert shown(run) == ["User:\nQ\n\nAssistant:\n[A<end>]"]
    saved = AutoTokenizer.from_pretrained(sft(run))
    assert saved.apply_chat_template(Q, tokenize=False, add_generation_prompt=True) == "User:\nQ\n\nAssistant:\n"


def test_a_run_opens_with_what_it_read_and_skipped(sft_config, grpo_config, tmp_path, capsys):
    rows = [{"instruction": "Q", "output": "A"}] * 10 + [
        {"instruction": "Q", "output": text} for text in ("", "a" * 600)
    ]
    rows += [{"conversations": []}, {"prompt": "a", "completion": "b", "label": False}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert len(supervised.read(sft_config(data=path)).items) == 10
    said = capsys.readouterr().err
    assert f"read 14 rows from {path}; they give 10 sequences" in said
    assert f"skipped 1 where the reply is empty, first {path}, line 11" in said
    assert f"skipped 1 that are too long, first {path}, line 12" in said
    assert f"{ASKED}[[A<end>]]" in said
    with pytest.raises(ValueError, match=r"line 12: \d+ tokens do not fit"):
        supervised.read(sft_config(data=path, overlong="refuse"))
    problems = [{"problem": "Q", "solution": BOXED}] * 2 + [{"problem": "Q", "solution": r"\boxed{}"}, {"problem": 7}]
    assert len(rl.read(grpo_config(prompts=problems, rewards=["math"], skip_bad_rows=True))[0].items) == 2
    assert "skipped 1 that cannot be read, first row 4: problem must be text" in capsys.readouterr().err


def test_named_sources_go_to_their_teachers_in_their_shares(models, tmp_path, monkeypatch):
    few = write_jsonl(tmp_path / "few.jsonl", [{"question": str(number), "teacher": "b"} for number in range(3)])
    many = write_jsonl(tmp_path / "many.jsonl", [{"prompt": str(number)} for number in range(10)])
    words = (
        f"distill --model {models['student']} --teacher a={models['a']} --teacher b={models['b']} --out {tmp_path}/run"
    )
    found = []
    monkeypatch.setattr(recipes, "distill", lambda config: found.append(distillation.read(config)))
    words += f" --prompts a={few} --prompts b={many} {many}"
    main(words.split())
    main(f"{words} --source-weight a=3 --source-weight b=2 --source-weight {many}=1".split())
    plain, weighted = found
    assert [prompt.teachers for prompt in plain.items] == [{"a": 1}] * 3 + [{"b": 1}] * 10 + [{"a": 0.5, "b": 0.5}] * 10
    assert sorted(number for _, number in plain.shuffled(0, 23)) == list(range(23))
    assert Counter(number for _, number in weighted.shuffled(0, 60)) == dict(enumerate([10] * 3 + [2] * 10 + [1] * 10))
    assert Counter(weighted.items[number].source for _, number in weighted.shuffled(6, 6)) == {
        "a": 3,
        "b": 2,
        str(many): 1,
    }
    assert plain.settings["prompts"] != weighted.settings["prompts"]
    for more, message in {
        "--source-weight a=1": "must name each of a, b",
        f"--prompts c={few}": "not a teacher",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(f"{words} {more}".split())


def test_teachers_read_the_teacher_prompt(config):
    rows = [{"question": "Q", "teacher_prompt": "Q, which is 7"}, {"question": "Q"}]
    prompts = distillation.read(config(prompts=rows, teacher_system_prompts={"b": "S"}))
    encode, hinted = prompts.tokenizer.encode, "<user>Q, which is 7<end><bot>"
    for number, teacher, read in (0, "a", hinted), (0, "b", f"system:S<end>{hinted}"), (1, "a", ASKED):
        sample = Sample.from_completion("a", encode(ASKED), encode("A<end>"), metadata={"number": number})
        seen = prompts.seen_by(teacher, sample)
        assert seen.token_ids.tolist() == encode(f"{read}A<end>")
        assert seen.token_ids[seen.loss_mask].tolist() == encode("A<end>")
    rows[0]["teacher_prompt"] = "Another"
    assert distillation.read(config(prompts=rows)).settings["prompts"] != prompts.settings["prompts"]
