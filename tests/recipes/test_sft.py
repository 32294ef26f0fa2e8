import csv
import json
import re
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from posttrain.chat import render
from posttrain.cli import main
from posttrain.recipes import Stopped, distill, estimate_memory, sft, supervised
from posttrain.training.policy import Policy
from tests import hub
from tests.ranks import on_ranks
from tests.recipes.conftest import CONVERSATIONS, conversation
from tests.recipes.support import assert_follows_plain_loop, assert_same_run, column, signal_at, trained_logits
from tests.saved_models import TOKENS, save_tiny
from tests.teachers.support import load


def plain_loss(model, samples):
    logits = torch.cat([trained_logits(model, sample, None) for sample in samples])
    return torch.nn.functional.cross_entropy(logits, torch.cat([s.token_ids[s.loss_mask] for s in samples]).long())


def shown(config):
    """Each example's text, with what is trained in brackets."""
    inputs, texts = supervised.read(config), []
    for _, ((ids, mask),) in inputs.items:
        tokens = inputs.tokenizer.convert_ids_to_tokens(ids.tolist())
        texts.append("".join(f"[{token}]" if trained else token for token, trained in zip(tokens, mask, strict=True)))
    return [text.replace("][", "") for text in texts]


def test_only_the_assistants_tokens_are_trained(sft_config):
    template = (
        "{% for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>'}.get(m.role, 'system:') }}"
        "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
    )
    assert shown(sft_config(chat_template_args={"chat_template": template})) == [
        "<user>Hi<end><bot>[Hello!<end>]",
        "system:Be brief<end><user>1+1?<end><bot>[2<end>]<user>And <end> 2+2?<end><bot>[4<end>]",
        "one two[ three<end>]",
        "<user>a<end><bot>b<end><user>c<end><bot>[d<end>]",
        "<user>Why?<end><bot>[Because.<end>]",
    ]


def test_steps_equal_a_plain_training_loop(sft_config, models, seen):
    sft(run := sft_config(micro_batch_tokens=30, eval_data=CONVERSATIONS))
    assert_follows_plain_loop(run, models["student"], seen, plain_loss)
    assert column(run, "tokens") == [sum(sample.trained_tokens for sample in step) for step in seen]
    held_out = [each.samples("", 0)[0] for each in supervised.read(sft_config()).items]
    for name, model in (("initial_eval_loss", models["student"]), ("eval_loss", run.out / "model")):
        (measured,) = filter(None, column(run, name))
        assert measured == pytest.approx(plain_loss(load(model), held_out).item(), rel=1e-5)


def test_each_row_has_its_own_effort(sft_config, v4_model):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "reasoning_content": "R"}]
    rows = [
        {"messages": messages, "effort": "Non-think"},
        {"messages": messages},
        {"messages": messages, "effort": "max"},
    ]
    texts = shown(run := sft_config(student=v4_model, data=rows, effort="high", steps=1))
    assert [re.sub(r"[\[\]]", "", text) for text in texts] == [
        render(messages, effort=e) for e in ("none", "high", "max")
    ]
    assert [re.search(r"\[(.*?)<\W*end", text)[1] for text in texts] == ["A", "R</think>A", "R</think>A"]
    saved = AutoTokenizer.from_pretrained(sft(run))
    assert saved.apply_chat_template(messages, tokenize=False) == render(messages)
    with pytest.raises(ValueError, match=r"row 3: \d+ tokens do not fit the window of effort 'max' \(20 tokens\)"):
        sft(sft_config("other", student=v4_model, data=rows, effort_windows={"max": 20}))


def test_overlong_sequences_and_epochs(sft_config, capsys):
    rows = [{"prompt": "ab", "completion": "c" * size} for size in (1, 20, 2)] + [
        {"prompt": "x" * 9, "completion": "y"}
    ]
    assert shown(sft_config(data=rows, max_length=6, overlong="skip")) == ["ab[c<end>]", "ab[cc<end>]"]
    assert shown(sft_config(data=rows, max_length=6, overlong="truncate")) == ["ab[c<end>]", "ab[cccc]", "ab[cc<end>]"]
    sft(run := sft_config(data=rows, max_length=6, overlong="truncate", steps=None, epochs=2, batch_size=2))
    assert sum(column(run, "tokens")) == 2 * (2 + 4 + 3)
    assert "truncated 1 that are too long, first row 2: 23 tokens" in capsys.readouterr().err


def test_by_default_all_the_data_is_trained_once(sft_config):
    sft(run := sft_config(steps=None, batch_size=1))
    assert sorted(column(run, "tokens")) == sorted(each.sequences[0][1].sum() for each in supervised.read(run).items)
    with pytest.raises(ValueError, match="steps or epochs, not both"):
        sft_config(steps=3, epochs=1)
    with pytest.raises(ValueError, match="there are no sequences"):
        sft(sft_config(data=[]))


def test_sharegpt_keeps_its_weights_and_its_system_column(sft_config):
    messages = [{"role": "system", "content": "Be brief"}, *conversation("a", "b", "c", "d")]
    messages[2]["weight"] = 0
    turns = [{"from": each["role"], "value": each["content"], "weight": each.get("weight")} for each in messages[1:]]
    texts = shown(sft_config(data=[{"conversations": turns, "system": "Be brief"}]))
    assert texts == shown(sft_config(data=[{"messages": messages}]))


