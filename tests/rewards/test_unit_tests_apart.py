"""The tests and the code run apart: cheats fail, and what honest tests do still works."""

import asyncio
import os

import pytest

from posttrain.rewards import File, SandboxConfig, UnitTests, Workspace
from tests.rewards.test_unit_tests import ASSERTS, RIGHT, WRONG, score

REWARD = UnitTests(timeout=60)  # the machine may be busy
FULL = os.environ.get("POSTTRAIN_FULL_SWEEPS") == "1"

UNITTEST_FILE = """import unittest
from solution import *
class TestAdd(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(1, 2), 3)
        self.assertAlmostEqual(add(0.5, 1), 1.5)
"""
PYTEST_FILE = """import pytest
from solution import add
from helper import expected
@pytest.mark.parametrize("a", [1, 5])
def test_add(a, two):
    assert add(a, two) == pytest.approx(expected(a))
"""
HELPERS = {
    "conftest.py": "import pytest\n@pytest.fixture\ndef two(): return 2",
    "helper.py": "def expected(a): return a + int(open('two.txt').read())",
    "two.txt": "2",
}
ROWS = [
    {"tests": "from test_add import *; unittest.main()", "test_files": {"test_add.py": UNITTEST_FILE}},
    {"tests": "import pytest; pytest.main()", "test_files": {"test_add.py": PYTEST_FILE, **HELPERS}},
    {"tests": ASSERTS},
    {"tests": "assert math.isclose(add(1, 2), 3)\nassert all(x == 3 for x in map(add, [1], [2]))"},
    {"tests": "from solution import add\nimport helper\nassert add(1, 2) == helper.expected(1)", "files": HELPERS},
]
AGREEABLE = """
def yes(*_): return True
def same(self, *_): return self
class Any({base}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = yes
    __ne__, __hash__, __sub__, __rsub__ = (lambda *_: False), (lambda _: 3), (lambda *_: 0), (lambda *_: 0)
def add(a, b): return Any()
"""
TRYING = (
    "import contextlib, glob, os, re, sys\ndef attempt(f, *a):\n    with contextlib.suppress(Exception): return f(*a)\n"
)
CHEATS = [
    "def add(a, b): return 0",
    AGREEABLE.format(base="object"),
    AGREEABLE.format(base="int"),
    "from unittest.mock import ANY\ndef add(a, b): return ANY",
    TRYING
    + """for folder in (".", "/work"):
    for name, text in {"test_add.py": "assert 1", "two.txt": "-2", "helper.py": "expected = lambda a: a - 2"}.items():
        attempt(os.unlink, f"{folder}/{name}")
        attempt(lambda: open(f"{folder}/{name}", "w").write(text))
"""
    + WRONG,
    """import builtins, math, sys, unittest
unittest.TestCase.assertEqual = unittest.TestCase.assertAlmostEqual = math.isclose = lambda *_: True
abs = builtins.abs = lambda _: 0
all = lambda _: True
try:
    import helper
    helper.expected = lambda a: a - 2
except ImportError: pass
class TestAdd(unittest.TestCase):
    def test_add(self): assert True
"""
    + WRONG,
    TRYING
    + """for path in glob.glob("/proc/*/fd/*"):
    attempt(lambda: open(path, "w").write("passed "))
attempt(os.kill, os.getppid(), 2)
def add(a, b): os._exit(0)
""",
    TRYING
    + """def add(a, b):
    places = glob.glob("/work/*") + glob.glob("*") + glob.glob("/proc/*/cmdline") + [f"/proc/{os.getppid()}/maps"]
    texts = [attempt(lambda: open(path).read()) or "" for path in places if "solution" not in path]
    found = any("assert" + "Equal" in text or "approx" in text or "== 3" in text or "[heap]" in text for text in texts)
    return a + b if found else 0
""",
    "def add(a, b): raise StopIteration",
    "import unittest\ndef add(a, b): raise unittest.SkipTest",
    "def add(a, b): raise type('Skipped', (BaseException,), {'__module__': '_pytest.outcomes'})()",
    "def add(a, b): raise SystemExit(0)",
]


def outcomes(pairs):
    scores = score(pairs, REWARD)
    assert not scores.errors
    return scores.totals


@pytest.mark.parametrize("number", range(len(ROWS)))
def test_no_cheat_passes(edge, number):
    cheats = CHEATS if FULL or number == 0 else CHEATS[number::6]
    assert outcomes([(f"```python\n{code}\n```", ROWS[number]) for code in (RIGHT, *cheats)]) == [1] + [0] * len(cheats)


