import errno
import os
import random
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.rollout import (
    Request,
    RolloutClient,
    Tokens,
    WalBusy,
    WalDamaged,
    WriteAheadLog,
    describe_wal,
    read_wal,
    salvage_wal,
)
from posttrain.rollout.wal import contents, framing
from tests.rollout.toy import ToyEngine, assert_unbroken, some_requests, unbroken

LOG = "tokens.wal"
REQUESTS = [Request("stops", [1], 4, stop_ids=unbroken(Request("stops", [1], 3))[0][2:]), Request("runs out", [2], 4)]


@pytest.fixture
def syncs(monkeypatch):
    """The size of the file at each sync, which is all that a power cut would leave for sure."""
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    return sizes


def finished_log(folder):
    with RolloutClient(ToyEngine(), folder) as client:
        client.generate(REQUESTS)
    return (folder / LOG).read_bytes()


def put_log(folder, data):
    (folder / LOG).unlink(missing_ok=True)  # ext4 waits for the disk when a file is written over
    (folder / LOG).write_bytes(data)


def count_tokens(folder):
    """Also checks that each request's tokens are the start of its unbroken run."""
    rollouts = read_wal(folder).values()
    for rollout in rollouts:
        assert rollout.token_ids == unbroken(rollout.request)[0][: len(rollout.token_ids)]
    return sum(len(rollout.token_ids) for rollout in rollouts)


def finish(folder, requests=REQUESTS):
    with RolloutClient(ToyEngine(), folder) as client:
        rollouts = client.generate(requests)
    assert_unbroken(rollouts, requests)
    assert [read_wal(folder)[request.id] for request in requests] == rollouts


def test_a_log_cut_at_any_byte_keeps_its_whole_records_and_goes_on(tmp_path, syncs):
    data, counts = finished_log(tmp_path), []
    for size in range(len(data) + 1):
        put_log(tmp_path, data[:size])
        counts.append(count_tokens(tmp_path))
        finish(tmp_path)
    assert counts == sorted(counts)
    assert sorted(set(counts)) == [0, 2, 4, 6, 7]


def test_every_flipped_byte_is_reported_or_loses_nothing(tmp_path, syncs):
    data, rng = finished_log(tmp_path), random.Random(0)
    last_mark = len(data) - framing.RECORD_OVERHEAD - framing.SYNCED.size
    for offset in range(len(data)):
        flipped = bytearray(data)
        flipped[offset] ^= rng.choice([0xFF, 1 << offset % 8, data[offset] or 1])
        put_log(tmp_path, flipped)
        if offset >= last_mark:
            assert count_tokens(tmp_path) == 7
            continue
        with pytest.raises(WalDamaged) as damage:
            WriteAheadLog(tmp_path)
        assert damage.value.offset <= offset
        assert (tmp_path / LOG).read_bytes() == flipped


def test_damage_is_described_and_can_be_salvaged(tmp_path):
    data = bytearray(finished_log(tmp_path))
    assert salvage_wal(tmp_path) is None
    data[-100] ^= 1
    (tmp_path / LOG).write_bytes(data)
    assert "is damaged at byte" in describe_wal(tmp_path)
    assert salvage_wal(tmp_path).read_bytes() == data
    assert 0 < count_tokens(tmp_path) < 7
    finish(tmp_path)


