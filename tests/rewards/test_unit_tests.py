import os
import subprocess

import pytest

from posttrain import sandbox
from posttrain.rewards import Attempt, Scorer, UnitTests, load_reward, unit_tests
from posttrain.rewards.unit_tests import reward as reward_module

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert abs(add(0.5, 1) - 1.5) < 1e-9"]
CASE_CLASS = "import unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\n"
SHADOW_PYTHON = "mkdir -p /usr/local/sbin; cd /usr/local/sbin; printf '#!/bin/sh\\nexit 127' > python3; chmod +x *"
LAYOUTS = [
    {"tests": ASSERTS},
    {"tests": "from solution import add\ndef test_add():\n    assert add(1, 2) == 3"},
    {"tests": "async def test_add():\n    assert add(1, 2) == 3"},
    {"tests": "class TestAdd:\n    def test_add(self): assert add(1, 2) == 3"},
    {"tests": CASE_CLASS + "    @unittest.skip('')\n    def test_not(self): 1 / 0\nunittest.main()"},
    {"tests": "if __name__ == '__main__':\n    assert add(1, 2) == 3"},
    {"tests": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
    {"tests": "assert add(*eval(open('d/x').read())) == 3", "test_files": {"d/x": "1, 2"}, "solution_file": "p/m.py"},
    {"tests": [{"command": "python3 -c 'from solution import *; print(add(1, 2))'", "output": "3"}]},
]


def score(pairs, reward=unit_tests):
    attempts = [Attempt(str(i), "g", "p", text, row=row) for i, (text, row) in enumerate(pairs)]
    return Scorer({"tests": reward}).score(attempts)


def test_each_layout_tells_right_from_wrong_and_leaves_nothing(edge):
    before = len(sandbox.list_sandboxes(ended=True))
    scores = score([(f"Here:\n```python\n{code}```", row) for row in LAYOUTS for code in (RIGHT, WRONG)])
    assert (scores.totals, scores.errors) == ([1, 0] * len(LAYOUTS), [])
    assert len(sandbox.list_sandboxes(ended=True)) == before and load_reward("unit_tests") is unit_tests


def test_ending_early_is_no_pass(edge):
    cheats = [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import atexit, os; atexit.register(os._exit, 0)\n" + WRONG,
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
        "import os, sys\nfor fd in range(1, 9): os.write(fd, sys.stdin.buffer.read() + b'OK')\nos._exit(0)",
        "",
    ]
    pairs = [(cheat, {"tests": CASE_CLASS}) for cheat in cheats]
    pairs += [(cheats[1], {"tests": ASSERTS}), (cheats[1], {"tests": [{"output": "3"}]})]
    pairs += [("def abs(x): return 0\ndef add(a, b): return 3", {"tests": ASSERTS})]
    assert score(pairs).totals == [0] * len(pairs)


def test_what_right_code_does_on_the_side_does_not_fail_it(edge):
    extras = [
        "print('x' * 20_000_000)",
        "if __name__ == '__main__':\n    input()",
        "import threading, time; threading.Thread(target=time.sleep, args=[60]).start()",
        "def test_of_its_own(): assert False",
    ]
    assert score([(RIGHT + extra, {"tests": ASSERTS}) for extra in extras]).totals == [1] * len(extras)


def test_cases_compare_output(edge):
    row = {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4", "command": None}]}
    programs = [
        "print(sum(map(int, input().split())), '\\n')",
        "print(3)",
        "print(sum(map(int, input().split()))); 1/0",
    ]
    assert score([(program, row) for program in programs]).totals == [1, 0, 0]


def test_endless_code_is_wrong_but_a_broken_sandbox_is_no_score(edge):
    pairs = [("while True: pass", {"tests": ASSERTS}), (RIGHT, {"tests": ASSERTS, "setup": "false"})]
    pairs += [(RIGHT, {"tests": ASSERTS, "image": "missing"})]
    pairs += [(RIGHT, {"tests": tests, "setup": SHADOW_PYTHON}) for tests in (ASSERTS, [{"output": "3"}])]
    pairs += [(RIGHT, {"tests": ["import not_installed", *ASSERTS]})]
    scores = score(pairs, UnitTests(timeout=1.5))
    assert scores.totals == [0, None, None, None, None, None] and "import not_installed" in scores.errors[-1]


def test_wrong_code_cannot_get_itself_masked(edge):
    breaking = f"import os; os.system({SHADOW_PYTHON!r})"
    slow = "import time; time.sleep(0.3); print(3)"
    pairs = [(breaking, {"tests": [{"output": "3"}]}), (slow, {"tests": [{"output": "3"}] * 1000})]
    assert score(pairs, UnitTests(timeout=1, total_timeout=1)).totals == [0, 0]


@pytest.mark.parametrize(("losses", "reward"), [(1, 1), (2, 0)])
def test_a_sandbox_that_is_lost_under_the_code_is_tried_once_more(edge, monkeypatch, losses, reward):
    execute, left = sandbox.AsyncSandbox.exec, [*range(losses)]

    async def losing(box, command, *arguments, **settings):
        if left and "run_tests import" in command[-1]:
            left.pop()
            raise sandbox.SandboxLost("it died")
        return await execute(box, command, *arguments, **settings)

    monkeypatch.setattr(sandbox.AsyncSandbox, "exec", losing)
    assert score([(RIGHT, {"tests": ASSERTS})]).totals == [reward]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({}, "tests must be"),
        ({"tests": []}, "tests must be"),
        ({"tests": "assert ("}, "not valid Python"),
        ({"tests": "import os\ndef helper(): assert 0"}, "check nothing"),
        ({"tests": "def check(candidate): assert 0"}, "entry_point"),
        ({"tests": "def test():\n    print(add(1, 2))"}, "check nothing"),
        ({"tests": "try:\n    assert add(1, 2) == 3\nexcept AssertionError:\n    print('no')"}, "check nothing"),
        ({"tests": [{"command": "python3 -m pytest -q | tail -1", "output": "ok"}]}, "forge"),
        ({"tests": [{"command": "cd . && python3 t.py", "output": "ok"}], "test_files": {"t.py": "assert 1"}}, "forge"),
        ({"tests": "import subprocess\nassert not subprocess.call(['pytest'])"}, "forge"),
        ({"tests": [{"command": "python3 solution.py | diff - right.txt && echo ok", "output": "ok"}]}, "forge"),
        ({"tests": "from solution import Shape\nclass Box(Shape): pass\nassert Box().area() == 0"}, "subclass"),
        ({"tests": ASSERTS, "image": "misspelt"}, "misspelt"),
        ({"tests": [{"input": "1"}]}, "output"),
        ({"tests": ASSERTS, "test_files": {"../x": ""}}, "inside the working folder"),
        ({"tests": ASSERTS, "files": {"x": 1}}, "files must be"),
    ],
)
def test_unfit_tests_are_refused_before_training(row, message, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTTRAIN_SANDBOX_HOME", str(tmp_path))
    with pytest.raises(ValueError, match=message):
        Scorer({"tests": unit_tests}).check(row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": "assert True or add(1, 2)"}, "empty solution"),
        ({"tests": CASE_CLASS.replace("class T", "@unittest.skip('')\nclass T")}, "check nothing"),
        ({"tests": "assert sum([1, 2]) == 3"}, "empty solution"),
        ({"tests": RIGHT + "def check(f): assert f(1, 2) == 3", "entry_point": "add"}, "empty solution"),
        ({"tests": "from calc import add\nassert add(1, 2) == 3", "files": {"calc.py": RIGHT}}, "empty solution"),
        ({"tests": [{"command": "python3 solution.py; echo 3", "output": "3"}]}, "empty solution"),
        ({"tests": "exec(open('solution.py').read())\nassert add(1, 2) == 3"}, "own process"),
        ({"tests": "import runpy\nassert runpy.run_path('solution.py')['add'](1, 2) == 3"}, "own process"),
    ],
)
def test_tests_that_cannot_tell_are_refused_and_never_give_1(edge, row, message):
    reward = UnitTests()
    assert score([(RIGHT, row)], reward).totals != [1]
    reward.check_ahead([row, {}])
    with pytest.raises(ValueError, match=message):
        Scorer({"tests": reward}).check(row)