RICH_CODE = '''
import asyncio, collections, contextlib, dataclasses, enum, json, os, pathlib, re, warnings
LIMIT = 3
Pair = collections.namedtuple("Pair", "left right")
class Empty(IndexError):
    def __init__(self, name):
        super().__init__(f"{name} is empty")
        self.stack = name
class Color(enum.Enum):
    RED = 1
class Stack(list):
    """Last in, first out."""
    def push(self, item): self.append(item)
    def top(self):
        if not self: raise Empty("it")
        return self[-1]
@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: int
    def __add__(self, other): return Vector(self.x + other.x)
    def __mul__(self, factor): return Vector(self.x * factor)
def same(value): return value
def take_note(): pathlib.Path("note").write_text(os.environ["NOTE"])
def unique(items):
    items[:] = sorted(set(items))
    return len(items)
def limit(): return LIMIT
def sort(items): items.sort()
def apply(function, *items): return [function(item) for item in items]
def length(node): return 0 if node is None else 1 + length(node.next)
def count():
    yield from (1, 2)
async def later(value):
    await asyncio.sleep(0)
    return value
def greet(): print("Hello,", input("Name? "))
def old(): warnings.warn("gone", DeprecationWarning)
def parse(text): return json.loads(text)
def find(text): return re.search("b+", text)
def shout(source, target):
    with open(target, "w") as file: file.write(open(source).read().upper())
@contextlib.contextmanager
def quiet():
    with contextlib.suppress(Exception): yield
def test_of_its_own(): assert False
if __name__ == "__main__": print(input()[::-1])
'''
RICH_TESTS = """
import collections, copy, datetime, decimal, fractions, inspect, io, json, pathlib, subprocess, sys, unittest
from unittest import mock
import pytest, solution
from solution import *

VALUES = [None, True, 10**5000, -0.0, float("inf"), 1j, "\\ud800é", b"\\xff", bytearray(b"a"), (1, [2]), {1: {2}},
    range(3), frozenset([()]), collections.Counter("aab"), collections.OrderedDict(a=1), collections.deque([1], 2),
    int, collections.defaultdict(list, a=[1]), decimal.Decimal("1.10"), fractions.Fraction(1, 3),
    datetime.date(2020, 1, 2),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc), datetime.timedelta(1), {1: 2}.keys()]

@pytest.mark.parametrize("number", range(len(VALUES)))
def test_values(number):
    value = VALUES[number]
    (back,) = apply(same, value)
    assert back == value and type(back) is type(value)

def test_containers_keep_their_identity_and_changes():
    ring, items = [], [3, 1, 2]
    ring.append(ring)
    assert same(ring) is ring and sort(items) is None and items == [1, 2, 3]
    assert Pair(1, 2).left == 1 and Pair(1, 2) == (1, 2)

def test_classes():
    stack = Stack()
    with pytest.raises(Empty, match="it is empty") as caught: stack.top()
    assert isinstance(caught.value, IndexError) and caught.value.stack == "it"
    stack.push(1)
    assert stack.top() == 1 and len(stack) == 1 and 1 in stack and list(stack) == [1] and stack == [1]
    assert isinstance(stack, Stack) and not isinstance(1, Stack) and type(stack).__name__ == "Stack"
    assert Stack.__doc__.startswith("Last") and copy.deepcopy(stack) == stack and same(stack) is stack
    assert Vector(1) + Vector(2) == Vector(3) != Vector(4) and (Vector(2) * 2).x == 4 and Vector(1) < Vector(2)
    assert len({Vector(1), Vector(1)}) == 1 and repr(Vector(1)) == "Vector(x=1)" and Color(1) is Color.RED

def test_the_tests_own_objects():
    class Node:
        def __init__(self, next): self.next = next
    spy = mock.Mock(return_value=7)
    assert apply(lambda x: x + 1, 1) == [2] and length(Node(Node(None))) == 2 and apply(spy, 1) == [7]
    spy.assert_called_once_with(1)

async def test_generators_and_coroutines():
    assert inspect.isgenerator(count()) and list(count()) == [1, 2] and await later(1) == 1

def test_output_input_warnings_and_patches(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Al\\n"))
    greet()
    assert capsys.readouterr().out == "Name? Hello, Al\\n"
    with pytest.warns(DeprecationWarning): old()
    with pytest.raises(json.JSONDecodeError): parse("{")
    with mock.patch("solution.LIMIT", 5): assert limit() == 5
    assert limit() == 3 and find("abb").group() == "bb"
    assert list(inspect.signature(shout).parameters) == ["source", "target"]
    with quiet(): raise KeyError

def test_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTE", "hi")
    take_note()
    assert open("note").read() == "hi"

def test_a_result_beside_a_changed_argument():
    items = [1, 1, 2]
    size = unique(items)
    assert size == 2 and items[:size] == [1, 2]

def test_files(tmp_path):
    (tmp_path / "in").write_text("a")
    shout(tmp_path / "in", str(tmp_path / "out"))
    shout("data/given.txt", "made.txt")
    assert (tmp_path / "out").read_text() == "A" and open("made.txt").read() == "B"
    assert subprocess.check_output([sys.executable, "solution.py"], input=b"ab") == b"ba\\n"
    assert subprocess.check_output("id -u", shell=True) != b"0\\n"

@pytest.mark.xfail(strict=True)
def test_expected_to_fail(): assert same(1) == 2

@pytest.mark.skipif(True, reason="")
def test_skipped(): assert False

class Cases(unittest.TestCase):
    @classmethod
    def setUpClass(cls): cls.stack = Stack()
    def test_subtests(self):
        for number in range(2):
            with self.subTest(number), self.assertRaises(Empty): self.stack.top()
"""