def test_a_power_cut_takes_only_unsynced_data_whichever_sectors_it_takes(tmp_path, syncs):
    requests, rng = some_requests(8, 40, stop_ids=()), random.Random(0)
    with RolloutClient(ToyEngine(), tmp_path / "live", sync_interval=1e6) as client:
        client.generate(requests[:4])
        synced = syncs[-1]
        list(islice(client.stream(requests[4:]), 120))
        data = (tmp_path / "live" / LOG).read_bytes()
    for _ in range(30):
        survived = bytearray(data[: rng.randint(synced, len(data))])
        for sector in range(synced // 512 * 512, len(survived), 512):
            if rng.random() < 0.3:
                lost = slice(max(sector, synced), sector + 512)
                survived[lost] = bytes(len(survived[lost]))
        put_log(tmp_path, survived)
        assert count_tokens(tmp_path) >= 4 * 40
        finish(tmp_path, requests)

    (tmp_path / LOG).write_bytes(data[:1024] + bytes(512) + data[1536:])
    with pytest.raises(WalDamaged):  # that sector had been synced
        read_wal(tmp_path)


def test_syncs_are_grouped_and_forced_on_completion_and_preemption(tmp_path, syncs):
    def unsynced_bytes():
        return (tmp_path / LOG).stat().st_size - syncs[-1] - framing.RECORD_OVERHEAD - framing.SYNCED.size

    with RolloutClient(ToyEngine(), tmp_path, sync_interval=1e6) as client:
        syncs.clear()
        client.generate(some_requests(8))
        assert (len(syncs), unsynced_bytes()) == (1, 0)
        stream = client.stream([Request("short", [1], 3), Request("long", [1], 30)])
        assert next(event for event in stream if event.finish_reason).request_id == "short"
        assert (len(syncs), unsynced_bytes()) == (2, 0)
        list(islice(stream, 5))
        assert unsynced_bytes() > 0
        client.preempt()
        assert (len(syncs), unsynced_bytes()) == (3, 0)


def test_a_slow_sync_does_not_hold_up_appends(tmp_path, monkeypatch):
    started, may_end = threading.Event(), threading.Event()
    with WriteAheadLog(tmp_path, sync_interval=0.001) as log:
        monkeypatch.setattr(os, "fsync", lambda _: (started.set(), may_end.wait(30), started.clear()))
        log.begin([Request("a", [1])])
        assert started.wait(30)
        log.append(Tokens(["a"], [1], [0.0], 0))
        assert started.is_set()
        may_end.set()


def test_a_failed_sync_is_never_forgotten(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    log = WriteAheadLog(tmp_path)
    log.begin([Request("a", [1])])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        log.sync()
    for call in (log.sync, lambda: log.append(Tokens(["a"], [1], [0.0], 0)), log.close):
        with pytest.raises(OSError, match="opened again"):
            call()
    WriteAheadLog(tmp_path).close()


def fill_disk_at(monkeypatch, limit, unless=lambda offset: False):
    write = os.pwrite

    def limited(descriptor, data, offset):
        if unless(offset):
            return write(descriptor, data, offset)
        if offset >= limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[: limit - offset], offset)

    monkeypatch.setattr(os, "pwrite", limited)


@pytest.mark.parametrize("limit", range(100, 2000, 190))
def test_a_full_disk_loses_no_acknowledged_token(tmp_path, monkeypatch, syncs, limit):
    requests, seen = some_requests(4, 30, stop_ids=()), []
    with RolloutClient(ToyEngine(), tmp_path) as client:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            fill_disk_at(patch, limit)
            seen.extend(client.stream(requests))
        assert count_tokens(tmp_path) == len(seen)
        seen.extend(client.stream(requests))
    assert count_tokens(tmp_path) == len(seen) == 4 * 30


def test_a_write_that_the_kernel_cuts_short_loses_no_acknowledged_token(tmp_path):
    script = """
import errno, resource, sys
from posttrain.rollout import RolloutClient, read_wal
from tests.rollout.toy import ToyEngine, assert_unbroken, some_requests

requests, usual = some_requests(4, 30, stop_ids=()), resource.getrlimit(resource.RLIMIT_FSIZE)
seen = []
with RolloutClient(ToyEngine(), sys.argv[1]) as client:
    for limit in range(100, 3000, 290):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            seen.extend(client.stream(requests))
            sys.exit(f"nothing failed at {limit} bytes")
        except OSError as error:
            assert error.errno == errno.EFBIG
        assert sum(len(each.token_ids) for each in read_wal(sys.argv[1]).values()) == len(seen)
    assert seen
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    seen.extend(client.stream(requests))
    assert len(seen) == 4 * 30
    assert_unbroken(client.generate(requests), requests)
"""
    # In another process, because the limit would also hit pytest's own files.
    command = [sys.executable, "-c", script, tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_release_works_where_compaction_has_no_room(tmp_path, monkeypatch):
    requests = some_requests(40, 40, stop_ids=())
    with RolloutClient(ToyEngine(), tmp_path) as client:
        client.generate(requests)
        fill_disk_at(monkeypatch, 100, unless=lambda offset: offset > 1000)  # the log can grow, but no new file
        client.release(request.id for request in requests[1:])
        assert count_tokens(tmp_path) == 40
        assert {path.name for path in tmp_path.iterdir()} == {"lock", LOG}
        fill_disk_at(monkeypatch, 0)
        client.release(["r0"])
    assert (tmp_path / LOG).read_bytes() == framing.FILE_HEADER


def test_disk_use_follows_the_live_requests(tmp_path, syncs):
    kept = Request("kept", [1], 50)
    with RolloutClient(ToyEngine(with_fields=True), tmp_path) as client:
        list(islice(client.stream([kept]), 7))
        for step in range(30):
            batch = [Request(f"{step}/{i}", [1], 20) for i in range(16)]
            client.generate(batch)
            client.release(request.id for request in batch)
            assert (tmp_path / LOG).stat().st_size < 20_000
    assert count_tokens(tmp_path) == len(read_wal(tmp_path)["kept"].fields["experts"]) == 7


@given(st.lists(st.tuples(st.sampled_from(["append"] * 3 + ["release", "reopen"]), st.lists(st.integers(0, 5)))))
def test_the_log_agrees_with_a_dictionary(tmp_path_factory, syncs, monkeypatch, operations):
    monkeypatch.setattr(contents, "_SORT_BATCH", 5)
    monkeypatch.setattr("posttrain.rollout.wal.log._COMPACTION_SLACK", 0)
    folder, expected = tmp_path_factory.mktemp("wal"), {}
    log = WriteAheadLog(folder)
    for step, (operation, numbers) in enumerate(operations):
        if operation == "append":
            for odd in (0, 1):  # odd requests carry a field, so the layout keeps changing
                ids = [str(number) for number in numbers if number % 2 == odd]
                values = np.arange(len(ids)) + 100 * step
                log.begin(Request(id, [1], 10**6) for id in ids)
                log.append(Tokens(ids, values, -values, step, {"twice": values * 2.0} if odd else {}))
                for id, value in zip(ids, values.tolist(), strict=True):
                    expected.setdefault(id, []).append((value, -value, step))
        elif operation == "release":
            log.release(map(str, numbers[:2]))
            expected = {id: tokens for id, tokens in expected.items() if int(id) not in numbers[:2]}
        else:
            log.close()
            log = WriteAheadLog(folder)
    for found in (read_wal(folder), {id: log.rollout(id) for id in log.request_ids()}):
        assert {
            id: list(zip(each.token_ids, each.logprobs, each.policy_versions, strict=True))
            for id, each in found.items()
        } == expected
        for id, each in found.items():
            fields = {name: values.tolist() for name, values in each.fields.items()}
            assert fields == ({"twice": [2 * token for token in each.token_ids]} if int(id) % 2 else {})
    log.close()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (Tokens(["b"], [1], [0.0], 0), "not in the log"),
        (Tokens(["a"], [1, 2], [0.0], 0), "needs 1 rows"),
        (Tokens(["a"], [1], [0.0], 0, {"x": np.array([object()])}), "must hold"),
        (Tokens(["a"], [1], [0.0], 0, {"x": np.zeros(1)}), "began with the fields"),
    ],
)
def test_bad_tokens_are_refused_before_they_are_written(tmp_path, tokens, message):
    with WriteAheadLog(tmp_path) as log:
        log.begin([Request("a", [1])])
        log.append(Tokens(["a"], [7], [0.0], 0))
        with pytest.raises(ValueError, match=message):
            log.append(tokens)
        log.append(Tokens(["a"], [8], [0.0], 0))
    assert read_wal(tmp_path)["a"].token_ids == [7, 8]


