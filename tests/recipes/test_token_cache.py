"""The token cache, with its threshold lowered so that a few rows go through it."""

import datetime
import json
import os
import shutil
import signal
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posttrain.recipes import distillation, dry_run, rl, supervised
from posttrain.training import shuffle, tokenized
from posttrain.training.dataset import Dataset
from tests.recipes.conftest import CONVERSATIONS, PROMPTS
from tests.rows.support import write_jsonl
from tests.saved_models import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Calling it lowers the threshold. It gives the places of the rows that this process tokenizes."""
    monkeypatch.setenv("POSTTRAIN_CACHE", str(tmp_path / "cache"))
    encoded, encode = [], Dataset._encode_row
    monkeypatch.setattr(Dataset, "_encode_row", lambda *given: encoded.append(given[-1][0]) or encode(*given))

    def lower(cores=1):
        for name, value in {"_FEW_ROWS": 2, "_ROWS_PER_CHUNK": 3, "workers": lambda shared: cores}.items():
            monkeypatch.setattr(tokenized, name, value)
        encoded.clear()
        return encoded

    return lower


def whole(dataset):
    rows = [getattr(item, "row", None) for item in dataset.items]
    cells = [[(type(value), value) for value in row.columns.original.values()] for row in rows if row]
    with np.printoptions(threshold=10**6):
        return repr(list(dataset.items)), cells, dataset.settings, dataset.longest_samples(), dataset.describe()


def in_child(function):
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def test_cached_rows_equal_those_in_memory(cache, config, grpo_config, sft_config, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n" + 'Q,"[3, 2]"\n' * 7)
    odd = {"prompt": "a", "day": datetime.date(2020, 1, 2), "raw": b"\xff", "exact": Decimal("0.10"), "odd": {"\0": 1}}
    pq.write_table(pa.Table.from_pylist([odd] * 5), tmp_path / "a.parquet")
    prompts = [row | {"completion": "c", "teacher_prompt": "t"} for row in PROMPTS * 2]
    reads = [
        lambda: supervised.read(sft_config(data=CONVERSATIONS * 3, max_length=12, overlong="truncate")),
        lambda: distillation.read(config(prompts=prompts, eval_prompts=PROMPTS, teacher_warmup_steps=1)),
        lambda: rl.read(grpo_config(prompts=[tmp_path / "a.csv", tmp_path / "a.parquet"]))[0],
    ]
    expected = [whole(read()) for read in reads]
    assert not (tmp_path / "cache").exists()
    cache(cores=2)
    assert [whole(read()) for read in reads] == expected
    encoded = cache()
    assert [whole(read()) for read in reads] == expected
    assert not encoded
    assert tokenized.cache_folder().stat().st_mode & 0o077 == 0
    cache(cores=2)
    with pytest.raises(ValueError, match=r"^row 16: a prompt needs a completion$"):
        supervised.read(sft_config(data=[*CONVERSATIONS * 3, {"prompt": "a"}]))
    assert not list(tokenized.cache_folder().rglob("*.partial"))


def test_the_cache_is_never_stale(cache, grpo_config, models, tmp_path, monkeypatch):
    student, path = shutil.copytree(models["student"], tmp_path / "model"), tmp_path / "a.jsonl"
    write_jsonl(path, [{"question": "a"}] * 3)

    def is_tokenized(**settings):
        encoded = cache()
        rl.read(grpo_config(student=student, prompts=path, **settings))
        return bool(encoded)

    assert is_tokenized()
    assert not is_tokenized(out="other", lr=0.5, seed=1, batch_size=3)
    for settings in {"max_new_tokens": 3}, {"prompt_template": "{question}!"}, {"chat_template_args": {"a": 1}}:
        assert is_tokenized(**settings)
    times = path.stat()
    os.utime(write_jsonl(path, [{"question": "b"}] * 3), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert is_tokenized()
    rules = json.loads((student / "tokenizer.json").read_text())
    (student / "tokenizer.json").write_text(json.dumps(rules | {"normalizer": {"type": "Lowercase"}}))
    assert is_tokenized()
    (student / "chat_template.jinja").write_text("{{ strftime_now('%d') }}" + TEMPLATE)
    assert is_tokenized()
    assert not is_tokenized()
    monkeypatch.setattr("posttrain.training.dataset.first_date", lambda out: datetime.date(2020, 1, 1))
    assert is_tokenized()
    monkeypatch.setattr(tokenized, "_code_version", lambda: ["another"])
    assert is_tokenized()


def test_kills_damage_and_ranks_that_start_together(cache, sft_config, tmp_path, monkeypatch):
    run = sft_config(data=write_jsonl(tmp_path / "a.jsonl", CONVERSATIONS))
    expected, encoded = whole(supervised.read(run)), cache()

    def killed():
        monkeypatch.setattr(tokenized, "sync_path", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        supervised.read(run)

    def rank():
        assert whole(supervised.read(run)) == expected
        with (tmp_path / "counts").open("a") as counts:
            counts.write(f"{len(encoded)} ")

    assert os.waitpid(in_child(killed), 0)[1] == signal.SIGKILL
    assert [os.waitpid(child, 0)[1] for child in [in_child(rank) for _ in range(3)]] == [0] * 3
    assert sorted((tmp_path / "counts").read_text().split()) == ["0", "0", "5"]
    (folder,) = (path.parent for path in tokenized.cache_folder().rglob("index"))
    for name in "index", "summary.json", "records":
        (folder / name).write_bytes((folder / name).read_bytes()[:-1])
        assert whole(supervised.read(run)) == expected
    (folder / "records").write_bytes((folder / "records").read_bytes().replace(b"line 1", b"line 7"))
    with pytest.raises(OSError, match="damaged"):
        supervised.read(run)
    assert whole(supervised.read(run)) == expected


def test_what_cannot_be_cached_stays_in_memory(cache, grpo_config, tmp_path, capsys):
    cache(cores=2)
    prompts, _ = rl.read(grpo_config(prompts=({"prompt": "a", "set": {1}} for _ in range(5))))
    assert prompts.items[4].row.columns["set"] == {1}
    (tmp_path / "cache").touch()
    assert len(rl.read(grpo_config())[0].items) == len(PROMPTS)
    assert "cannot be cached" in capsys.readouterr().err


def test_a_restart_reads_no_row_but_the_first(cache, grpo_config, monkeypatch):
    rows = [{"question": "Q", "answer": "7"}] * 9
    cache()
    rl.read(run := grpo_config(prompts=rows, rewards=["math"]))
    read, record = [], tokenized.Cached.record
    monkeypatch.setattr(tokenized.Cached, "record", lambda *given: read.append(given[1]) or record(*given))
    dry_run(run)
    assert read == [0]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^row 1: reward 'f' needs the column 'tests'"):
            rl.read(grpo_config(prompts=rows, rewards={"f": lambda completion, tests: 0}))


@pytest.mark.parametrize("count", [1, 5, 16, 17, 1000])
def test_the_computed_order_has_each_row_once_in_an_epoch(monkeypatch, count):
    monkeypatch.setattr(shuffle, "_MOST_LISTED", 0)
    first, second = ([shuffle.shuffled_index(at + start, count, "3") for at in range(count)] for start in (0, count))
    assert sorted(first) == sorted(second) == list(range(count))
    if count == 1000:
        assert np.abs(np.corrcoef([range(count), first, second, np.roll(first, 1)])[np.triu_indices(4, 1)]).max() < 0.1


def test_weighted_turns_keep_their_shares_in_every_stretch():
    weights, counts = [0.61, 0.004, 0.3, 0.086], Counter()
    for place in range(1000):
        source, turn = shuffle.weighted_turn(place, weights)
        assert turn == counts[source]
        counts[source] += 1
        assert all(abs(counts[index] - weight * (place + 1)) < 2 for index, weight in enumerate(weights))