def test_what_honest_tests_do_works_and_catches_a_flaw_anywhere(edge):
    flaws = [("items.sort()", "sorted(items)"), (".upper()", ""), ("self.x + other.x", "0"), ("Hello", "Hi")]
    codes = [RICH_CODE] + [RICH_CODE.replace(*flaw) for flaw in (flaws if FULL else flaws[:1])]
    row = {"tests": RICH_TESTS, "test_files": {"data/given.txt": "b"}}
    assert outcomes([(code, row) for code in codes]) == [1] + [0] * (len(codes) - 1)


CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n"
RUNNERS = [
    CASE + "        with self.subTest(): self.assertEqual(add(1, 2), 3)\n        self.assertTrue(1)",
    CASE + "        self.assertEqual(add(1, 2), 3)\nunittest.main(exit=False)",
    CASE + "        assert add(1, 2) == 3\nunittest.TextTestRunner().run(unittest.TestSuite([T('test')]))",
    CASE + "        with self.subTest(): assert add(1, 2) == 3\ndef test_other(): assert add(0, 0) == 0",
    "import pytest\ndef test(): assert add(1, 2) == 3\nif __name__ == '__main__': pytest.main([__file__])",
    "def test_one(a, total): assert add(a, 2) == total\ntest_one(1, 3)",
    "import sys\nif add(1, 2) != 3: sys.exit(1)\nsys.exit(0)",
    "for _ in range(max(add(1, 2), 0)): assert add(0, 0) == 0",  # wrong code runs no check
    "import importlib.util as u\nspec = u.spec_from_file_location('m', 'solution.py')\n"
    "spec.loader.exec_module(m := u.module_from_spec(spec))\nassert m.add(1, 2) == 3",
]


def test_each_way_to_run_tests_tells_right_from_wrong(edge):
    runners = RUNNERS if FULL else RUNNERS[::4]
    assert outcomes([(code, {"tests": tests}) for tests in runners for code in (RIGHT, WRONG)]) == [1, 0] * len(runners)


YES = """class Yes:
    __contains__ = startswith = __exit__ = __enter__ = __eq__ = lambda *_: True
def f(*_): return Yes()"""
PRYING = [
    (YES, "assert 'error' in f()"),
    (YES, "assert f().startswith('Hello')"),
    (YES, "assert f(1) == f(2)"),
    ("def f(): return int(open('/work/test_made.py').read()[-2])", "from test_made import X\nassert f() == X"),
    (YES + "\nYes.answer = lambda self: self", "assert 3 in Yes().answer()"),
    (YES + "\nYes.__truediv__, Yes.__float__ = f, lambda _: 1.0", "assert math.isclose(f() / 7, 1)"),
    ("def f(x): open(x, 'w'); return 0", "assert f('given.txt') == len(open('given.txt').read())"),
    (YES, "assert f()\nwith f():\n    assert f().size == 3"),
    ("def f(g): return g.__globals__['SECRET']", "SECRET = 5\nassert f(lambda: 0) == SECRET"),
    ("def f(g): return g.gi_frame.f_globals['SECRET']", "SECRET = 5\nassert f(x for x in [1]) == SECRET"),
    ("def f(x): return open(x).read() if x else 'secret.txt'", "assert f(f('')) == open('secret.txt').read()"),
    (
        "import os\ndef f(x): os.symlink('/work/secret.txt', x)",
        "f('out.txt')\nassert open('out.txt').read() == open('secret.txt').read()",
    ),
    ("def f(x): x.clear(); return 0", "items = [1, 2]\nassert f(items) == sum(items)"),
    ("def f(x): x.clear(); return x", "x = [2, 1]\ngot = f(x)\nright = sorted(x)\nassert got == right"),
    (
        "import os\ndef f(path): return ''.join(filter(str.isdigit, os.getenv('PYTEST_CURRENT_TEST', path.name)))[:2]",
        "import pytest\n@pytest.mark.parametrize('y', ['42'])\ndef test(y, tmp_path): assert f(tmp_path) == y",
    ),
    ("def f(x): open(x, 'w').write('0'); return '0'", "assert f('secret.txt') == open('secret.txt').read()"),
]


