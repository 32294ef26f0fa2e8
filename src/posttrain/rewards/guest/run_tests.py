"""Runs Python tests that arrive on stdin, in the image's own Python, which may be as old as 3.8.

The tests are never in a file, so the code under test cannot edit them. A pass is a secret that is printed after the
last test, not an exit code, so ending the process early is a failure.
"""

from __future__ import annotations

import builtins
import importlib
import inspect
import json
import os
import sys
import types
import unittest
from typing import Any


def _call(test: Any) -> None:
    if inspect.iscoroutine(outcome := test()):
        importlib.import_module("asyncio").run(outcome)


def _run_class(kind: Any) -> None:
    if not issubclass(kind, unittest.TestCase):
        for name in dir(kind) if kind.__name__.startswith("Test") else ():
            if name.startswith("test"):
                _call(getattr(kind(), name))
        return
    names = unittest.TestLoader().getTestCaseNames(kind)
    wanted = [
        name for name in names if not any(vars(each).get("__unittest_skip__") for each in (kind, getattr(kind, name)))
    ]
    result = unittest.TestResult()
    unittest.TestSuite(map(kind, wanted)).run(result)
    # The code under test can raise SkipTest too, so only a decorator may skip.
    if result.testsRun != len(wanted) or result.skipped or not result.wasSuccessful():
        raise AssertionError(result.errors + result.failures + result.skipped)


def main() -> None:
    job = json.load(sys.stdin)
    tests = compile(job["source"], "<tests>", "exec", dont_inherit=True)
    report, write, leave = os.dup(1), os.write, os._exit
    silence = os.open(os.devnull, os.O_WRONLY)  # or much printing would push the secret past the limit on output
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    unittest.main = lambda *_, **__: None  # type: ignore[assignment]  # it would exit before the secret
    module = types.ModuleType("__main__")
    names = vars(module)
    if job["module"]:
        solution = vars(importlib.import_module(job["module"]))
        # Its own `sorted` or `abs` must not replace those that the tests use.
        names.update(
            {name: value for name, value in solution.items() if not hasattr(builtins, name) and name[:2] != "__"}
        )
        names.update({name: solution[name] for name in [job["entry_point"]] if name})
    runner, sys.modules["__main__"] = sys.modules["__main__"], module  # noqa: F841
    exec(tests, names)
    for name in job["tests"]:
        (_run_class if inspect.isclass(names[name]) else _call)(names[name])
    write(report, job["secret"].encode())
    leave(0)  # without waiting for threads


if __name__ == "__main__":
    main()
