"""A reward that runs a row's tests in a new sandbox, on an agent's final files or on the code in a completion."""

import json
import os
import secrets
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from posttrain.rewards.attempt import Row
from posttrain.rewards.row_tests import Case, PythonTests, code_in, opening_imports, tests_of
from posttrain.rewards.workspace import (
    Changes,
    File,
    SandboxConfig,
    Workspace,
    apply_changes,
    guest_source,
    require,
    row_files,
)
from posttrain.sandbox import AsyncSandbox, SandboxError, SandboxLost
from posttrain.sandbox.spec import check_seconds

_IDLE_SECONDS = 120.0  # nothing resumes these sandboxes, so those of a killed run can go soon


@dataclass(frozen=True, kw_only=True)
class UnitTests:
    """1 if every test passes, else 0. Only what fails before the code is there raises, so it cannot mask itself."""

    timeout: float = 10.0  # seconds for the Python tests, or for each case; code that takes longer has failed
    total_timeout: float = 90.0  # seconds for all cases; under the Scorer's timeout, which would mask slow code
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)  # an agent's files are tested with its own settings
    concurrency: int = os.cpu_count() or 1  # more would make right code miss the time limit

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)
        check_seconds("total_timeout", self.total_timeout)

    def check(self, row: Row) -> None:
        tests_of(row)
        _test_files(row)
        _solution_file(row)
        self.sandbox.check(row)

    async def __call__(self, completion: str, row: Row, workspace: Workspace | None = None) -> float:
        tests, solution, module = tests_of(row), _solution_file(row), None
        if workspace is None:
            if not (code := code_in(completion, solution.suffix[1:])).strip():
                return 0.0
            module = ".".join(solution.with_suffix("").parts)
            workspace = Workspace(self.sandbox, _written({solution: code.encode(errors="replace")}))
        if workspace.changes is None:
            return 0.0
        for _ in range(2):
            box = await replace(workspace.config, ttl=_IDLE_SECONDS).open(row)
            try:
                await workspace.config.prepare(box, row)
                await _check_python(box, tests, [solution, *_test_files(row)] if module else None)
                with suppress(SandboxLost):  # once may be the host's doing; twice at this stage is the code's
                    return float(await self._passes(box, row, workspace.changes, tests, module))
            finally:
                await box.forget()
        return 0.0

    async def _passes(
        self, box: AsyncSandbox, row: Row, changes: Changes, tests: PythonTests | list[Case], module: str | None
    ) -> bool:
        if not (await apply_changes(box, changes) and await apply_changes(box, _test_files(row))):
            if module:  # a completion is one plain file, whereas an agent can leave a folder that cannot be rebuilt
                raise SandboxError("the solution and the test files could not be written")
            return False
        if isinstance(tests, PythonTests):
            secret = secrets.token_hex(16)
            job = json.dumps({**tests._asdict(), "module": module, "secret": secret})
            result = await box.exec(["python3", "-I", "-c", guest_source("run_tests")], self.timeout, stdin=job)
            return result.stdout.endswith(secret.encode())
        deadline = time.monotonic() + max(self.total_timeout, self.timeout)
        for case in tests:
            if (seconds := min(self.timeout, deadline - time.monotonic())) <= 0:
                return False
            result = await box.exec(case.command or ["python3", f"./{_solution_file(row)}"], seconds, stdin=case.input)
            if result.exit_code or result.truncated or _lines(result.stdout) != _lines(case.output.encode()):
                return False
        return True


unit_tests = UnitTests()


async def _check_python(
    box: AsyncSandbox, tests: PythonTests | list[Case], to_come: Sequence[str | PurePosixPath] | None
) -> None:
    """Before any of the code is there, since code that broke Python itself would otherwise get its sample masked.

    `to_come` are the files that will be written, or None if an agent may write any module that the tests import.
    """
    source, modules = "", set()
    if isinstance(tests, PythonTests):
        source = tests.source
        if to_come is not None:
            modules = opening_imports(source) - {PurePosixPath(PurePosixPath(each).parts[0]).stem for each in to_come}
    elif all(case.command for case in tests):
        return
    result = await box.exec(["python3", "-I", "-c", guest_source("check_python"), *sorted(modules)], stdin=source)
    require("checking the image's python3", result)


def _lines(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _solution_file(row: Row) -> PurePosixPath:
    return _inside(row.get("solution_file") or "solution.py")


def _test_files(row: Row) -> Changes:
    return _written({_inside(path): content for path, content in row_files(row, "test_files").items()})


def _written(contents: dict[PurePosixPath, bytes]) -> Changes:
    """With the folders above them, which replace any link that an agent put in their place."""
    folders = {str(folder): File(b"", stat.S_IFDIR) for path in contents for folder in path.parents[:-1]}
    return folders | {str(path): File(content) for path, content in contents.items()}


def _inside(name: object) -> PurePosixPath:
    if not isinstance(name, str) or not (path := PurePosixPath(name)).name or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{name!r} must be a path inside the working folder")
    return path
