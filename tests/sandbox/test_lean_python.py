"""Sandboxes on a Python that was built for old systems, as conda's is."""

import os
import signal

from posttrain.sandbox.guest import agent_files
from posttrain.sandbox.substrates import bundle
from tests.sandbox.runtime import temporary_host

LEAN = b"""
import _signal, os
for module, name in (os, "pidfd_open"), (_signal, "pidfd_send_signal"), (os, "posix_spawn"), (os, "posix_spawnp"):
    vars(module).pop(name, None)
"""


def test_commands_start_and_are_killed_without_pythons_pidfds_or_spawn(tmp_path_factory, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    files = agent_files()
    monkeypatch.setattr(bundle, "agent_files", lambda: files | {"main.py": LEAN + files["main.py"]})
    with temporary_host(tmp_path_factory) as host:
        for substrate in ("container", "function"):
            box = host.start(substrate)
            assert box.run("sleep 30", timeout=0.05).timed_out
            pid, session = box.out(["cut", "-d ", "-f1,6", "/proc/self/stat"]).split()
            assert pid == session
            masks = box.out(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).split()[1::2]
            assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]  # the C library owns the next two
