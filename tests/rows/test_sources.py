"""Where rows come from. The folders are laid out as the hub's data sets of these names are."""

import bz2
import gzip
import json
import lzma
import re
import zipfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posttrain.rows import sources
from posttrain.rows.sources import find_sources
from tests.rows.support import prompt_rows, write_jsonl

CARD = """- config_name: {0}
  data_files:
  - split: train
    path: {0}/train-*
  - split: test
    path: {0}/test-*
"""


def prompts(source, held_out=False):
    return [row.prompt for row in prompt_rows(source, held_out)]


def write_parquet(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist([{"prompt": text} for text in texts]), path)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for name, configs in {"gsm8k": ("main", "socratic"), "math": ("algebra", "geometry")}.items():
        for config in configs:
            for split in "train", "test":
                write_parquet(root / name / config / f"{split}-00000-of-00001.parquet", f"{config} {split}")
        (root / name / "README.md").write_text(f"---\nconfigs:\n{''.join(map(CARD.format, configs))}---\n")
    for split in "train_sft", "test_sft", "train_gen", "test_gen":
        for shard in range(2):
            write_parquet(
                root / "ultrachat" / "data" / f"{split}-0000{shard}-of-00002-a3ec.parquet", f"{split} {shard}"
            )
    write_jsonl(root / "MATH-500" / "test.jsonl", [{"prompt": "only"}])
    return root


@pytest.fixture(params=["folder", "hub"])
def place(request, sets, monkeypatch):
    """What goes before a data set's name. The stand-in for the hub serves the folders."""
    if request.param == "folder":
        return f"{sets}/"

    def served(function):
        return lambda name, *words, revision: function(str(sets / name.removeprefix("org/")), *words)

    for name in "load_dataset", "load_dataset_builder", "get_dataset_config_names":
        monkeypatch.setattr(datasets, name, served(getattr(datasets, name)))
    return "org/"


def test_configs_and_splits(place):
    assert prompts(f"{place}gsm8k") == ["main train"]
    assert prompts(f"{place}gsm8k", held_out=True) == prompts(f"{place}gsm8k:test") == ["main test"]
    assert prompts(f"{place}gsm8k:socratic") == ["socratic train"]
    assert prompts(f"{place}math:geometry:test") == ["geometry test"]
    assert prompts(f"{place}ultrachat") == ["train_sft 0", "train_sft 1"]
    assert prompts(f"{place}ultrachat[:1]", held_out=True) == ["test_sft 0"]
    assert prompts(f"a={place}ultrachat:train_gen[1:]") == ["train_gen 1"]
    assert prompts(f"{place}MATH-500") == ["only"]
    assert prompts(f"{place}math") == ["algebra train", "geometry train"]
    assert prompts(f"{place}math:test") == ["algebra test", "geometry test"]
    assert prompts(f"{place}gsm8k:all:test") == ["main test", "socratic test"]
    assert find_sources(f"{place}math")[0].choice == "config algebra + geometry, split train"
    with pytest.raises(ValueError, match="calculus"):
        prompts(f"{place}math:calculus:test")
    with pytest.raises(ValueError, match=r"no config or split 'dev'; its splits are train, test$"):
        prompts(f"{place}gsm8k:dev")
    assert re.search(r"gsm8k.*main.*train.*row 1$", prompt_rows(f"{place}gsm8k")[0].place)


def test_many_configs_are_read_together_only_when_asked(place, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_CONFIGS", 1)
    with pytest.raises(ValueError, match=r"math: add :CONFIG to the name, with all or one of algebra, geometry$"):
        prompts(f"{place}math")
    assert prompts(f"{place}math:all") == ["algebra train", "geometry train"]


def test_a_folder_without_a_card_has_configs_and_splits_by_its_names(tmp_path):
    for name in "main/train", "main/test", "socratic/train", "chat/train_sft", "chat/train_gen", "chat/test_sft":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    assert prompts(f"{tmp_path}:main") == ["main/train"]
    assert prompts(f"{tmp_path}:main:test") == prompts(f"{tmp_path}:main", held_out=True) == ["main/test"]
    for name in "by split/test/test-0", "by split/test/extra":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}])
    assert len(prompts(f"{tmp_path}/by split:test")) == 2
    assert prompts(tmp_path / "chat") == ["chat/train_sft"]
    assert prompts(f"{tmp_path}/chat:train_gen") == ["chat/train_gen"]


