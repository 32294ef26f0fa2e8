"""Kills a client at every point of its talk with the edge, and runs it again. Prints the number of points."""

import itertools
import os
import tempfile

from posttrain.sandbox import Sandbox, list_sandboxes, read_log
from posttrain.sandbox.link import Blocking

RANDOM = "cat /proc/sys/kernel/random/uuid"


def program(name, see):
    with Sandbox.open(name) as box:
        see(box.exec(f"echo exec >> ledger; sleep 0.02; {RANDOM}"))
        see(box.shell(f"echo shell >> ledger; ID=$({RANDOM}); echo $ID"))
        see(box.write_file("note", "first"))
        see(box.shell("echo $ID; echo ' second' >> note"))
        with box.fork() as child:
            see(child.exec("echo child >> ledger; cat ledger note").stdout)
        see(box.read_file("ledger"))


def die_at(point):
    """In the middle of a command's request, right after any request, and with its reply received but unseen."""
    points, send, receive_into = itertools.count(), Blocking.send, Blocking.receive_into

    def passing():
        if next(points) == point:
            os._exit(137)

    async def dying_send(self, connection, data):
        for part in (data[:10], data[10:]) if b"exec" in data else (data,):
            await send(self, connection, part)
            passing()

    async def dying_receive_into(self, connection, buffer):
        count = await receive_into(self, connection, buffer)
        passing()
        return count

    Blocking.send, Blocking.receive_into = dying_send, dying_receive_into


def survives(point):
    name = f"killed at {point}"
    with tempfile.TemporaryFile("w+") as seen:
        if (child := os.fork()) == 0:
            die_at(point)
            program(name, lambda result: print(repr(result), file=seen, flush=True))
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        seen.seek(0)
        before = seen.read().splitlines()
    after = []
    program(name, after.append)
    assert code in (0, 137) and list(map(repr, after[: len(before)])) == before, (point, before, after)
    assert after[1].stdout == after[3].stdout, point
    assert after[4:] == [b"exec\nshell\nchild\nfirst second\n", b"exec\nshell\n"], (point, after)
    assert len(list(read_log(name))) == 6 and not list_sandboxes()
    return code == 0


if __name__ == "__main__":
    print(next(filter(survives, itertools.count())))
