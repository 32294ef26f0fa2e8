"""What the edge asks of a substrate. Everything runs on one asyncio loop, and calls may overlap.

Any method raises SandboxLost once the sandbox has died, and ValueError for bad input or for something that the
substrate does not offer. Paths are resolved inside the sandbox, relative to its workdir.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.sandbox.results import CallResult, ExecResult, TerminalOutput
from posttrain.sandbox.spec import Command, Spec

if TYPE_CHECKING:
    from posttrain.sandbox.images import Image, ImageStore


class Instance(ABC):
    """One live sandbox. `guest.instance.GuestInstance` implements all but the last four methods over a byte stream."""

    spec: Spec

    @property
    @abstractmethod
    def alive(self) -> bool:
        """False once it is lost or destroyed."""

    @abstractmethod
    async def exec(self, command: Command) -> ExecResult:
        """Returns when the command's first process ends. Background jobs live on, except after a timeout."""

    @abstractmethod
    async def call(
        self,
        source: str,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> CallResult:
        """Runs Python `source` in a new process and calls its function `name`. Arguments and value are JSON."""

    @abstractmethod
    async def shell(self, script: str, timeout: float | None = None) -> ExecResult:
        """Runs in the one persistent shell, which keeps its folder, variables and functions. Calls queue up."""

    @abstractmethod
    async def read_file(self, path: str, max_bytes: int | None = None) -> bytes:
        """Raises FileNotFoundError, IsADirectoryError or OSError; ValueError past `max_bytes` (None: 256 MiB)."""

    @abstractmethod
    async def write_file(self, path: str, data: bytes, mode: int | None = None) -> None:
        """Creates the folders above it. Raises IsADirectoryError or OSError."""

    @abstractmethod
    async def open_terminal(self, command: str | None = None, rows: int = 24, columns: int = 80) -> int:
        """Starts a command (None: a shell) on a pseudo-terminal. Returns the terminal's number, counting from 1."""

    @abstractmethod
    async def write_terminal(self, terminal: int, data: bytes) -> None: ...

    @abstractmethod
    async def read_terminal(self, terminal: int, timeout: float = 1.0, until: bytes | None = None) -> TerminalOutput:
        """All unread output, as soon as there is some (or it holds `until`), the program ends or time is up."""

    @abstractmethod
    async def resize_terminal(self, terminal: int, rows: int, columns: int) -> None: ...

    @abstractmethod
    async def close_terminal(self, terminal: int) -> None:
        """Kills everything that was started on it."""

    @abstractmethod
    async def snapshot(self, folder: Path) -> None:
        """Saves the state in an empty folder, for `Substrate.start`. The folder outlives this sandbox."""

    @abstractmethod
    async def commit(self, name: str) -> "Image":
        """Stores the files that changed as a new layer on top of the sandbox's image."""

    @abstractmethod
    async def memory_bytes(self) -> int:
        """Host memory in use."""

    @abstractmethod
    async def destroy(self) -> None:
        """Leaves no process, mount, cgroup or file. Works on a lost sandbox, and a second time."""


class Substrate(ABC):
    """Makes sandboxes of one kind. `folder` is its own: no other live Substrate may use it. Building one is free."""

    def __init__(self, folder: Path, images: "ImageStore") -> None:
        self.folder, self.images = folder, images

    @abstractmethod
    async def start(self, spec: Spec, snapshot: Path | None = None) -> Instance:
        """A new sandbox, ready for commands. With a snapshot, `spec` is that of the sandbox it was taken from.

        Raises IsolationUnavailable if this host cannot isolate it.
        """

    @abstractmethod
    async def reap(self) -> None:
        """Removes what a dead edge left in `folder`. Call it before the first `start`. It needs no privilege or
        program when nothing was left."""

    async def close(self) -> None:
        """Releases what the sandboxes shared (pools, mounted layers). Call it after destroying them."""
        await self.reap()