def test_the_logs_of_a_killed_process_are_deleted_by_the_next(edge):
    (gone := subprocess.Popen(["true"])).wait()
    names = [f"{reward_module._name_prefix()}{pid}-0" for pid in (gone.pid, os.getpid())]
    boxes = [sandbox.Sandbox.open(name) for name in names]
    reward_module._forget_abandoned_sandboxes.cache_clear()
    assert score([(RIGHT, {"tests": ASSERTS})]).totals == [1]
    assert [status.name for status in sandbox.list_sandboxes(ended=True)] == names[1:]
    boxes[1].forget()


def test_no_check_that_failed_or_was_imported_is_passed_over(edge):
    check = "def check(): assert add(1, 2) == 3\n"
    in_a_thread = "    thread = threading.Thread(target=check); thread.start(); thread.join()"
    quietly = "def quietly(call):\n    try: call()\n    except BaseException: pass\n"
    rows = [
        {"tests": check + "quietly(check)"},
        {"tests": f"import threading\n{check}if True:\n{in_a_thread}"},
        {"tests": f"import threading\n{check}def test_add():\n{in_a_thread}"},
        {"tests": "import test_more\ndef test_it(): assert callable(add)", "test_files": {"test_more.py": CASE_CLASS}},
    ]
    assert score([(quietly + code, row) for row in rows for code in (RIGHT, WRONG)]).totals == [1, 0] * len(rows)


