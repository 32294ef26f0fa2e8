"""The sandbox that a row describes, and the changes that an agent made to its working folder."""

import asyncio
import base64
import json
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from posttrain.columns import Row, from_cell
from posttrain.sandbox import AsyncSandbox, ExecResult, Limits, NoRoom, SandboxError
from posttrain.sandbox.images import PYTHON
from posttrain.sandbox.sdk.host import check_image
from posttrain.sandbox.spec import MIB, Command, Spec, check_seconds

_MAX_CHANGED_BYTES = 10 * MIB  # in base64, this still fits a command's output
_WAIT_FOR_ROOM_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class SandboxConfig:
    """Where a row's commands run. A row's own "image" and "workdir" come first."""

    substrate: str = "container"
    """container, microvm or vm."""
    image: str | None = None
    """An imported image. By default busybox's tools and Python."""
    workdir: str = "/work"
    """Where commands start and a row's files go. Only changes in this folder are graded."""
    memory_mb: int = 1024
    """MiB of memory for each sandbox."""
    setup_timeout: float = 600.0
    """Seconds for a row's "setup" command."""
    ttl: float = 3600.0
    """Seconds that an idle sandbox is kept, and so how long a killed run has to resume its episodes."""

    def __post_init__(self) -> None:
        if self.substrate == "function":
            raise ValueError("the function substrate keeps no files between commands; use container")
        check_seconds("setup_timeout", self.setup_timeout)
        check_seconds("ttl", self.ttl)
        self._spec({})

    def check(self, row: Row) -> None:
        """Raises ValueError if the row's "image", "workdir", "files" or "setup" is unfit."""
        check_image(self._spec(row))
        Command(_setup(row), files=row_files(row, "files"))

    async def open(self, row: Row, name: str | None = None) -> AsyncSandbox:
        """An empty sandbox. While the host's memory is taken, this waits for other sandboxes to close."""
        spec, deadline = self._spec(row), time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while True:
            try:
                return await AsyncSandbox.open(
                    name, spec.substrate, image=spec.image, workdir=spec.workdir, limits=spec.limits, ttl=self.ttl
                )
            except NoRoom:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.5)

    async def prepare(self, box: AsyncSandbox, row: Row) -> None:
        """Writes the row's "files" and runs its "setup"."""
        if (contents := row_files(row, "files")) or _setup(row):
            require("the row's setup", await box.exec(_setup(row) or ":", self.setup_timeout, files=contents))

    def _spec(self, row: Row) -> Spec:
        image, workdir = row.get("image") or self.image, row.get("workdir") or self.workdir
        spec = Spec(self.substrate, image, workdir=workdir, limits=Limits(memory_bytes=self.memory_mb * MIB))
        if not workdir.strip("/."):
            raise ValueError("workdir must be a folder of its own, not the root")
        return spec


class File(NamedTuple):
    """A file, a folder or a link. `mode` is as `os.lstat` gives it, and a link's content is its target."""

    content: bytes
    mode: int = stat.S_IFREG | 0o644


Changes = Mapping[str, File | None]  # by path in the working folder; None where it was removed


@dataclass(frozen=True)
class Workspace:
    """What it takes to build an agent's final working folder again, in a sandbox that the agent never touched."""

    config: SandboxConfig
    changes: Changes | None = field(repr=False)  # None if they are too large or cannot be read


async def record_files(box: AsyncSandbox) -> None:
    require("listing the working folder", await _in_guest(box, "record"))


async def collect_changes(box: AsyncSandbox) -> Changes | None:
    """Since `record_files`. None if they are too large or cannot be read."""
    result = await _in_guest(box, "collect", _MAX_CHANGED_BYTES)
    try:
        found = json.loads(result.stdout)
        return {path: file and File(base64.b64decode(file[1]), int(file[0])) for path, file in found.items()}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):  # the agent was root in there
        return None


async def apply_changes(box: AsyncSandbox, changes: Changes) -> bool:
    """Whether they could be written."""
    encoded = {path: file and [file.mode, base64.b64encode(file.content).decode()] for path, file in changes.items()}
    return not changes or (await _in_guest(box, "apply", encoded)).exit_code == 0


def written(contents: Mapping[PurePosixPath, bytes]) -> Changes:
    """With the folders above them, which replace any link that an agent put in their place."""
    folders = {str(folder): File(b"", stat.S_IFDIR) for path in contents for folder in path.parents[:-1]}
    return folders | {str(path): File(content) for path, content in contents.items()}


def row_files(row: Row, column: str) -> dict[str, bytes]:
    given = from_cell(row.get(column)) or {}
    if not isinstance(given, Mapping) or not all(isinstance(text, str | bytes | None) for text in given.values()):
        raise ValueError(f"{column} must be an object of contents by path")
    # Tables give every row every path, with nulls for those that it does not have.
    return {path: text.encode() if isinstance(text, str) else text for path, text in given.items() if text is not None}


@cache
def guest_source(name: str) -> str:
    return Path(__file__).parent.joinpath(name).read_text("utf-8")


async def _in_guest(box: AsyncSandbox, function: str, *arguments: object) -> ExecResult:
    """In the sandbox's read-only Python, isolated: an agent may have replaced the image's, or written a `json.py`."""
    return await box.exec([PYTHON, "-I", "-c", guest_source("changes.py"), function], stdin=json.dumps(arguments))


def _setup(row: Row) -> str:
    if not isinstance(setup := row.get("setup") or "", str):
        raise ValueError(f"setup must be a shell command, got {setup!r}")
    return setup


def require(what: str, result: ExecResult) -> None:
    if result.exit_code:
        ending = "timed out" if result.timed_out else f"ended with exit code {result.exit_code}"
        raise SandboxError(f"{what} {ending}: {result.stderr[-300:].decode(errors='replace').strip()}")
