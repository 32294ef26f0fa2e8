"""Starts machines. Each kind boots once and is saved; sandboxes are restored from that, which is far quicker."""

import asyncio
import logging
import os
import shutil
import signal
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import ClassVar

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.images import ImageStore
from posttrain.sandbox.spec import Spec, check_seconds
from posttrain.sandbox.substrates.base import Substrate
from posttrain.sandbox.substrates.qemu.host import EMULATION_WARNING, PACKAGES, choose_accelerator, program
from posttrain.sandbox.substrates.qemu.machine import Machine
from posttrain.sandbox.substrates.qemu.state import Description

KEPT_BOOTS = 8


class QemuSubstrate(Substrate):
    MACHINE: ClassVar[type[Machine]]
    BOOT_ADVICE: ClassVar[str] = ""

    def __init__(self, folder: Path, images: ImageStore) -> None:
        super().__init__(folder.absolute(), images)
        self._boots: dict[str, asyncio.Task[Path]] = {}  # by description, least recently used first
        self._starting = 0
        self._choosing = asyncio.Lock()
        self._accelerator: str | None = None

    @abstractmethod
    def describe(self, spec: Spec, accelerator: str) -> Description: ...

    @abstractmethod
    def build(self, description: Description, folder: Path) -> None:
        """Write the files that a new machine boots from, the first disk of its chain among them."""

    def check(self, description: Description) -> None:
        """Raise ValueError if what a snapshot was built on is gone."""

    async def start(self, spec: Spec, snapshot: Path | None = None) -> Machine:
        for name in PACKAGES:
            program(name)
        async with self._choosing:
            if self._accelerator is None:  # both kinds of machine share the outcome of one trial
                self._accelerator = await asyncio.to_thread(choose_accelerator, self.folder.parent)
                if self._accelerator == "tcg":
                    logging.getLogger(__name__).warning(EMULATION_WARNING)
        self._starting += 1
        try:
            snapshot = snapshot or await self._booted(await asyncio.to_thread(self.describe, spec, self._accelerator))
            description = Description.load(snapshot, spec.substrate)
            if description.accelerator != self._accelerator:
                raise ValueError(f"the snapshot was taken with {description.accelerator}, not {self._accelerator}")
            self.check(description)
            async with self._new(spec, description, "") as machine:
                await machine.restore(snapshot, _boot_seconds())
            return machine
        finally:
            self._starting -= 1
            self._drop_old_boots()

    async def reap(self) -> None:
        for boot in self._boots.values():
            boot.cancel()
        await asyncio.gather(*self._boots.values(), return_exceptions=True)
        self._boots.clear()
        if (machines := (self.folder / "machines").resolve()).exists():
            await asyncio.to_thread(_end_machines, machines)
            await asyncio.to_thread(shutil.rmtree, machines)

    async def _booted(self, description: Description) -> Path:
        key = repr(description)
        boot = self._boots.pop(key) if key in self._boots else asyncio.create_task(self._boot(description))
        self._boots[key] = boot
        try:
            return await asyncio.shield(boot)
        except Exception:
            if self._boots.get(key) is boot:
                del self._boots[key]
            raise

    async def _boot(self, description: Description) -> Path:
        async with self._new(Spec(description.substrate), description, self.BOOT_ADVICE) as machine:
            await asyncio.to_thread(self.build, description, machine.folder)
            description.save(machine.folder)
            await machine.boot(_boot_seconds())
            (saved := machine.folder / "saved").mkdir()
            await machine.save(saved)
            saved = saved.rename(machine.folder.with_suffix(".booted"))
            await machine.destroy()
        return saved

    @asynccontextmanager
    async def _new(self, spec: Spec, description: Description, advice: str) -> AsyncIterator[Machine]:
        (folder := self.folder / "machines" / uuid.uuid4().hex).mkdir(parents=True)
        machine = self.MACHINE(spec, description, folder, self.images)
        try:
            yield machine
        except BaseException as error:
            await machine.destroy()
            if isinstance(error, SandboxLost):
                message = f"the virtual machine did not start ({error}). {advice}Its last output:\n"
                raise SandboxError(message + machine.last_words()) from error
            raise

    def _drop_old_boots(self) -> None:
        for key, boot in list(self._boots.items())[:-KEPT_BOOTS]:
            if boot.done() and not self._starting:
                del self._boots[key]
                if not boot.exception():
                    shutil.rmtree(boot.result())


def _boot_seconds() -> float:
    name = "POSTTRAIN_SANDBOX_BOOT_SECONDS"
    return check_seconds(name, float(os.environ.get(name) or 300))


def _end_machines(machines: Path) -> None:
    """QEMU dies with the edge, unless the edge died just as it started. A machine runs in its own folder."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().parent == machines and "qemu" in (process / "comm").read_text():
                os.kill(int(process.name), signal.SIGKILL)
