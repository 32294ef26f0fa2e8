"""The stored log: old files, damage, a full disk, and when it is synced."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from posttrain.sandbox import (
    CallResult,
    ExecResult,
    OutcomeUnknown,
    Sandbox,
    SandboxClosed,
    SandboxError,
    SandboxLost,
    TerminalOutput,
    list_sandboxes,
    read_log,
    status,
)
from posttrain.sandbox.edge.core import Edge
from posttrain.sandbox.edge.log import LOG_NAME, Log
from posttrain.sandbox.spec import Spec
from posttrain.sandbox.wire import pack_action, value_of
from tests.sandbox.edges import require_containers

FORMAT_1 = Path(__file__).with_name("format_1.sqlite")


def every_operation():
    """The program that wrote format_1.sqlite. Neither may change."""
    with Sandbox.open("closed ü", env={"A": "1"}) as box:
        seen = [
            box.exec(r"cat; printf '\377' >&2; exit 3", 5, stdin="in", env={"B": "2"}, cwd="/tmp", files={"f": ""}),
            box.exec(["sleep", "9"], timeout=0.1),
            box.shell("echo $A"),
            box.call("def main(x): return [x, 2**70]", ["ü"]),
            box.write_file("note", b"\0text", 0o600),
            box.read_file("note"),
        ]
        with pytest.raises(FileNotFoundError):
            box.read_file("absent", 10)
        terminal = box.terminal("read line")
        seen += [terminal.resize(10, 20), terminal.write("x\n"), terminal.read(5, "never"), terminal.close()]
        seen.append(box.commit("image"))
        with box.fork("fork") as fork:
            return [*seen, fork.read_file("note")]


@pytest.fixture
def stored(own_edge):
    own_edge.mkdir()
    return shutil.copyfile(FORMAT_1, own_edge / LOG_NAME)


def change(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


def test_format_1_still_opens_and_needs_no_runtime(stored, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert every_operation() == [
        ExecResult(3, b"in", b"\xff"),
        ExecResult(137, b"", b"", timed_out=True),
        ExecResult(0, b"1\n", b""),
        CallResult(0, b"", b"", value=["ü", 2**70]),
        *(None, b"\0text", None, None, TerminalOutput(b"x\r\n", 0), None, None, b"\0text"),
    ]
    assert status("fork").origin[::2] == ("closed ü", 13)
    with pytest.raises(SandboxClosed):
        Sandbox.open("fork", fast_forward=False).exec("true")

    # This one was live, in the middle of a command, when the file was copied.
    box = Sandbox.open("in flight")
    with pytest.raises(OutcomeUnknown):
        box.exec("sleep 100")
    with pytest.raises(SandboxLost, match="its edge died"):
        box.exec("true")


def test_a_later_format_is_refused_and_left_as_it_is(stored):
    change(stored, "PRAGMA user_version = 2")
    before = stored.read_bytes()
    with pytest.raises(ValueError, match="format version 2"):
        list_sandboxes()
    assert stored.read_bytes() == before


def test_a_changed_byte_is_never_a_result(stored):
    change(stored, "UPDATE outcomes SET outcome = CAST(replace(outcome, 'text', 'test') AS BLOB) WHERE position = 5")
    with pytest.raises(SandboxError, match=r"damaged.*position 5"):
        every_operation()
    assert len(list(read_log("fork"))) == 1


@pytest.mark.parametrize("count", [1, 50])
def test_outcomes_are_synced_before_they_return_and_share_their_sync(tmp_path, monkeypatch, count):
    synced, wal = [], tmp_path / f"{LOG_NAME}-wal"
    monkeypatch.setattr(os, "fdatasync", lambda file: synced.append(Path(f"/proc/self/fd/{file}").read_bytes()))

    async def scene():
        with contextlib.closing(Log(tmp_path / LOG_NAME)) as log:
            trajectory, size = await log.begin("name", Spec(), None, 1, "me"), wal.stat().st_size
            for position in range(count):
                log.add_intent(trajectory.id, position, "me", b"action")
            await asyncio.gather(*(log.add_outcome(trajectory.id, position, b"x") for position in range(count)))
            assert len(synced) == 2 and len(synced[1]) == size
            (tmp_path / "cut").mkdir()  # what a power cut would leave
            (tmp_path / "cut" / wal.name).write_bytes(synced[1])
            shutil.copy(log.path, tmp_path / "cut")
        with contextlib.closing(Log(tmp_path / "cut" / LOG_NAME)) as log:
            assert [log.read(trajectory.id, position).outcome for position in range(count)] == [b"x"] * count

    asyncio.run(scene())


def test_a_full_disk_runs_nothing_unlogged_and_loses_no_result(own_edge):
    require_containers()
    own_edge.mkdir()

    async def scene():
        edge = Edge(own_edge)
        try:
            trajectory, *_ = await edge.open("name", {}, None, None, "me")

            async def run(position, command, stdin=None):
                action = pack_action("exec", {"args": f"echo . >> n; wc -l < n; {command}", "stdin": stdin})
                return value_of(await edge.run("name", trajectory, position, action, "me"))["stdout"]

            edge._log._database.execute("PRAGMA max_page_count = 1")  # no more than it has
            with pytest.raises(SandboxError, match="nothing was run"):
                await run(0, "true", stdin=bytes(100_000))
            for _ in range(2):
                with pytest.raises(SandboxError, match="the operation ran"):
                    await run(0, "head -c 100000 /dev/zero")
            edge._log._database.execute("PRAGMA max_page_count = 100000")
            assert await run(0, "head -c 100000 /dev/zero") == b"1\n" + bytes(100_000)
            assert await run(1, "true") == b"2\n"
        finally:
            await edge.shut_down()

    asyncio.run(scene())
