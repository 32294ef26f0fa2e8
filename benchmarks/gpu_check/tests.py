"""The GPU tests on many processes, end-to-end tests first. This module is also their pytest plugin."""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.item_process import hide_packages
from benchmarks.measurements import append_row

_FIRST = ["recipes", "teachers", "engine", "qat", "data", "losses"]
_LAST = "test_divergences.py"  # on a GPU its functions go through torch.compile, for seconds each
_WORKERS = 12  # most of their time goes to compiling kernels
_HANG_SECONDS = 60
_MEASUREMENTS = "POSTTRAIN_TEST_MEASUREMENTS"
_KEPT_CHARACTERS = 3000


def files_with_gpu_tests():
    """Collecting the others would cost every worker seconds."""
    pattern = re.compile(r"mark\.gpu|def \w+\([^)]*\b(device|hardware)\b")
    paths = [path for path in ROOT.glob("tests/**/test_*.py") if pattern.search(path.read_text(encoding="utf-8"))]
    ranks = {folder: rank for rank, folder in enumerate(_FIRST)}
    return sorted(paths, key=lambda path: (path.name == _LAST, ranks.get(path.parent.name, len(ranks)), path))


def pytest_configure(config):
    hide_packages()
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(Path(os.environ[_MEASUREMENTS])))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that needs a package which this machine lacks is skipped."""
    report = yield
    missing = report.failed and re.search(
        r"ModuleNotFoundError: (?:No module named '|import of )(\w+)", str(report.longrepr)
    )
    if missing and not missing[1].startswith(("posttrain", "tests", "benchmarks")):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """An illegal access fails every later test of its process, so such a worker makes way for a new one."""
    import torch

    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"an earlier test has broken this worker's CUDA context: {error}", file=sys.__stderr__, flush=True)
            os._exit(1)


class _Recorder:
    """Writes each failure as it happens, since pytest's own summary is lost when it is killed."""

    def __init__(self, path):
        self._path, self._counts, self._files = path, Counter(), set()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._counts[report.outcome] += 1
        if report.failed:
            self._note("Failed tests", report, "failure")

    def pytest_collectreport(self, report):
        if not report.passed and report.nodeid not in self._files:
            self._files.add(report.nodeid)
            self._note("Files that were not collected", report, "failure" if report.failed else "reason")

    def pytest_sessionfinish(self):
        append_row(self._path, "Tests", {outcome: self._counts[outcome] for outcome in ("passed", "failed", "skipped")})

    def _note(self, table, report, column):
        text = report.longrepr[2] if report.skipped else report.longreprtext  # a skip has a file, a line and a reason
        append_row(self._path, table, {"test": report.nodeid, column: text[-_KEPT_CHARACTERS:]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jsonl", type=Path, required=True)
    parser.add_argument("--toy", action="store_true", help="collect as many, but run a few in Triton's interpreter")
    options = parser.parse_args()
    selection = ["-k", "cuda or (test_engine and interpreter)"] if options.toy else ["-m", "gpu and not download"]
    workers = 1 if options.toy else min(_WORKERS, os.cpu_count())
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", __spec__.name, "-p", "no:cacheprovider"]
    command += [f"--numprocesses={workers}", "--maxschedchunk=1", "--continue-on-collection-errors", "--durations=10"]
    command += ["-o", f"faulthandler_timeout={_HANG_SECONDS}", *selection, *files_with_gpu_tests()]
    environment = os.environ | {_MEASUREMENTS: str(options.jsonl), "OMP_NUM_THREADS": "1"}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a process for every core
    environment.pop("POSTTRAIN_BACKEND", None)  # each test chooses
    if code := subprocess.run(command, stdin=subprocess.DEVNULL, cwd=ROOT, env=environment).returncode:
        sys.exit(code)


if __name__ == "__main__":
    main()
