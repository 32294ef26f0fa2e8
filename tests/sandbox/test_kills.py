"""Real deaths of the client, the edge and the sandbox."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from posttrain.sandbox import OutcomeUnknown, Sandbox, SandboxError, SandboxLost, list_sandboxes, read_log, status
from tests.sandbox.edges import ROOT, container_names, edge_of, require_containers, run_program
from tests.sandbox.runtime import eventually, leftovers


@pytest.fixture
def home(own_edge):
    require_containers()
    return own_edge


def agent_of(home):
    (pid,) = home.glob("run/container/boxes/*/pid")
    return psutil.Process(int(pid.read_text()))


def test_a_client_killed_at_any_point_resumes_with_every_effect_done_once(home):
    assert int(run_program("dying_client")) == 2 * 11 + 2  # two in each request, and a third in two of them
    assert not list_sandboxes() and not container_names(home)


def three_commands():
    seen = []
    with Sandbox.open("name") as box:
        for _ in range(3):
            try:
                seen.append(int(box.exec("echo . >> count; wc -l < count").stdout))
            except SandboxError as error:
                seen.append(type(error))
    return seen


@pytest.mark.parametrize(
    ("point", "expected", "state"),
    [
        ("begin before 1", [1, 2, 3], "closed"),
        ("begin after 1", [SandboxLost] * 3, "lost"),
        ("add_intent before 2", [1, SandboxLost, SandboxLost], "lost"),
        ("add_intent after 2", [1, OutcomeUnknown, SandboxLost], "lost"),
        ("add_outcome before 2", [1, OutcomeUnknown, SandboxLost], "lost"),
        ("add_outcome after 2", [1, 2, SandboxLost], "lost"),
        ("update before 1", [1, 2, 3], "lost"),
        ("update after 1", [1, 2, 3], "closed"),
    ],
)
def test_an_edge_killed_at_any_point_runs_nothing_again(home, point, expected, state):
    command = [sys.executable, "-m", "tests.sandbox.programs.dying_edge", *point.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as edge:
        try:
            assert edge.stdout.readline() == b"listening\n"
            assert three_commands() == expected
            assert edge.wait(30) == 137
        finally:
            edge.kill()
    assert three_commands() == expected
    assert status("name").state == state and not container_names(home)


@pytest.mark.parametrize("victim", [edge_of, agent_of])
def test_a_death_during_a_command_is_an_unknown_outcome_and_leaves_nothing(home, victim):
    box = Sandbox.open("name")
    first, agent, names = box.exec("echo first"), agent_of(home), container_names(home)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.exec, "sleep 100")
        eventually(lambda: any(child.cmdline() == ["sleep", "100"] for child in agent.children(recursive=True)))
        family = [agent, *agent.children(recursive=True)]
        victim(home).kill()
        assert isinstance(running.exception(), OutcomeUnknown)
    with pytest.raises(SandboxLost):
        box.exec("true")
    assert [entry.result for entry in read_log("name")][0::2] == [first]
    assert str(list(read_log("name"))[1].result) == str(running.exception())
    eventually(lambda: not leftovers(home / "run/container/boxes", names) and not container_names(home))
    assert not psutil.wait_procs(family, timeout=15)[1]


def test_a_sandbox_that_died_between_commands_is_lost_and_not_unknown(home):
    box = Sandbox.open("name")
    agent_of(home).kill()
    eventually(lambda: not container_names(home))
    with pytest.raises(SandboxLost, match="it died") as lost:
        box.exec("true")
    assert not isinstance(lost.value, OutcomeUnknown) and box.position == 0