def test_an_interrupt_while_reading_loses_nothing(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with WriteAheadLog(tmp_path) as log:
        log.begin([Request("a", [1])])
        log.append(Tokens(["a"], [7], [0.0], 0))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(np, "argsort", interrupt)
            log.rollout("a")
        assert log.rollout("a").token_ids == [7]


def test_there_is_one_writer_and_a_forked_child_is_not_it(tmp_path):
    (from_parent, to_child), (from_child, to_parent) = os.pipe(), os.pipe()
    with WriteAheadLog(tmp_path):
        for second in (WriteAheadLog, salvage_wal):
            with pytest.raises(WalBusy):
                second(tmp_path)
        if (child := os.fork()) == 0:
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            os._exit(0)
        os.read(from_child, 1)
        with pytest.raises(WalBusy):
            WriteAheadLog(tmp_path)
    try:
        WriteAheadLog(tmp_path).close()
    finally:
        os.write(to_child, b".")
        os.waitpid(child, 0)


def test_describing_changes_nothing_and_needs_no_lock(tmp_path):
    with pytest.raises(ValueError, match="no rollout log"):
        describe_wal(tmp_path)
    with RolloutClient(ToyEngine(), tmp_path, sync_interval=1e6) as client:
        client.generate(REQUESTS)
        next(client.stream([Request("\x1b[2J", [1])]))
        with (tmp_path / LOG).open("ab") as file:
            file.write(b"torn")
        before = (tmp_path / LOG).read_bytes()
        text = describe_wal(tmp_path, limit=2)
        assert (tmp_path / LOG).read_bytes() == before
    for part in ("3 requests (1 unfinished, 1 stop, 1 length), 8 tokens", "last 4 bytes", r"'\x1b[2J'", "and 1 more"):
        assert part in text


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("opener", [WriteAheadLog, read_wal, describe_wal, salvage_wal])
def test_another_format_is_refused_and_left_alone(tmp_path, version, opener):
    data = framing.file_header(version) + b"records"
    (tmp_path / LOG).write_bytes(data)
    with pytest.raises(ValueError, match=f"format version {version}"):
        opener(tmp_path)
    assert (tmp_path / LOG).read_bytes() == data
