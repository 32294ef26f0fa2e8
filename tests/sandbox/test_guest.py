"""The host's side of the line, against agents that misbehave. Needs no privilege."""

import asyncio
import json
import marshal
import socket

import pytest

from posttrain.sandbox.errors import SandboxLost
from posttrain.sandbox.guest import client
from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.results import ExecResult
from posttrain.sandbox.spec import Command, Limits, Spec
from posttrain.sandbox.substrates.base import decode_call, encode_call


def frame(kind, payload=b"", id=1):
    return wire.HEADER.pack(kind, id, len(payload)) + payload


DONE = frame(wire.EXIT, wire.ENDING.pack(3, False, False))


def against(scenario):
    async def main():
        ours, theirs = socket.socketpair()
        guest = client.GuestClient(*await asyncio.open_unix_connection(sock=ours))
        reader, writer = await asyncio.open_unix_connection(sock=theirs)

        async def receive():
            kind, id, length = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
            return kind, id, marshal.loads(await reader.readexactly(length))

        try:
            return await asyncio.wait_for(scenario(guest, receive, writer), 10)
        finally:
            guest.close("the test is over")
            writer.close()

    return asyncio.run(main())


def answered(reply, hang_up=False):
    async def scenario(guest, receive, writer):
        running = asyncio.create_task(guest.run(wire.RUN, None, b"", 0.01, 10))
        await receive()
        writer.write(reply)
        if hang_up:
            writer.close()
        return await running

    return against(scenario)


def test_frames_make_a_result_and_strangers_are_ignored():
    reply = frame(wire.STDOUT, b"ab") + frame(wire.STDOUT, b"no", id=9) + frame(wire.STDERR, b"c") + DONE
    assert answered(reply) == (ExecResult(3, b"ab", b"c"), b"")


@pytest.mark.parametrize(
    "reply",
    [
        frame(wire.STDOUT, b"x" * 6) + frame(wire.STDERR, b"x" * 5) + DONE,
        frame(wire.VALUE, b"x" * 11) + DONE,
        wire.HEADER.pack(wire.STDOUT, 1, 1 << 31),
        frame(99),
        frame(wire.EXIT, b"\0"),
    ],
    ids=["output past the limit", "value past the limit", "huge frame", "unknown kind", "short ending"],
)
def test_a_bad_frame_loses_the_sandbox(reply):
    with pytest.raises(SandboxLost, match="its agent sent"):
        answered(reply)


def test_an_agent_that_ends_mid_frame_is_no_exit_code():
    with pytest.raises(SandboxLost, match="has ended"):
        answered(DONE[:-1], hang_up=True)


def test_an_agent_that_ignores_a_timeout_loses_the_sandbox(monkeypatch):
    monkeypatch.setattr(client, "GRACE_SECONDS", 0.01)
    with pytest.raises(SandboxLost, match="timed out"):
        answered(b"")


def test_input_waits_for_the_agent_and_a_cancelled_command_is_killed():
    async def scenario(guest, receive, writer):
        running = asyncio.create_task(guest.run(wire.RUN, None, bytes(9 * client.INPUT_CHUNK), 5, 10))
        kinds = [(await receive())[0], (await receive())[0]]
        writer.write(frame(wire.ACK))
        kinds.append((await receive())[0])
        running.cancel()
        return [*kinds, (await receive())[0]]

    assert against(scenario) == [wire.RUN, wire.INPUT, wire.INPUT, wire.KILL]


def test_nothing_is_sent_while_quiet():
    async def scenario(guest, receive, writer):
        writer.write(frame(wire.ACK))
        async with guest.quiet():
            guest.send(wire.KILL, 7)
        return [(await receive())[0] for _ in range(3)]

    assert against(scenario) == [wire.PAUSE, wire.RESUME, wire.KILL]


@pytest.mark.parametrize("value", [b"", b'{"a"', b"[" * 100_000, b"\xff"], ids=["none", "cut", "deep", "bytes"])
def test_a_call_without_a_sound_value_fails(value):
    result = decode_call(ExecResult(0, b"", b""), value)
    assert (result.exit_code, result.value) == (1, None)
    assert result.stderr.startswith(b"the function ")


def test_a_spec_survives_json():
    spec = Spec("microvm", "debian:12", {"A": "é"}, "/src", Limits(processes=20, timeout=1.5))
    assert Spec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Spec("docker"), "substrate"),
        (lambda: Spec(workdir="src"), "absolute"),
        (lambda: Spec(env={"A=B": ""}), "cannot name"),
        (lambda: Spec(env={"A": 1}), "must be text"),
        (lambda: Spec(env=["A=1"]), "env"),
        (lambda: Limits(memory_bytes=512), "memory_bytes"),
        (lambda: Limits(timeout=float("nan")), "timeout"),
        (lambda: Command([]), "list of arguments"),
        (lambda: Command("a\0b"), "NUL"),
        (lambda: Command("x" * 200_000), "longer than"),
        (lambda: Command("cat", stdin="text"), "bytes"),
        (lambda: encode_call("", "f", [object()], None), "JSON"),
    ],
)
def test_bad_input_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