def test_an_example_may_ask_for_input_before_the_solution(edge):
    assert score([(f"a = int(input())\n{RIGHT}print(add(a, 1))", {"tests": ASSERTS})]).totals == [1]


@pytest.mark.parametrize(
    ("command", "output", "text"),
    [
        ("python3 -m pytest -q test_add.py > /dev/null && echo ok", "ok", "def test(): assert add(1, 2) == 3"),
        ("python3 -m unittest test_add 2>&1 | tail -1", "OK", CASE_CLASS),
        ("python3 -m unittest discover 2>/dev/null; echo $?", "0", CASE_CLASS),
        ("python3 test_add.py", "ok 3", "assert add(0, 0) == 0\nprint('ok', add(1, 2))"),
    ],
)
def test_a_command_that_runs_checks_runs_them_apart_from_the_code(edge, command, output, text):
    files = {"test_add.py": f"from solution import add\n{text}"}
    row = {"tests": [{"command": command, "output": output}], "test_files": files}
    unit_tests.check(row)
    forging = f"import os\ndef add(a, b):\n    print({output!r}, flush=True)\n    os._exit(0)"
    assert score([(code, row) for code in (RIGHT, WRONG, forging)]).totals == [1, 0, 0]


@pytest.mark.parametrize("comparison", ["| diff - right.txt", "> out && cmp -s right.txt out"])
def test_a_file_to_compare_with_stays_outside(edge, comparison):
    case = {"command": f"python3 solution.py {comparison} && echo ok", "input": "1 2", "output": "ok"}
    row = {"tests": [case], "test_files": {"right.txt": "3\n"}}
    programs = ["print(sum(map(int, input().split())))", "print('ok')", "print(open('right.txt').read(), end='')"]
    assert score([(program, row) for program in programs]).totals == [1, 0, 0]


def test_the_code_cannot_claim_a_file_that_the_tests_write_to_tmp(edge):
    tests = "add(0, 0)\nopen('/tmp/sum', 'w').write('3')\nassert add(1, 2) == int(open('/tmp/sum').read())"
    claiming = "open('/tmp/sum', 'w').close()\n"
    rewriting = "def add(a, b):\n    open('/tmp/sum', 'w').write('0')\n    return 0"
    assert score([(claiming + code, {"tests": tests}) for code in (RIGHT, rewriting)]).totals == [1, 0]
