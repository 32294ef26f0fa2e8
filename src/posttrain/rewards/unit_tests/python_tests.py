"""Runs Python tests in a sandbox: as root in one process, with the code under test as another user in a second."""

import io
import json
import marshal
import zipfile
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from posttrain.rewards.unit_tests.guest.folders import HOME, is_inside, is_test_file
from posttrain.rewards.unit_tests.row_tests import RowTests
from posttrain.rewards.workspace import Changes, apply_changes, guest_source, require, written
from posttrain.sandbox import AsyncSandbox, IsolationUnavailable
from posttrain.sandbox.images import PYTHON

_GUEST_ZIP, _PYTEST_ZIP = f"{HOME}/guest.zip", f"{HOME}/pytest.zip"
_SOURCE_NAME = "test_of_the_row.py"
_PYTEST_MODULES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_PYTEST_LEXERS = ("__init__", "_mapping", "diff", "python")  # the others are most of pygments' size
_PLAIN_PYTEST = [3, 11]  # from this Python on, pytest needs no more than those modules


@dataclass(frozen=True)
class PythonTests:
    """A row's tests, in a sandbox that is ready for them and that the code has not touched yet."""

    box: AsyncSandbox
    tests: RowTests
    is_agent: bool
    image: dict[str, Any]  # what guest/check_python.py found
    python: str  # for the tests; the code always runs in the image's
    pytest_path: list[str] | None  # None if pytest is not needed

    @classmethod
    async def prepare(cls, box: AsyncSandbox, tests: RowTests, is_agent: bool, checks_imports: bool) -> "PythonTests":
        """Raises SandboxError if the image is unfit. Later, the code could bring that about, and so mask its sample."""
        modules = sorted(tests.opening_imports()) if checks_imports else []  # an agent may write any module
        image = await _check_python(box, "python3", tests.source, modules, {_GUEST_ZIP: _guest_zip()})
        if image["has_one_user"]:
            raise IsolationUnavailable(
                "Python tests need a second user, so that the code cannot read or forge them. Without root, that takes "
                "newuidmap (apt-get install uidmap) and a range in /etc/subuid and /etc/subgid; or use a microvm"
            )
        python = image["executable"]
        pytest_path: list[str] | None = [] if tests.needs_pytest() else None
        if pytest_path is not None and not image["has_pytest"]:
            pytest_path = [_PYTEST_ZIP]
            await box.write_file(_PYTEST_ZIP, _pytest_zip())
            if image["version"] < _PLAIN_PYTEST:
                python = (await _check_python(box, PYTHON, tests.source, modules, {}))["executable"]
        return cls(box, tests, is_agent, image, python, pytest_path)

    async def run(self, changes: Changes, timeout: float) -> tuple[str, str] | None:
        """One of "passed", "failed", "unchecked" or "refused", and the reason. None if the files cannot be written."""
        tests, image = self.tests, self.image
        hidden = {path: text for path, text in tests.files.items() if _is_test(path, tests)} | tests.test_files
        if self.pytest_path is not None:
            hidden[PurePosixPath(_SOURCE_NAME)] = tests.source.encode(errors="surrogatepass")
        if self.is_agent:
            changes = await self._permitted(changes)
        job = {
            "source": tests.source,
            "output": tests.output,
            "name": _SOURCE_NAME,
            "entry_point": tests.entry_point,
            "solution": str(tests.solution_file),
            "is_agent": self.is_agent,
            "hidden": list(map(str, hidden)),
            "changed": [str(PurePosixPath(name)) for name in changes],
            "declared": [*image["entries"], *(path.parts[0] for path in (tests.solution_file, *hidden))],
            "libraries": image["libraries"],
            "pytest": self.pytest_path,
            "code_command": [image["executable"], "-B", "-c", _start("code_process")],
        }
        if not (await apply_changes(self.box, changes) and await apply_changes(self.box, written(hidden))):
            return None
        laid_out = await self.box.exec([PYTHON, "-I", "-S", "-c", _start("folders", "lay_out")], stdin=json.dumps(job))
        if laid_out.exit_code:
            return None
        command = [self.python, "-I", "-S", "-c", _start("run_tests")]
        result = await self.box.exec(command, timeout, stdin=json.dumps(job))
        outcome, _, reason = result.stdout.decode(errors="replace").partition(" ")
        return ("failed", result.stderr[-500:].decode(errors="replace")) if result.exit_code else (outcome, reason)

    async def _permitted(self, changes: Changes) -> Changes:
        """Without those to the task's own tests, which could be deleted, or to a Python in the working folder."""
        listing = await self.box.exec([PYTHON, "-I", "-S", "-c", _start("folders", "list_test_files")])
        require("listing the task's tests", listing)
        kept = set(map(PurePosixPath, json.loads(listing.stdout))) - {self.tests.solution_file}
        kept |= {folder for path in kept for folder in path.parents}
        workdir = self.image["workdir"]
        environments = [folder for folder in self.image["libraries"] if is_inside(folder, workdir)]
        return {
            name: file
            for name, file in changes.items()
            if not _is_outside(PurePosixPath(name))  # the agent was root where these names were listed
            and PurePosixPath(name) not in kept
            and not any(is_inside(str(PurePosixPath(workdir, name)), folder) for folder in environments)
        }


def _is_test(path: PurePosixPath, tests: RowTests) -> bool:
    return path.suffix == ".py" and is_test_file(str(path)) and path != tests.solution_file and not _is_outside(path)


def _is_outside(path: PurePosixPath) -> bool:
    return path.is_absolute() or ".." in path.parts


async def _check_python(
    box: AsyncSandbox, python: str, source: str, modules: list[str], files: dict[str, bytes]
) -> dict[str, Any]:
    program = guest_source("unit_tests/guest/check_python.py")
    result = await box.exec([python, "-I", "-c", program, *modules], stdin=source, files=files)
    require("checking the image's python3", result)
    return json.loads(result.stdout)


def _start(module: str, function: str = "main") -> str:
    """Without the current folder on the path, whose files could replace the standard library."""
    path = f"[*filter(None, sys.path), {_GUEST_ZIP!r}]"
    return f"import sys; sys.path[:] = {path}; from posttrain_guest.{module} import {function}; {function}()"


@cache
def _guest_zip() -> bytes:
    return _zip({f"posttrain_guest/{path.name}": path for path in (Path(__file__).parent / "guest").glob("*.py")})


@cache
def _pytest_zip() -> bytes:
    """This host's pytest, which is pure Python, for images that have none."""
    sources = {}
    for name in _PYTEST_MODULES:
        if (spec := find_spec(name)) is None or spec.origin is None:
            raise ImportError(f"these tests need pytest, and neither the image nor this host has its module {name}")
        origin = Path(spec.origin)
        for path in origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]:
            if path.parent.name != "lexers" or path.stem in _PYTEST_LEXERS:
                sources[str(path.relative_to(origin.parents[bool(spec.submodule_search_locations)]))] = path
    return _zip(sources)


def _zip(sources: dict[str, Path]) -> bytes:
    """With bytecode, which spares a Python of this version seconds of compiling. Any other reads the source."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for name, path in sources.items():
            code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
            unchecked_header = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
            file.writestr(name, path.read_bytes())
            file.writestr(f"{name}c", unchecked_header + marshal.dumps(code))
    return archive.getvalue()
