"""Reads a row's tests, and refuses those that could not tell right code from wrong."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from posttrain.columns import Row, from_cell
from posttrain.rewards.unit_tests.guest.checks import counting_checks
from posttrain.rewards.unit_tests.guest.folders import is_test_file
from posttrain.rewards.unit_tests.reply_code import bound_names, parsed, used_names
from posttrain.rewards.workspace import row_files

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAY_NOT_RUN = (ast.BoolOp, ast.IfExp, ast.Lambda, ast.comprehension)
_LIBRARIES = sys.stdlib_module_names | {"pytest", "numpy", "np", "pd"}
_RUNNER = re.compile(r"(^|[\s/])(pytest|py\.test|unittest)($|\s)|(^|[\n|;&(]|\bif )\s*(diff|cmp)\s")
# A command, and what it does only to turn its exit status into output.
_WITH_VERDICT = re.compile(
    r"(?P<command>.+?)(?: +[12&]?> ?(?:/dev/null|&[12]))* *"
    r"(?:&& *echo (?P<word>[^;&|]+?)(?: *\|\| *echo [^;&|]+)?|(?P<status>; *echo \$\?)|(?P<tail>\| *tail -(?:n ?)?1))?"
)
_RUNNING = re.compile(r"(?:python3? -m )?(pytest|unittest)((?: +[\w./:=-]+)*)|python3? (?:\./)?(\w+\.py)")
_COMPARING = re.compile(r"(.+?) *(?:\||> ?(\S+) +&&) *(?:diff|cmp)(?: -[qsu])* (\S+) (\S+)")
_RUN_AS_PYTHON_TESTS = (
    "which would run checks with the code's own rights, so that it could forge their result. Give Python source as the"
    ' row\'s tests instead, such as "from test_add import *" or "import pytest; pytest.main()"'
)


class Case(NamedTuple):
    """Passes if the command exits with 0 and prints `output`, which never enters the sandbox."""

    command: str | None  # None runs the solution's file with Python
    input: str
    output: str


@dataclass(frozen=True)
class RowTests:
    """Python tests, or else cases."""

    source: str
    cases: list[Case]
    entry_point: str | None
    solution_file: PurePosixPath
    test_files: dict[PurePosixPath, bytes]
    files: dict[PurePosixPath, bytes]
    output: str | None = None  # what the source must print

    def modules(self) -> dict[PurePosixPath, ast.Module]:
        """The row's Python files, other than the solution's."""
        contents = {path: text for path, text in (self.files | self.test_files).items() if path != self.solution_file}
        trees = {path: parsed(text.decode(errors="replace")) for path, text in contents.items() if path.suffix == ".py"}
        return {path: tree for path, tree in trees.items() if tree is not None}

    def trees(self) -> list[ast.Module]:
        """The source's, and those of the files that are tests."""
        files = [tree for path, tree in self.modules().items() if path in self.test_files or is_test_file(str(path))]
        return [ast.parse(self.source), *files]

    def wanted_names(self) -> set[str]:
        """Those that the tests may expect a solution to define."""
        names = {word for case in self.cases for word in re.findall(r"\w+", case.command or "")}
        for tree in (ast.parse(self.source), *self.modules().values()):
            nodes = list(ast.walk(tree))
            names |= _undefined_names(tree)
            names |= {node.name for node in nodes if isinstance(node, ast.alias)}
            modules = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)} - _LIBRARIES
            attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
            names |= {node.attr for node in attributes if used_names(node.value) & modules}
        return names | ({self.entry_point} if self.entry_point else set())

    def needs_pytest(self) -> bool:
        """It takes half a second to start, which asserts and unittest's classes can do without."""
        if any(path.name == "conftest.py" for path in self.files | self.test_files):
            return True
        for node in (node for tree in self.trees() for node in ast.walk(tree)):
            if isinstance(node, ast.Module) and any(map(_is_pytest_test, node.body)):
                return True
            if "pytest" in (getattr(node, name, None) for name in ("id", "name", "module")):
                return True
            file = PurePosixPath(f"{getattr(node, 'module', None)}".replace(".", "/") + ".py")
            if is_test_file(str(file)) and file not in self.files | self.test_files:
                return True  # it comes from the image, and may hold any kind of test
        return False

    def opening_imports(self) -> set[str]:
        """The packages that the image must have: those imported before a statement could change the search path."""
        names = []
        for node in ast.parse(self.source).body:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.append(node.module)
            else:
                break
        to_come = {PurePosixPath(path.parts[0]).stem for path in (self.solution_file, *self.test_files)}
        return {name.partition(".")[0] for name in names} - to_come - {"pytest"}

    def surely_need_a_solution(self) -> bool:
        """Whether it is plain from the text that these tests fail on an empty file."""
        if self.cases:
            return any(case.command is None for case in self.cases)
        module = ".".join(self.solution_file.with_suffix("").parts)
        tree = ast.parse(self.source)
        missing = _undefined_names(tree) - _LIBRARIES - {"__file__"}
        for node in tree.body:
            parts = list(ast.walk(node))
            if isinstance(node, ast.ImportFrom):
                if node.module == module and not node.names[0].name.startswith(("*", "__")):
                    return True
                if node.module != module and node.names[0].name == "*":
                    return False
            elif isinstance(node, ast.Assert | ast.Assign | ast.Expr):
                asked = node.test if isinstance(node, ast.Assert) else node.value
                called = {getattr(part.func, "id", None) for part in ast.walk(asked) if isinstance(part, ast.Call)}
                given = used_names(asked) & {self.entry_point}
                if (called | given) & missing and not any(isinstance(part, _MAY_NOT_RUN) for part in parts):
                    return True
            if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and re.search(
                "exit|main|exec|globals", ast.dump(node)
            ):
                return False
        return False