def test_adding_tokens_copes_with_contradictory_sampling_settings(tmp_path):
    (save_tiny(tmp_path / "plain") / "generation_config.json").write_text('{"temperature": 0.5, "do_sample": false}')
    main(["add-tokens", str(tmp_path / "plain"), str(tmp_path / "new")])
    end = AutoTokenizer.from_pretrained(tmp_path / "new").eos_token_id
    assert load(tmp_path / "new").generation_config.eos_token_id == end


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"topic": "a"}, "no prompt; the columns are"),
        ({"prompt": "a"}, "needs a completion"),
        ({"messages": "hello"}, "not a JSON list of messages"),
        ({"messages": [{"role": "user"}, {"role": "assistant", "content": "a"}]}, "a message needs content"),
        ({"messages": conversation("a")}, "assistant"),
        ({"messages": conversation("a", "b" * 600)}, "do not fit the context of the student .* skip or truncate"),
    ],
)
def test_a_bad_row_stops_the_run_before_it_starts(sft_config, row, message):
    with pytest.raises(ValueError, match=f"^row 2: .*{message}"):
        sft(run := sft_config(data=[CONVERSATIONS[0], row]))
    assert not run.out.exists()


def test_a_loss_that_is_not_finite_names_its_row(sft_config, tmp_path):
    weights = load_file(path := save_tiny(tmp_path / "model") / "model.safetensors")
    weights["model.embed_tokens.weight"][TOKENS.index("!")] = torch.nan
    save_file(weights, path)
    rows = [{"prompt": prompt, "completion": "b"} for prompt in ("a" * 9, "a", "!", "c")]
    settings = {"max_length": 4, "overlong": "skip", "batch_size": 3, "micro_batch_tokens": 3}
    with pytest.raises(FloatingPointError, match="row 3"):
        sft(sft_config(student=path.parent, data=rows, **settings))


def test_every_kind_of_file_gives_the_same_examples(sft_config, tmp_path):
    rows = CONVERSATIONS[:2]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n\r\n".join(json.dumps({"Messages": r["messages"]}) for r in rows))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "messages"], *([1, json.dumps(r["messages"])] for r in rows)])
    padded = [{"messages": [each | {"tool_calls": None, "weight": None} for each in r["messages"]]} for r in rows]
    pq.write_table(pa.Table.from_pylist(padded), tmp_path / "a.parquet")
    for name in ("a.jsonl", "a.csv", "a.parquet"):
        assert shown(sft_config(data=tmp_path / name)) == shown(sft_config(data=rows))


def test_it_stops_and_goes_on_with_the_same_bits(sft_config, config, monkeypatch):
    sft(unbroken := sft_config("unbroken", steps=20))
    signal_at(monkeypatch, [(Policy, "backward")], 5, signal.SIGTERM)
    with pytest.raises(Stopped, match="after step 5"):
        sft(sft_config(steps=20))
    with pytest.raises(ValueError, match=r"data was .* digest"):
        sft(sft_config(steps=20, data=CONVERSATIONS[::-1]))
    with pytest.raises(ValueError, match="holds a run of sft"):
        distill(config())
    sft(stopped := sft_config(steps=20))
    assert_same_run(unbroken, stopped)


def train(rank, *configs):
    for config in configs:
        sft(config)


@pytest.mark.sweep
def test_two_ranks_give_what_one_does(sft_config, models):
    cases = {"plain": {"batch_size": 3, "eval_data": CONVERSATIONS[:1]}, "qat": {"student": models["moe"], "qat": True}}
    on_ranks(2, train, *(sft_config(f"two {name}", **options) for name, options in cases.items()))
    for name, options in cases.items():
        sft(one := sft_config(f"one {name}", **options))
        assert_same_run(one, two := sft_config(f"two {name}", **options), exact=False)
        if one.eval_data:
            assert column(two, "eval_loss")[-1] == pytest.approx(column(one, "eval_loss")[-1], rel=1e-4)


def test_the_command(sft_config, models, tmp_path, capsys):
    (tmp_path / "data.json").write_text(json.dumps(CONVERSATIONS))
    (tmp_path / "run.toml").write_text(f'model = "{models["a"]}"\nsteps = 3\nbatch_size = 4\nlr = 1e-3\n')
    words = f"sft --config {tmp_path}/run.toml --model {models['student']} --data {tmp_path}/data.json --device cpu"
    main([*words.split(), "--out", str(tmp_path / "run"), "--dry-run"])
    assert "sampler" not in capsys.readouterr().out
    main([*words.split(), "--out", str(tmp_path / "run")])
    sft(expected := sft_config("python"))
    assert_same_run(expected, sft_config())
    assert "teachers" not in estimate_memory(expected)


@pytest.mark.download
def test_a_real_model_and_its_template(sft_config):
    messages = conversation("Capital of France?", "Paris.", "And of Peru?", "Lima.")
    run = sft_config(student=hub.download(hub.INSTRUCT), data=[{"messages": messages}])
    inputs = supervised.read(run)
    ((ids, mask),) = inputs.items[0].sequences
    assert inputs.tokenizer.decode(ids[mask]) == "Paris.<|im_end|>Lima.<|im_end|>"
    assert inputs.tokenizer.decode(ids) == inputs.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