@pytest.mark.parametrize("name", ["lr=1", "12:30", "set[v1]", "a=b:c[1:2]"])
def test_a_path_may_have_the_signs_that_a_source_is_written_with(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / name / "train[1].jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    write_jsonl(tmp_path / name / "test-0.jsonl", [{"prompt": "c"}])
    write_jsonl(tmp_path / "set1" / "test-0.jsonl", [{"prompt": "what a glob would match"}])
    assert prompts(f"{name}:test") == prompts(f"{name}/test-[0-3].jsonl") == prompts(f"x={name}/te*") == ["c"]
    assert prompts(f"{name}/train[1].jsonl[1:]") == prompts(f"{name}/*[1].jsonl[1:]") == ["b"]
    assert [(row.source, row.prompt) for row in prompt_rows(f"x={name}:train[:1]")] == [("x", "a")]
    datasets.Dataset.from_list([{"prompt": "d"}]).save_to_disk("saved")
    assert prompts((tmp_path / "saved").rename(tmp_path / name / "saved")) == ["d"]


@pytest.mark.parametrize("secret", ["me:hunter2@", "me:hun@ter2@", "KEY:hun/ter2@", "hunter2@"])
def test_a_source_is_named_without_its_credentials(monkeypatch, secret):
    monkeypatch.setattr(sources, "_downloaded", lambda url: ())
    (source,) = find_sources(f"memory://{secret}set/a.jsonl?signature={'hunter2' * 50}[:5]")
    assert source.name == source.where == "memory://set/a.jsonl[:5]"
    assert find_sources("hf://datasets/org/set@main/a.json")[0].name == "hf://datasets/org/set@main/a.json"


def test_both_of_arrows_formats(tmp_path):
    table = pa.Table.from_pylist([{"prompt": "a"}, {"prompt": "b"}])
    for open_writer in pa.ipc.new_file, pa.ipc.new_stream:
        with open_writer(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
        (tmp_path / "a.arrow.gz").write_bytes(gzip.compress((tmp_path / "a.arrow").read_bytes()))
        assert prompts(tmp_path / "a.arrow") == prompts(tmp_path / "a.arrow.gz") == ["a", "b"]


def test_an_archive_of_several_files_is_not_read_in_part(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.jsonl.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}.jsonl", '{"prompt": "a"}')
    with pytest.raises(ValueError, match="several entries"):
        prompts(tmp_path / "a.jsonl.zip")


def test_a_hub_that_cannot_be_reached_gives_one_line(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match=r"^org/absent: [^\n]*reach[^\n]*$"):
        find_sources("org/absent")


def test_a_data_sets_script_is_never_run(tmp_path, sets):
    write_jsonl(tmp_path / "set" / "main" / "train-0.jsonl", [{"prompt": "a"}])
    (tmp_path / "set" / "README.md").write_text((sets / "gsm8k" / "README.md").read_text())
    (tmp_path / "set" / "set.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="script"):
        find_sources(tmp_path / "set")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zstd", "lz4", "zip"])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_compressed_files(tmp_path, kind, suffix):
    write_parquet(tmp_path / "plain", "a", "é")
    texts = {"jsonl": '{"prompt": "a"}\n{"prompt": "é"}\n', "csv": "\nprompt\na\né\n"}
    content, path = texts.get(kind, "").encode() or (tmp_path / "plain").read_bytes(), tmp_path / f"a.{kind}.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"a.{kind}", content)
    elif module := {"gz": gzip, "bz2": bz2, "xz": lzma}.get(suffix):
        path.write_bytes(module.compress(content))
    else:
        path.write_bytes(pa.compress(content, {"zst": "zstd"}.get(suffix, suffix), asbytes=True))
    rows = prompt_rows(path)
    assert [row.prompt for row in rows] == ["a", "é"]
    assert rows[1].place == f"{path}, " + {"jsonl": "line 2", "csv": "line 4", "parquet": "row 2"}[kind]
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        prompt_rows(path)


def test_folders_and_globs(tmp_path):
    folder = tmp_path / "set [1]"
    write_jsonl(folder / "b.jsonl", [{"prompt": "b"}])
    write_jsonl(folder / "test.jsonl", [{"prompt": "held out"}])
    write_parquet(folder / "split=x" / "c.parquet", "c")
    (folder / "a.csv").write_text("prompt\na\n")
    (folder / "README.md").write_text("About")
    write_jsonl(folder / ".hidden" / "d.jsonl", [{"prompt": "d"}])
    assert prompts(folder) == ["a", "b", "c"]
    assert prompts(folder, held_out=True) == prompts(f"{folder}:test") == ["held out"]
    assert prompts(f"{tmp_path}/*/*") == ["a", "b", "held out"]
    assert prompts(f"{tmp_path}/**/split=*/*.parquet") == prompts(folder / "split=x" / "c.parquet") == ["c"]
    write_jsonl(folder / "b.jsonl", [{"prompt": "b"}, {"prompt": 7}])
    with pytest.raises(ValueError, match=r"set \[1\]/b.jsonl, line 2: prompt must be text"):
        prompts(folder)


def test_what_datasets_saved_or_holds(tmp_path):
    tables = {split: datasets.Dataset.from_list([{"prompt": split}]) for split in ("test", "train")}
    (both := datasets.DatasetDict(tables)).save_to_disk(tmp_path / "both")
    tables["test"].save_to_disk(tmp_path / "one")
    assert prompts(tmp_path / "both") == prompts(both) == ["train"]
    assert (
        prompts(tmp_path / "both", True) == prompts(tmp_path / "one") == prompts(f"{tmp_path}/one/*.arrow") == ["test"]
    )


def test_a_url(tmp_path):
    fsspec.filesystem("memory").pipe(
        f"/{tmp_path.name}/a.json.gz", gzip.compress(json.dumps([{"prompt": "a"}]).encode())
    )
    assert prompts(f"memory://{tmp_path.name}/*.json.gz") == ["a"]


def test_several_sources_and_their_names(tmp_path):
    a, b = (write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name}]) for name in "ab")
    rows = prompt_rows([f"x={a}", b, [{"prompt": "c"}], f"x={b}"])
    assert [(row.source, row.prompt) for row in rows] == [("x", "a"), ("x", "b"), (str(b), "b"), ("rows", "c")]
    assert [row.place for row in prompt_rows({"x": [{"prompt": "c"}], "y": a})] == ["x, row 1", f"{a}, line 1"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent/a.jsonl", "absent/a.jsonl: no such file"),
        ("here/absent", "here/absent: no such file"),
        ("here/*.csv", "no file matches"),
        ("here", "the folder has no .jsonl"),
        ("a.jsonl:test", "a file has no configs or splits"),
        ("", "expected a file"),
        ({}, "no sources"),
        (7, "a source is a file"),
    ],
)
def test_a_bad_source_gives_one_line(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(ValueError, match=re.escape(message)):
        find_sources(source)