def tests_of(row: Row) -> RowTests:
    given, entry_point = from_cell(row.get("tests")), row.get("entry_point") or None
    source, cases = "", []
    if isinstance(given, list | tuple) and given and all(isinstance(part, Mapping) for part in given):
        cases = list(map(_case, given))
    elif isinstance(given, list | tuple) and given and all(isinstance(part, str) for part in given):
        source = _python_source("\n".join(given), entry_point)
    elif isinstance(given, str):
        source = _python_source(given, entry_point)
    else:
        raise ValueError('tests must be Python source, a list of its lines, or a list of {"input", "output"} cases')
    solution_file = _inside(row.get("solution_file") or "solution.py")
    test_files = {_inside(path): content for path, content in row_files(row, "test_files").items()}
    if solution_file in test_files:
        raise ValueError(f"test_files would replace the solution, {solution_file}")
    files = {PurePosixPath(path): content for path, content in row_files(row, "files").items()}
    tests = RowTests(source, cases, entry_point or _builtin_under_test(source), solution_file, test_files, files)
    return _as_python_tests(tests) or _with_comparisons_outside(tests)


def _without_verdict(case: Case) -> str | None:
    """The command of a case whose output only says that it succeeded, as that of `COMMAND && echo ok` does."""
    if not (parts := _WITH_VERDICT.fullmatch((case.command or "").strip())):
        return None
    is_last_line = parts["tail"] and "unittest" in parts["command"]
    verdict = "0" if parts["status"] else "OK" if is_last_line else (parts["word"] or "").strip("'\"")
    return parts["command"] if verdict == case.output.strip() else None


def _as_python_tests(tests: RowTests) -> RowTests | None:
    """For commands that run pytest, unittest or one script of checks. Those must not share the code's process."""
    lines = []
    for case in tests.cases:
        command = _without_verdict(case)
        if case.input or not (running := _RUNNING.fullmatch(command or case.command or "")):
            return None
        runner, arguments, script = running.groups()
        if script and len(tests.cases) == 1:
            source = tests.test_files.get(PurePosixPath(script), b"").decode(errors="replace")
            if (tree := parsed(source)) is not None and counting_checks(tree)[1]:
                return replace(tests, source=source, cases=[], output=None if command else case.output)
        if not (runner and command):
            return None
        settings = arguments.split() if runner == "pytest" else f"module=None, argv={[runner, *arguments.split()]}"
        lines.append(f"import {runner}; {runner}.main({settings})")
    return replace(tests, source="\n".join(lines), cases=[]) if lines else None


def _with_comparisons_outside(tests: RowTests) -> RowTests:
    """`PROGRAM | diff - FILE && echo ok` becomes a case with that file as its output, where the code cannot read it."""
    cases, test_files = [], dict(tests.test_files)
    for case in tests.cases:
        comparing = _COMPARING.fullmatch(_without_verdict(case) or "")
        compared = {comparing[3], comparing[4]} - {comparing[2] or "-"} if comparing else set()
        if comparing and len(compared) == 1 and (path := PurePosixPath(*compared)) in tests.test_files:
            case = Case(comparing[1], case.input, tests.test_files[path].decode(errors="replace"))
            test_files.pop(path, None)
        cases.append(case)
    return replace(tests, cases=cases, test_files=test_files)


