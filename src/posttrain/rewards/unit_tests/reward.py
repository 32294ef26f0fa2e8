"""A reward that runs a row's tests in a new sandbox, on an agent's final files or on the code in a completion."""

import asyncio
import hashlib
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import psutil

from posttrain.columns import Row
from posttrain.rewards.unit_tests.python_tests import PythonTests
from posttrain.rewards.unit_tests.reply_code import code_in, continued
from posttrain.rewards.unit_tests.row_tests import RowTests, check_tests, tests_of
from posttrain.rewards.workspace import Changes, SandboxConfig, Workspace, apply_changes, require, written
from posttrain.sandbox import AsyncSandbox, IsolationUnavailable, SandboxError, SandboxLost, forget, list_sandboxes
from posttrain.sandbox.home import home_path
from posttrain.sandbox.images import BUSYBOX
from posttrain.sandbox.spec import check_seconds

_IDLE_SECONDS = 120.0  # nothing resumes these sandboxes, so those of a killed run can go soon
_EMPTY_SOLUTION = b"# This solution is empty.\n"  # with some text, by which to see if the tests run it themselves
_COLUMNS = ("tests", "entry_point", "solution_file", "test_files", "files", "setup", "image", "workdir")


@dataclass(frozen=True, kw_only=True)
class UnitTests:
    """1 if every test passes, else 0. Only what fails without the code raises, so the code cannot mask itself."""

    timeout: float = 10.0  # seconds for the Python tests, or for each case; code that takes longer has failed
    total_timeout: float = 90.0  # seconds for all cases; under the Scorer's timeout, which would mask slow code
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)  # an agent's files are tested with its own settings
    concurrency: int = os.cpu_count() or 1  # more would make right code miss the time limit
    # The outcome of each row's tests on an empty solution.
    _trials: dict[bytes, tuple[str, str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_seconds("timeout", self.timeout)
        check_seconds("total_timeout", self.total_timeout)

    def check(self, row: Row) -> None:
        """Raises ValueError if the row is unfit. Unless the tests plainly fail on an empty solution, it tries that."""
        check_tests(tests := tests_of(row))
        self.sandbox.check(row)
        if _is_plainly_sound(tests, row):
            return
        try:
            with ThreadPoolExecutor(1) as thread:  # this one may have an event loop already
                outcome = thread.submit(asyncio.run, self._try_empty_solution(tests, row, self.sandbox)).result()
        except IsolationUnavailable:
            return  # the host that trains tries it before it gives this row a 1
        except SandboxError as error:
            raise ValueError(f"the tests cannot run: {error}") from error
        if outcome == "unchecked":
            raise ValueError("on an empty solution the tests check nothing, and do not fail")

    def check_ahead(self, rows: Iterable[Row]) -> None:
        """Does the slow part of `check` for many rows side by side, and leaves it to `check` to raise."""

        def check_quietly(row: Row) -> None:
            with suppress(ValueError):
                self.check(row)

        threads = ThreadPoolExecutor(self.concurrency)
        try:
            list(threads.map(check_quietly, (row for row in rows if row.get("tests") is not None)))
        finally:
            threads.shutdown(cancel_futures=True)

    async def __call__(self, completion: str, row: Row, workspace: Workspace | None = None) -> float:
        check_tests(tests := tests_of(row))
        if workspace is None:
            if not (code := _solution_in(completion, tests, row)).strip():
                return 0.0
            config, changes = self.sandbox, written({tests.solution_file: code.encode(errors="replace")})
        elif workspace.changes is None:
            return 0.0
        else:
            config, changes = workspace.config, workspace.changes
        if (await self._run(tests, row, config, changes, is_agent=workspace is not None))[0] != "passed":
            return 0.0
        if not _is_plainly_sound(tests, row):
            await self._try_empty_solution(tests, row, config)
        return 1.0

    async def _try_empty_solution(self, tests: RowTests, row: Row, config: SandboxConfig) -> str:
        """The outcome. Raises ValueError if that shows that a 1 would mean nothing."""
        settings = (config.substrate, config.image, config.workdir)
        key = hashlib.sha256(ascii([settings, *map(row.get, _COLUMNS)]).encode()).digest()
        if key not in self._trials:
            self._trials[key] = await self._run(tests, row, config, None, is_agent=False)
        outcome, reason = self._trials[key]
        if outcome in ("passed", "refused"):
            raise ValueError(reason or "the tests pass on an empty solution")
        return outcome

    async def _run(
        self, tests: RowTests, row: Row, config: SandboxConfig, changes: Changes | None, is_agent: bool
    ) -> tuple[str, str]:
        """The outcome and its reason. Without `changes`, on the row's own files and an empty solution."""
        await asyncio.to_thread(_forget_abandoned_sandboxes, home_path())
        for _ in range(2):
            name = f"{_name_prefix()}{os.getpid()}-{secrets.token_hex(8)}"
            box = await replace(config, ttl=_IDLE_SECONDS).open(row, name)
            try:
                await config.prepare(box, row)
                run = await self._runner(box, tests, is_agent, checks_imports=changes is not None and not is_agent)
                given = await _empty_solution(box, tests) if changes is None else changes
                with suppress(SandboxLost):  # once may be the host's doing; twice at this stage is the code's
                    outcome = await run(given)
                    if outcome is None and not is_agent:  # only an agent can leave a folder that cannot be rebuilt
                        raise SandboxError("the solution and the test files could not be written")
                    return outcome or ("failed", "the agent's files could not be written")
            finally:
                await box.forget()
        return "failed", "two sandboxes were lost"

    async def _runner(
        self, box: AsyncSandbox, tests: RowTests, is_agent: bool, checks_imports: bool
    ) -> Callable[[Changes], Awaitable[tuple[str, str] | None]]:
        """Checks the image before the code is there, since code that broke Python would otherwise be masked."""
        if not tests.cases:
            python_tests = await PythonTests.prepare(box, tests, is_agent, checks_imports)
            return partial(python_tests.run, timeout=self.timeout)
        if not all(case.command for case in tests.cases):
            require("checking the image's python3", await box.exec(["python3", "-c", ""]))
        return partial(self._run_cases, box, tests)

    async def _run_cases(self, box: AsyncSandbox, tests: RowTests, changes: Changes) -> tuple[str, str] | None:
        if not (await apply_changes(box, changes) and await apply_changes(box, written(tests.test_files))):
            return None
        deadline = time.monotonic() + max(self.total_timeout, self.timeout)
        for case in tests.cases:
            if (seconds := min(self.timeout, deadline - time.monotonic())) <= 0:
                return "failed", "out of time"
            result = await box.exec(case.command or ["python3", f"./{tests.solution_file}"], seconds, stdin=case.input)
            if result.exit_code or result.truncated or _lines(result.stdout) != _lines(case.output.encode()):
                return "failed", "a case"
        return "passed", ""


unit_tests = UnitTests()


def _solution_in(completion: str, tests: RowTests, row: Row) -> str:
    is_python = tests.solution_file.suffix == ".py"
    if is_python and completion.strip() and tests.entry_point and isinstance(prompt := row.get("prompt"), str):
        code = continued(prompt, completion, tests.entry_point)
        if code is not None:
            return code
    return code_in(completion, tests.solution_file.suffix[1:], tests.wanted_names())


def _is_plainly_sound(tests: RowTests, row: Row) -> bool:
    may_have_a_solution = tests.solution_file in tests.files or row.get("setup") or row.get("image")
    return not may_have_a_solution and tests.surely_need_a_solution()


async def _empty_solution(box: AsyncSandbox, tests: RowTests) -> Changes:
    """An agent that does nothing leaves the file as it is."""
    exists = (await box.exec([BUSYBOX, "test", "-e", f"./{tests.solution_file}"])).exit_code == 0
    return {} if exists else written({tests.solution_file: _EMPTY_SOLUTION})


def _lines(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _name_prefix() -> str:
    """Shared by the processes that can see each other's ids."""
    return f"unit-tests-{socket.gethostname()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


@cache
def _forget_abandoned_sandboxes(home: Path) -> None:
    """A process deletes the logs of its own tests, unless it is killed. The next one to run tests then does."""
    for status in list_sandboxes(prefix := _name_prefix(), ended=True):
        if not psutil.pid_exists(int(status.name.removeprefix(prefix).partition("-")[0])):
            forget(status.name)
