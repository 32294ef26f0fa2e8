"""The tests' process. It runs as root, and reports on a pipe that the code's user cannot reach."""

# ruff: noqa: PTH109, PTH118, PTH119  (paths cross as text)

from __future__ import annotations

import builtins
import importlib
import inspect
import io
import json
import os
import re
import site
import sys
import tempfile
import threading
import unittest
from types import ModuleType
from typing import Any, NoReturn

from .bridge import has_crossed
from .checks import COPIER, COUNTER, copy_argument
from .code_link import CodeLink
from .folders import TESTS_TEMP, is_test_file
from .imports import Importer

_PYTEST_SETTINGS = re.compile(r"(.*/)?(\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg)")


class Run:
    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._root, self._checks = job, os.getcwd(), 0
        self._report, silence = os.dup(1), os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(silence, descriptor)
        self._module, self._path = ModuleType("__main__"), os.path.join(self._root, job["name"])
        self._module.__file__ = self._path
        self._classes_run: set[type] = set()
        self._files_run: set[str] = set()
        link = CodeLink(job, self.fail)
        link.take_over_subprocesses()
        self._importer = Importer(job, link, lambda reason: self._end("refused", reason))

    def fail(self, reason: str) -> NoReturn:
        self._end("failed", reason)

    def run(self) -> NoReturn:
        try:
            self._set_up()
            self._run_script()
            self._run_what_is_left()
        except BaseException as error:
            self.fail(type(error).__name__)
        self._end("passed" if self._checks else "unchecked", "")

    def _end(self, outcome: str, reason: str) -> NoReturn:
        os.write(self._report, f"{outcome} {reason[:500]}".encode(errors="replace"))
        os._exit(0)  # without waiting for threads

    def _count_check(self, value: Any) -> Any:
        self._checks += 1
        return value

    def _set_up(self) -> None:
        vars(builtins).update({COUNTER: self._count_check, COPIER: copy_argument})
        sys.dont_write_bytecode, sys.argv, tempfile.tempdir = True, [self._path], TESTS_TEMP
        threading.excepthook = lambda hook: hook.exc_type is AssertionError and self.fail("a check in a thread")
        self._importer.install()
        site.main()  # only now, since an installed package may put a folder of the code's on the path
        self._watch_unittest()
        if self._job["pytest"] is not None:
            self._watch_pytest()
        sys.path.insert(0, self._root)
        os.umask(0o077)

    def _run_script(self) -> None:
        printed, output = io.StringIO(), self._job["output"]
        sys.stdout = sys.stdout if output is None else printed
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], self._module
        try:
            self._importer.run(self._module, self._job["source"], self._path, sees_solution=True)
        except SystemExit as leaving:
            if leaving.code or has_crossed(leaving):
                raise
        if output is not None and printed.getvalue().split() != output.split():
            self.fail("the output")

    def _run_what_is_left(self) -> None:
        """The tests that the script defined or imported, and gave to no runner."""
        names = [(module, os.path.basename(module.__file__ or "")) for module in self._importer.loaded]
        imported = [module for module, name in names[1:] if is_test_file(name) and name != "conftest.py"]
        own = _tests_in(self._module)
        modules = [self._module, *(module for module in imported if set(_tests_in(module)) - set(own))]
        modules = [module for module in modules if module.__file__ not in self._files_run]
        modules = [module for module in modules if set(_tests_in(module)) - self._classes_run]
        if modules and self._job["pytest"] is not None:
            importlib.import_module("pytest").main([module.__file__ for module in modules])
            return
        for module in modules:
            unittest.defaultTestLoader.loadTestsFromModule(module).run(unittest.TestResult())

    def _watch_unittest(self) -> None:
        """Whoever runs the tests, and whatever they make of the result."""
        result: Any = unittest.TestResult
        start = result.startTest

        def start_test(outcome: Any, test: Any) -> None:
            self._classes_run.add(type(test))
            start(outcome, test)

        loader: Any = unittest.TestLoader
        matches, main = loader._match_path, unittest.main

        def is_to_be_discovered(searching: Any, name: str, path: str, pattern: str) -> bool:
            return matches(searching, name, path, pattern) and not self._importer.is_code(path)

        result.startTest, loader._match_path = start_test, is_to_be_discovered
        unittest.main = lambda *args, **more: main(*args, **{**more, "exit": False})  # type: ignore[assignment]
        result.addFailure = result.addError = result.addUnexpectedSuccess = lambda _, test, *error: self.fail(str(test))
        result.addSubTest = lambda _, test, subtest, error: error and self.fail(str(test))

    def _watch_pytest(self) -> None:
        sys.path[:0] = self._job["pytest"]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # it would find plugins among the code's files too
        pytest: Any = importlib.import_module("pytest")
        main, run, make_temp = pytest.main, self, pytest.TempPathFactory.mktemp
        # `tmp_path` is named for the test's parameters, and the code may get to see it.
        pytest.TempPathFactory.mktemp = lambda factory, basename, numbered=True: make_temp(
            factory, "temp" if numbered else basename, numbered
        )
        options = ["-q", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
        options += ["-p", "no:threadexception"]
        options += ["-o", "addopts=", f"--basetemp={TESTS_TEMP}/pytest", f"--rootdir={self._root}"]
        if any(map(_PYTEST_SETTINGS.fullmatch, self._job["changed"])):
            options += ["-c", os.devnull, f"--confcutdir={self._root}"]

        class Plugin:
            def pytest_ignore_collect(self, collection_path: Any) -> bool | None:
                return (collection_path.is_file() and run._importer.is_code(str(collection_path))) or None

            def pytest_pycollect_makemodule(self, module_path: Any, parent: Any) -> Any:
                run._files_run.add(str(module_path))
                node = pytest.Module.from_parent(parent, path=module_path)
                for module in run._importer.loaded:
                    if module.__file__ == str(module_path):  # importing it again would run its statements twice
                        node.obj = module
                return node

            def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
                if not inspect.iscoroutinefunction(pyfuncitem.obj):
                    return None
                names = inspect.signature(pyfuncitem.obj).parameters
                arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in names}
                importlib.import_module("asyncio").run(pyfuncitem.obj(**arguments))
                return True

            def pytest_runtest_logreport(self, report: Any) -> None:
                if report.failed:
                    run.fail(report.nodeid)

        def watched_main(args: Any = None, plugins: Any = None) -> Any:
            status = main([*options, *(args or ())], [Plugin(), *(plugins or ())])
            if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                self.fail(f"pytest ended with {status!r}")
            return status

        pytest.main = watched_main


def _tests_in(module: ModuleType) -> list[Any]:
    def is_test(name: str, value: Any) -> bool:
        if issubclass(type(value), type):
            is_case = issubclass(value, unittest.TestCase)
            return value.__module__.partition(".")[0] != "unittest" if is_case else name.startswith("Test")
        return name.startswith("test") and inspect.isfunction(value)

    return [value for name, value in vars(module).items() if is_test(name, value)]


def main() -> None:
    Run(json.load(sys.stdin)).run()
