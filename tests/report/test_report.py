"""Kept replies as text, in a terminal and in the page."""

import io
import json
import os
import random
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from posttrain import __version__
from posttrain.cli import main
from posttrain.report import page, write_report
from posttrain.training.metrics import MetricsLog
from posttrain.training.replies import Reply, Speller, read_replies, step_name, write_replies

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\">[bold red]:smile:[/] &amp; $x{}$"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m\r\x08\u202e\ud800"


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("ł", "å"), ("Ġ", "a")]  # the first joins the end of one Chinese character to the start of the next
    vocabulary = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def byte_fallback():
    """As Llama 2's: it drops the space in front of a text."""
    vocabulary = {token: id for id, token in enumerate(["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_characters_that_span_tokens_read_properly(make):
    tokenizer, draw = make(), random.Random(0)
    speller = Speller(tokenizer)
    for _ in range(50):
        text = "".join(draw.choices(["你好", "🐱", "é", " a", " ", ".", "\n", "\N{REPLACEMENT CHARACTER}"], k=30))
        prompt_ids, ids = tokenizer.encode("a"), tokenizer.encode("a" + text)
        reply = speller.reply("id", prompt_ids, ids[1:], kl=[1.0] * (len(ids) - 1))
        assert (reply.prompt, reply.reply) == ("a", text)
        assert all(span.text and span.kl == len(span.positions) for span in reply.spans())
    assert [len(span.positions) for span in speller.reply("id", ids[:1], tokenizer.encode("a🐱.")[1:]).spans()] == [
        4,
        1,
    ]
    cat, other = tokenizer.encode("a🐱")[1:], tokenizer.encode("a🐶")[-1]
    assert speller.in_place_of(cat)(3, other) == "🐶"


def test_bytes_that_are_no_text_read_as_the_tokenizer_has_them():
    tokenizer, draw = byte_level(), random.Random(0)
    for ids in (draw.choices(range(len(tokenizer)), k=40) for _ in range(50)):
        assert "".join(Speller(tokenizer).pieces(ids)) == tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def hostile(text):
    choices = [[text, 0.5, False], [text, 0.25, True]]
    preferences = [{"position": 1, "student": choices, "teachers": {text: choices}}]
    texts = dict.fromkeys(("id", "prompt", "place", "error"), text)
    tokens = {"reply": "ok" + text, "token_lengths": [2, len(text)], "kl": [0.0, 3.0], "preferences": preferences}
    return Reply(**texts, **tokens, teachers={text: 1.0}, rewards={text: 1.0, "other": None})


def make_run(folder, steps=2, text=MARKUP + ESCAPES):
    folder.mkdir(parents=True)
    rows = [{"step": step, "loss": 1 / step, MARKUP: step, "odd": float("nan")} for step in range(1, steps + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for step in range(1, steps + 1):
        write_replies(folder, step_name(step, False), [hostile(text)])
    return folder


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_models_text_does_nothing_in_a_terminal(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    monkeypatch.setattr(output, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    main(["samples", str(make_run(tmp_path / "run"))])
    printed = output.getvalue()
    assert MARKUP + r"\x1b]0;title\x07\x1b[2J\x9b1m\r\x08\u202e\ud800" in printed
    assert "step 2" in printed and "step 1" not in printed and "KL 3.00 at token 1" in printed
    assert not any(code in printed for code in ("\x1b]", "\x1b[2J", *"\x07\x9b\r\x08\u202e"))
    assert ("\x1b[" in printed) == is_terminal


def test_missing_damaged_and_newer_samples_are_named(tmp_path, capsys):
    run = make_run(tmp_path / "run")
    with pytest.raises(SystemExit, match="no samples of step 7; it has steps 1 to 2"):
        main(["samples", str(run), "--step", "7"])
    for line, message in {
        '{"format": 2}': "has format 2, and this release reads 1",
        '{"format": 1, "id": "a", "prompt": "b", "repl': "line 1 of .* is damaged",
        '{"format": 1, "id": "a", "prompt": "b", "reply": 5}': "line 1 of .* is damaged",
        '{"format": 1, "id": "a", "prompt": "b", "reply": "c", "preferences": [{"position": 3}]}': "is damaged",
    }.items():
        (run / "replies" / "step-000002.jsonl").write_text(line)
        with pytest.raises(SystemExit, match=message):
            main(["samples", str(run)])
    assert [replies["step"] for replies in data_of(page.write_page([run], run / "page"))["runs"][0]["sets"]] == [1]
    assert "is damaged" in capsys.readouterr().err


def test_replies_of_format_1_open():
    """Never make this file again."""
    (reply,) = read_replies(Path(__file__).with_name("format_1.jsonl"))
    assert "".join(span.text for span in reply.spans()) == reply.reply
    assert reply.mean_kl > 0 and reply.preferences[0]["teachers"]["large"]


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def data_of(path):
    return json.loads(next(text for text in Elements(path.read_text()).texts if text.startswith('{"runs"')))


def test_one_page_holds_several_runs_and_no_element_of_theirs(tmp_path):
    runs = [make_run(tmp_path / name / "run") for name in "ab"]
    main(["report", *map(str, runs), "--out", str(tmp_path / "both")])
    assert (tmp_path / "both" / "report.png").read_bytes().startswith(b"\x89PNG")
    path = tmp_path / "both" / "report.html"
    assert set(Elements(path.read_text()).tags) == {"html", "meta", "title", "style", "body", "noscript", "script"}
    data = data_of(path)
    assert [run["name"] for run in data["runs"]] == ["a/run", "b/run"]
    assert data["runs"][1]["curves"] == {"step": [[1, 1], [2, 2]], "loss": [[1, 1], [2, 0.5]], MARKUP: [[1, 1], [2, 2]]}
    assert data["runs"][0]["sets"][0]["replies"][0]["spans"][1][0].startswith(MARKUP)


def test_accuracies_are_sorted_into_panels_and_a_teachers_holds_throughout(tmp_path):
    scores = dict.fromkeys(["pass@1", "pass@1_low", "pass@1_high", "maj@4", "pass@1/gsm8k", "pass@4/gsm8k"], 0.5)
    first = {f"initial_eval_{name}": value for name, value in (scores | {"teacher/math/pass@1": 0.9}).items()}
    rows = [{"step": 1, **first}, {"step": 2, **{f"eval_{name}": value for name, value in scores.items()}}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = data_of(write_report([tmp_path])[1])
    assert [names for _, names in data["panels"]] == [
        ["eval_pass@1", "eval_maj@4"],
        ["eval_pass@1/gsm8k", "eval_teacher/math/pass@1"],
    ]
    assert data["runs"][0]["curves"]["eval_teacher/math/pass@1"] == [[0, 0.9], [2, 0.9]]


def test_the_console_has_a_line_for_each_source_and_teacher(tmp_path, capsys):
    results = {"pass@1": 0.5, "kl/a": 2, "pass@1/org/set": 0.25, "maj@4/org/set": 1, "teacher/a/pass@1": 0.75}
    MetricsLog(tmp_path).announce(0, results, None)
    assert capsys.readouterr().err.splitlines() == [
        "held out, before training: pass@1 0.5, kl/a 2",
        "held out, before training, org/set: pass@1 0.25, maj@4 1",
        "held out, before training, teacher a: pass@1 0.75",
    ]


def test_the_page_of_a_long_run_is_bounded_and_has_its_first_and_last_step(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_REPLY_BYTES", 100_000)
    path = page.write_page([make_run(tmp_path / "run", 40, "x" * 1000)], tmp_path / "page")
    steps = [replies["step"] for replies in data_of(path)["runs"][0]["sets"]]
    assert (steps[0], steps[-1]) == (1, 40) and 2 < len(steps) < 10


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_a_models_text_stays_text(tmp_path):
    *_, path = write_report([make_run(tmp_path / "run")])
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", path.as_uri()]
    shown = Elements(subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout)
    assert "polyline" in shown.tags and "img" not in shown.tags and shown.tags.count("script") == 2
    assert "run · posttrain" in shown.texts
    assert sum(text.startswith(MARKUP) for text in shown.texts) >= 5


def test_the_version_and_the_samples_need_no_torch(tmp_path):
    code = "import sys; from posttrain.cli import main; main(['--version']); main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "samples", str(make_run(tmp_path / "run"))]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert words[:2] == ["posttrain", __version__] and "torch" not in words
