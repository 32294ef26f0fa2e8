import os
import re

import pytest

from posttrain.cli import main
from posttrain.sandbox import Sandbox, list_sandboxes
from tests.sandbox.layouts import entry, layout, tar

pytestmark = pytest.mark.usefixtures("edge")


@pytest.fixture
def cli(capsys):
    def run(*words, code=0):
        try:
            main(["sandbox", *words])
            ending = 0
        except SystemExit as stop:
            ending = stop.code
        assert ending == code
        return capsys.readouterr().out

    return run


def test_log_and_replay(cli):
    with Sandbox.open("shown") as box:
        box.exec(r"printf '\033[2Jsteady'")
        assert "differ: 0" in cli("replay", "shown")
        recorded = box.exec("seq 200; cat /proc/sys/kernel/random/uuid").stdout.split()[-1].decode()
        with pytest.raises(FileNotFoundError):
            box.read_file("absent")
    log = cli("log", "shown")
    assert r"exit_code=0, stdout=b'\x1b[2Jsteady'" in log and "\x1b" not in log
    assert log.count(f"pid {os.getpid()} ") == 4 and "FileNotFoundError" in log and "it was closed" in log
    assert recorded not in log and recorded in cli("log", "shown", "--full")
    differences = cli("replay", "shown", code=1)
    assert "shown@1" in differences and recorded in differences and "differ: 1" in differences
    cli("log", "absent", code="posttrain: no sandbox is named 'absent'")


def test_list_close_prune_and_forget(cli):
    for name in ("run/a", "run/b", "other"):
        Sandbox.open(name, "function")
    cli("close", "run/a")
    cli("close", "other")
    assert re.findall(r"^(\w+) +function .*  (\S+)$", cli("list", "run/"), re.M) == [("live", "run/b")]
    assert "run/a" in cli("list", "--all")
    assert "deleted: 0" in cli("prune", "--days", "1")
    assert "deleted: 1" in cli("prune", "run/", "--days", "0")
    cli("forget", "run/b")
    assert not list_sandboxes("run/", ended=True) and list_sandboxes("other", ended=True)


def test_import_images_and_doctor(cli, tmp_path):
    layout(tmp_path, tar(entry("greeting", b"hello")))
    assert cli("import", str(tmp_path), "greeter") == "greeter: 1 layers\n"
    assert "greeter" in cli("images")
    with Sandbox.open(image="greeter") as box:
        assert box.read_file("/greeting") == b"hello"
    assert "container: ready" in cli("doctor")
