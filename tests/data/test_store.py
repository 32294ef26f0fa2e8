import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

from posttrain.data import Sample, Store
from tests.data.samples import assert_same, random_samples, version_1_samples, with_fields

# Three writers append at once. The last stops for good with a shard written and not yet published.
WRITERS = """
import os, sys, time
from posttrain.data import Sample, Store
assert "transformers" not in sys.modules
children = []
for name in "ab":
    if not (child := os.fork()):
        break
    children.append(child)
else:
    name = "c"
with Store(sys.argv[1]).writer(shard_bytes=2000) as writer:
    for index in range(60):
        writer.append(Sample.from_completion(f"{name}{index}", [ord(name)], [index] * 9))
if name != "c":
    os._exit(0)
assert not any(os.waitpid(child, 0)[1] for child in children)
os.fsync = lambda _: (print("writing", flush=True), time.sleep(100))
Store(sys.argv[1]).write([Sample.from_completion("lost", [1], [2])])
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def read_all(store):
    return store.read(store.metadata())


def test_a_store_of_version_1_opens():
    store = Store(Path(__file__).with_name("store_v1"))
    assert_same(read_all(store), version_1_samples())
    table = store.metadata(["level"]).select(["length", "trained_tokens", "level"])
    assert table.to_pydict() == {"length": [4, 4, 3], "trained_tokens": [2, 1, 2], "level": [2, None, 7]}


def test_samples_come_back_as_they_went_in(store):
    store.write(version_1_samples())
    assert_same(read_all(store), version_1_samples())
    assert_same(store.read(store.metadata().filter(pc.field("reward") < 0)), version_1_samples()[1:2])


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool, torch.int16, torch.uint64]
)
def test_fields_of_any_dtype_shape_and_stride(store, dtype, length):
    values = torch.randint(9, (length, 3, 4)).to(dtype)
    fields = {"whole": values, "strided": values[:, 1, 2], "turned": values.mT, "empty": values[:, :0]}
    samples = random_samples([length] * 2, fields=fields)
    store.write(samples)
    assert_same(read_all(store), samples)
    rows = store.metadata()
    assert store.gather(rows, store.kinds(rows))["fields/turned"].tolist() == values.mT.tolist() * 2


def test_plain_arrow_reads_a_shard_as_documented(store):
    store.write(version_1_samples()[:2])
    table = pa.ipc.open_file(next(store.folder.glob("*.arrow"))).read_all()
    assert table.schema.metadata == {b"posttrain.samples.version": b"1"}
    assert table.schema.field("fields/routing").metadata == {b"dtype": b"uint8", b"shape": b"[2, 2]"}
    assert np.frombuffer(table["token_ids"][1].as_py(), "<i4").tolist() == [5, 6, 9, 150_000]


def test_concurrent_and_killed_writers_leave_whole_samples(store):
    with subprocess.Popen([sys.executable, "-c", WRITERS, store.folder], stdout=subprocess.PIPE) as writers:
        try:
            while not store.folder.exists() or len(store.metadata()) < 180:
                assert writers.poll() is None
                time.sleep(0.02)
            assert writers.stdout.readline() == b"writing\n"
            store.writer()
            assert len(list(store.folder.glob(".*.partial"))) == 1, "a live writer's file must stay"
        finally:
            writers.kill()
    found = {sample.id: sample.token_ids.tolist() for sample in read_all(store)}
    assert found == {f"{name}{index}": [ord(name)] + [index] * 9 for name in "abc" for index in range(60)}
    store.writer()
    assert not list(store.folder.glob(".*.partial"))


def test_a_failed_flush_loses_nothing(store, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    samples, writer = random_samples([4, 5]), store.writer()
    writer.append(samples[0])
    with monkeypatch.context() as patch, pytest.raises(OSError) as failure:
        patch.setattr(pa.ipc, "new_file", full)
        writer.flush()
    assert [path.name for path in store.folder.iterdir()] == [".lock"]
    writer.append(samples[1])
    writer.flush()
    assert_same(read_all(store), samples)
    assert failure.value.errno == 28


def test_neither_side_can_change_what_is_stored(store):
    (sample,) = random_samples([6])
    expected = replace(sample, token_ids=sample.token_ids.clone())
    with store.writer() as writer:
        writer.append(sample)
        sample.token_ids.zero_()
    read_all(store)[0].token_ids.zero_()
    assert_same(read_all(store), [expected])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_samples_are_mapped_until_they_are_dropped(store):
    store.write(with_fields(random_samples([9, 7])))
    rows = store.metadata()
    samples = store.read(rows)
    (mapping,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(store.folder) in line)
    low, high = (int(address, 16) for address in mapping.split()[0].split("-"))
    assert low < samples[1].fields["hidden"].data_ptr() < high
    del samples
    assert str(store.folder) not in Path("/proc/self/maps").read_text()


def test_only_wholly_consumed_shards_are_dropped(store):
    samples = random_samples([3, 4, 5, 6])
    store.write(samples[:2])
    store.write(samples[2:])
    rows, held = store.metadata(), read_all(store)
    assert store.drop(rows.take([0, 1, 2, 2])) == 1
    assert_same(read_all(store), samples[2:])
    with pytest.raises(ValueError, match="dropped"):
        store.read(rows)
    assert (store.drop(rows), store.drop(rows), read_all(store)) == (1, 0, [])
    assert_same(held, samples)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 3}, "id must be a string"),
        ({"group": "\ud800"}, "surrogate"),
        ({"token_ids": torch.tensor([1, -100])}, "token ids"),
        ({"token_ids": torch.tensor([1, 1 << 31])}, "token ids"),
        ({"token_ids": torch.zeros(0, dtype=torch.long), "loss_mask": torch.zeros(0, dtype=torch.bool)}, "no tokens"),
        ({"token_ids": torch.zeros(2)}, "integers"),
        ({"loss_mask": torch.tensor([True, True])}, "first token"),
        ({"loss_mask": torch.tensor([0, 1])}, "bool"),
        ({"fields": {"logprobs": torch.zeros(1)}}, "logprobs"),
        ({"teachers": {"a": float("nan")}}, "finite"),
        ({"policy_version": 1.5}, "integer"),
        ({"policy_version": 1 << 70}, "too large"),
        ({"metadata": {"x": object()}}, "JSON"),
    ],
)
def test_a_bad_sample_is_refused_and_the_rest_are_kept(store, change, message):
    good = Sample.from_completion("good", [1], [2])
    with store.writer() as writer:
        writer.append(good)
        with pytest.raises(ValueError, match=message):
            writer.append(replace(good, **change))
    assert_same(read_all(store), [good])


def test_own_columns_that_disagree_leave_the_store_readable(store):
    store.write(random_samples([2], "a", metadata={"level": np.int64(1)}))
    store.write(random_samples([2], "b", metadata={"level": "hard"}))
    for column, message in [("level", "one column"), ("levle", "no sample has"), ("reward", "already")]:
        with pytest.raises(ValueError, match=message):
            store.metadata([column])
    assert [sample.metadata["level"] for sample in read_all(store)] == [1, "hard"]


def test_damaged_newer_and_missing_stores_are_named(store):
    with pytest.raises(ValueError, match="no store"):
        store.metadata()
    store.write(random_samples([300, 300]))
    (path,) = store.folder.glob("*.arrow")
    rows, table = store.metadata(), pa.ipc.open_file(path.read_bytes()).read_all()
    kinds = store.kinds(rows)
    os.truncate(path, 2000)
    for read in (store.metadata, lambda: store.read(rows), lambda: store.gather(rows, kinds)):
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            read()
    with pa.ipc.new_file(path, table.schema.with_metadata({"posttrain.samples.version": "2"})) as writer:
        writer.write_table(table)
    with pytest.raises(ValueError, match="version 2"):
        store.metadata()
