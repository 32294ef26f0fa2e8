"""Reads a row's "tests", and the code in a completion."""

import ast
import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from posttrain.columns import from_cell
from posttrain.rewards.attempt import Row

_FENCE = re.compile(r"([ \t]*)(`{3,})([^`]*)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class PythonTests(NamedTuple):
    source: str
    tests: list[str]  # the functions and classes to run after the source itself
    entry_point: str | None


class Case(NamedTuple):
    """Passes if the command exits with 0 and prints `output`, which never enters the sandbox."""

    command: str | None  # None runs the solution's file with Python
    input: str
    output: str


def tests_of(row: Row) -> PythonTests | list[Case]:
    tests = from_cell(row.get("tests"))
    if isinstance(tests, list | tuple) and tests:
        if all(isinstance(each, Mapping) for each in tests):
            return list(map(_case, tests))
        if all(isinstance(each, str) for each in tests):
            tests = "\n".join(tests)
    if not isinstance(tests, str):
        raise ValueError('tests must be Python source, a list of its lines, or a list of {"input", "output"} cases')
    return _python_tests(tests, row.get("entry_point") or None)


def code_in(completion: str, language: str = "py") -> str:
    """The last fenced block of that language, or else the last without one, or else the last, or else all the text."""
    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in completion.split("\n"):
        match = _FENCE.fullmatch(line)
        if fence is None:
            if match:
                fence = match
                blocks.append((match[3].strip().lower(), []))
        elif match and len(match[1]) < len(fence[1]) + 4 and match[2] >= fence[2] and not match[3].strip():
            fence = None
        else:
            blocks[-1][1].append(line)
    for tags in (("python", "python3", "py") if language == "py" else (language,), ("",), [tag for tag, _ in blocks]):
        if chosen := [lines for tag, lines in blocks if tag in tags]:
            return textwrap.dedent("\n".join(chosen[-1])) + "\n"
    return completion


def opening_imports(source: str) -> set[str]:
    """The packages that are imported before any other statement could change where they are looked for."""
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
        else:
            break
    return {name.partition(".")[0] for name in names}


def _case(given: Mapping[str, Any]) -> Case:
    command, input, output = given.get("command"), given.get("input") or "", given.get("output")
    if not (isinstance(command, str | None) and isinstance(input, str) and isinstance(output, str) and output.strip()):
        raise ValueError(
            'a case has an "output" that is not blank, and may have an "input" and a "command", all of them text;'
            f" got {str(given)[:200]}"
        )
    return Case(command, input, output)


def _python_tests(source: str, entry_point: Any) -> PythonTests:
    if entry_point is not None and not (isinstance(entry_point, str) and entry_point.isidentifier()):
        raise ValueError(f"entry_point must be a function's name, got {entry_point!r}")
    try:
        module = ast.parse(source, "<tests>")
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"the tests are not valid Python: {error}") from None
    definitions = {node.name: node for node in module.body if isinstance(node, _DEFINITIONS)}
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    tests = [name for name, node in definitions.items() if name != entry_point and _is_test(node, used)]
    if "check" in definitions and "check" not in used:  # HumanEval's layout
        if entry_point is None:
            raise ValueError('the tests define check() and never call it; name its argument in an "entry_point" column')
        return PythonTests(f"{source}\ncheck({entry_point})\n", tests, entry_point)
    statements = [node for node in module.body if not isinstance(node, _DEFINITIONS)]
    if not tests and not any(isinstance(each, ast.Assert | ast.Call) for node in statements for each in ast.walk(node)):
        raise ValueError("the tests check nothing: they have no assert, call, test function or test class")
    return PythonTests(source, tests, entry_point)


def _is_test(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, used: set[str]) -> bool:
    if isinstance(node, ast.ClassDef):
        return bool(node.bases) or node.name.startswith("Test")
    if not node.name.startswith("test"):
        return False
    takes_arguments = len(node.args.args) > len(node.args.defaults)
    if takes_arguments and node.name not in used:
        raise ValueError(f"the test {node.name} takes arguments, but pytest's fixtures and parameters are not offered")
    return not takes_arguments