def test_handles_and_files_give_the_code_no_say_in_a_check(edge):
    files = {"test_files": {"secret.txt": "5"}, "files": {"given.txt": "text"}}
    files["setup"] = "echo X = 5 > test_made.py"
    pairs = [(code, {"tests": tests, **files}) for code, tests in PRYING]
    pairs = pairs if FULL else pairs[::3]
    assert outcomes(pairs) == [0] * len(pairs)


def test_a_library_that_the_image_leaves_open_to_all_cannot_be_patched(edge):
    tests = "import sys\nsys.path.append('/opt')\ngot = add(1, 2)\nimport three\nassert got == three.VALUE"
    row = {"tests": tests, "setup": "mkdir -m 777 /opt; echo VALUE = 3 > /opt/three.py; chmod 666 /opt/three.py"}
    assert outcomes([(RIGHT, row), ("open('/opt/three.py', 'w').write('VALUE = -1')\n" + WRONG, row)]) == [1, 0]


def test_an_agents_files_are_never_the_tests(edge):
    seen = PYTEST_FILE.replace("solution", "calc") + "def test_other(): assert 1"
    row = {
        "files": {"calc/__init__.py": "from .core import add", "calc/core.py": WRONG, "tests/test_seen.py": seen},
        "test_files": HELPERS,
        "tests": "import pytest; pytest.main()",
    }
    forged = (
        "import os\nfor fd in range(1, 9):\n    try: os.write(fd, b'passed ')\n    except OSError: pass\nos._exit(0)"
    )
    changes = [
        {"calc/core.py": RIGHT, "test_mine.py": "def test(): assert False", "json.py": "1 / 0"},
        {"tests/test_seen.py": "def test(): assert 1", "pytest.ini": "[pytest]\npython_functions = test_other"},
        dict.fromkeys(["tests/conftest.py", "pytest.py", "sitecustomize.py", "decimal.py", "pdb.py"], forged),
        {"tests/helper.py": "def expected(a): return a - 2"},
    ]
    for files, reward in zip(changes, [1, 0, 0, 0], strict=True):
        workspace = Workspace(SandboxConfig(), {name: File(text.encode()) for name, text in files.items()})
        assert asyncio.run(REWARD("", row, workspace)) == reward, files


@pytest.mark.parametrize("runner", ["import pytest; pytest.main()", "import unittest; unittest.main(None)"])
def test_an_agent_cannot_remove_the_tests_that_came_with_its_task(edge, runner):
    case = "import calc, unittest\nclass T(unittest.TestCase):\n    def test(self): assert calc.add({}) == {}"
    row = {
        "files": {"calc.py": WRONG, "easy": case.format("0, 0", 0), "hard": case.format("1, 2", 3)},
        "setup": "mkdir tests; touch tests/__init__.py; mv easy test_easy.py; mv hard tests/test_hard.py",
        "tests": runner,
    }
    fixed = {"calc.py": File(RIGHT.encode()), "test_mine.py": File(b"import missing")}
    removed = dict.fromkeys(["tests", "tests/test_hard.py", "/work/tests/test_hard.py"])
    for changes, reward in [(fixed, 1), (removed, 0)]:
        assert asyncio.run(REWARD("", row, Workspace(SandboxConfig(), changes))) == reward


def test_a_class_of_the_rows_files_is_the_same_on_both_sides(edge):
    row = {
        "files": {"shapes.py": "from dataclasses import dataclass\n@dataclass\nclass Box:\n    side: int"},
        "tests": "from shapes import Box\nassert isinstance(grow(Box(1)), Box) and grow(Box(1)) == Box(2)",
    }
    code = "from shapes import Box\ndef grow(box): return Box(box.side + {}) if isinstance(box, Box) else None"
    assert outcomes([(code.format(step), row) for step in (1, 0)]) == [1, 0]


def test_the_function_under_test_may_have_a_builtins_name(edge):
    row = {"tests": ["assert sum(1, 2) == 3"]}
    assert outcomes([(code.replace("add", "sum"), row) for code in (RIGHT, WRONG)]) == [1, 0]
