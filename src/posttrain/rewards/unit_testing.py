"""A reward that runs a row's tests in a new sandbox, on an agent's final files or on the code in a completion."""

import json
import os
import secrets
import stat
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from posttrain.rewards.attempt import Row
from posttrain.rewards.row_tests import Case, PythonTests, code_in, tests_of
from posttrain.rewards.workspace import (
    MAX_CHANGED_BYTES,
    Changes,
    File,
    SandboxConfig,
    Workspace,
    apply_changes,
    guest_source,
    row_files,
)
from posttrain.sandbox import AsyncSandbox, SandboxError
from posttrain.sandbox.spec import MIB, check_seconds

_IDLE_SECONDS = 120.0  # nothing resumes these sandboxes, so those of a killed run can go soon


@dataclass(frozen=True, kw_only=True)
class UnitTests:
    """1 if every test passes, else 0. A lost sandbox or a failed setup raises, since it says nothing of the code."""

    timeout: float = 10.0  # seconds for the Python tests, or for each case; code that takes longer has failed
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)  # an agent's files are tested with its own settings
    concurrency: int = os.cpu_count() or 1  # more would make right code miss the time limit

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)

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
            raise ValueError(f"the agent's changes could not be read, or are over {MAX_CHANGED_BYTES // MIB} MiB")
        box = await replace(workspace.config, ttl=_IDLE_SECONDS).open(row)
        try:
            await workspace.config.prepare(box, row)
            await apply_changes(box, workspace.changes)
            await apply_changes(box, _test_files(row))
            if isinstance(tests, PythonTests):
                return float(await self._passes_python(box, tests, module))
            return float(await self._passes_cases(box, tests, solution))
        finally:
            await box.forget()

    async def _passes_python(self, box: AsyncSandbox, tests: PythonTests, module: str | None) -> bool:
        secret = secrets.token_hex(16)
        job = json.dumps({**tests._asdict(), "module": module, "secret": secret})
        result = await box.exec(["python3", "-I", "-c", guest_source("run_tests")], self.timeout, stdin=job)
        if not result.stdout.startswith(b"started\n"):
            raise SandboxError(f"the image's python3 did not start: {result.stderr[-300:].decode(errors='replace')}")
        return result.stdout.endswith(secret.encode())

    async def _passes_cases(self, box: AsyncSandbox, cases: list[Case], solution: PurePosixPath) -> bool:
        for case in cases:
            result = await box.exec(case.command or ["python3", f"./{solution}"], self.timeout, stdin=case.input)
            if result.exit_code or result.truncated or _lines(result.stdout) != _lines(case.output.encode()):
                if not case.command and (await box.exec(["python3", "-I", "-c", ""])).exit_code:
                    raise SandboxError("the image's python3 does not start")
                return False
        return True


unit_tests = UnitTests()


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