def check_tests(tests: RowTests) -> None:
    """Raises ValueError for what can be seen without running them."""
    with_checks = [path for path, tree in tests.modules().items() if counting_checks(tree)[1]]
    scripts = {path: text for path, text in tests.test_files.items() if path.suffix == ".sh"}
    runnable = [path for path in with_checks if path in tests.test_files]
    runnable += [path for path, text in scripts.items() if _RUNNER.search(text.decode(errors="replace"))]
    commands = [case.command for case in tests.cases if case.command] + list(_commands_in(ast.parse(tests.source)))
    for command in commands:
        if _RUNNER.search(command) or any(path.name in re.split(r"[\s/'\";&|]", command) for path in runnable):
            raise ValueError(f"the tests have the command {command[:100]!r}, {_RUN_AS_PYTHON_TESTS}")
    module = ".".join(tests.solution_file.with_suffix("").parts)
    for base in (base for tree in tests.trees() for base in _bases_from(module, tree)):
        raise ValueError(f"the tests subclass the solution's {base}, which lives in another process")
    may_come_from_the_image = re.search(r"test\w*\.main\(|discover\(|(from|import) \S*\btest", tests.source)
    if not (tests.cases or with_checks or may_come_from_the_image or _has_checks(ast.parse(tests.source))):
        raise ValueError("the tests check nothing: they have no assert, and nothing else that could fail them")


def _undefined_names(tree: ast.Module) -> set[str]:
    return used_names(tree) - bound_names(tree) - set(vars(builtins))


def _has_checks(tree: ast.Module) -> bool:
    """Outside of helpers that nothing calls."""
    used = used_names(tree)
    for node in list(tree.body):
        if isinstance(node, _FUNCTIONS) and not (_is_pytest_test(node) or node.name in used or node.decorator_list):
            tree.body.remove(node)
    return counting_checks(tree)[1] > 0


def _bases_from(module: str, tree: ast.Module) -> list[str]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = {alias.asname or alias.name for node in imports if node.module == module for alias in node.names}
    if not any(node.module != module and node.names[0].name == "*" for node in imports):
        names |= _undefined_names(tree)
    bases = [ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    own = [base for base in bases if base in names or base.startswith(f"{module}.")]
    return [base for base in own if not base.endswith(("Error", "Exception"))]


def _commands_in(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(r"subprocess\.\w+|os\.(system|popen)", ast.unparse(node.func)):
            parts = [part for argument in node.args[:1] for part in ast.walk(argument)]
            yield " ".join(str(part.value) for part in parts if isinstance(part, ast.Constant))


def _is_pytest_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") and not any("TestCase" in ast.unparse(base) for base in node.bases)
    if isinstance(node, ast.If | ast.Try | ast.With):
        return any(map(_is_pytest_test, node.body))
    return isinstance(node, _FUNCTIONS) and node.name.startswith("test")


def _case(given: Mapping[str, Any]) -> Case:
    command, input, output = given.get("command"), given.get("input") or "", given.get("output")
    if not (isinstance(command, str | None) and isinstance(input, str) and isinstance(output, str) and output.strip()):
        raise ValueError(
            'a case has an "output" that is not blank, and may have an "input" and a "command", all of them text;'
            f" got {str(given)[:200]}"
        )
    return Case(command or None, input, output)


def _python_source(source: str, entry_point: Any) -> str:
    if entry_point is not None and not (isinstance(entry_point, str) and entry_point.isidentifier()):
        raise ValueError(f"entry_point must be a function's name, got {entry_point!r}")
    try:
        tree = ast.parse(source, "<tests>")
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"the tests are not valid Python: {error}") from None
    functions, used = {node.name: node for node in tree.body if isinstance(node, _FUNCTIONS)}, used_names(tree)
    if "check" in functions and "check" not in used:  # HumanEval's layout
        if entry_point is None:
            raise ValueError('the tests define check() and never call it; name its argument in an "entry_point" column')
        source += f"\ncheck({entry_point})\n"
    for name, node in functions.items():
        is_called_with_arguments = name in used and len(node.args.args) > len(node.args.defaults)
        if name.startswith("test") and (name == entry_point or (is_called_with_arguments and not node.decorator_list)):
            source += f"\n{name}.__test__ = False\n"  # a helper, for which pytest would look for fixtures
    return source


def _builtin_under_test(source: str) -> str | None:
    """As in MBPP's `assert sum(10, 15) == 6`, where the asserts use no other name."""
    tree = ast.parse(source)
    names = used_names(tree)
    is_one_builtin = len(names) == 1 and names <= vars(builtins).keys()
    return names.pop() if is_one_builtin and all(isinstance(node, ast.Assert) for node in tree.body) else None


def _inside(name: object) -> PurePosixPath:
    if not isinstance(name, str) or not (path := PurePosixPath(name)).name or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name!r} must be a path inside the working folder")
    return path
