"""Stateless calls on pools of warm containers. Sandboxes with the same image and limits share their pools.

A container serves one call at a time, so the limits are the call's own. Inside it, no call finds anything
of the last (see guest/agent/stateless.py).
"""

import asyncio
import marshal
import os
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.guest.agent import wire
from posttrain.sandbox.images import Image, ImageStore
from posttrain.sandbox.results import ExecResult
from posttrain.sandbox.spec import Command, Spec
from posttrain.sandbox.substrates import base
from posttrain.sandbox.substrates.container import Container, ContainerSubstrate

WARM = 3  # they take turns, so that one has time to clean up and prepare while another serves
POOL_SIZE = max(16, os.cpu_count() or 1)  # further calls wait, and their timeouts start when they do
IDLE_SECONDS = 60.0  # then a pool shrinks to WARM, or to nothing if no sandbox uses it


class Pool:
    def __init__(self, containers: ContainerSubstrate, spec: Spec, image: Image, serves: str) -> None:
        self.users = 0
        self._serves = serves
        self.idle: deque[Container] = deque()
        self.busy: set[Container] = set()
        self._containers, self._spec, self._image = containers, spec, image
        self._places = asyncio.Semaphore(POOL_SIZE)
        self._warming = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def warm(self) -> None:
        if len(self.idle) + len(self.busy) >= WARM:
            return
        async with self._warming:
            missing = WARM - len(self.idle) - len(self.busy)
            started = await asyncio.gather(*(self._add() for _ in range(missing)), return_exceptions=True)
        for error in filter(None, started):
            raise error

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Container]:
        async with self._places:
            while self.idle and not self.idle[0].alive:
                self._later(self.idle.popleft().destroy())
            container = self.idle.popleft() if self.idle else await self._launch()
            self.busy.add(container)
            try:
                yield container
            finally:
                self.busy.remove(container)
                if container.alive:
                    self.idle.append(container)
                else:
                    self._later(container.destroy())
                self.rest()

    def rest(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._shrink)

    async def close(self) -> None:
        await asyncio.gather(*self._chores, *(container.destroy() for container in (*self.idle, *self.busy)))
        self.idle.clear()
        if self._timer is not None:
            self._timer.cancel()

    async def _launch(self) -> Container:
        return await self._containers.launch(self._spec, self._image, calls=self._serves)

    async def _add(self) -> None:
        self.idle.append(await self._launch())

    def _shrink(self) -> None:
        while len(self.idle) > (WARM if self.users else 0):
            self._later(self.idle.pop().destroy())

    def _later(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)


class Functions(base.Instance):
    def __init__(self, spec: Spec, image: Image, pools: Sequence[Pool]) -> None:
        self.spec, self._pools = spec, pools
        self._commands, self._python = pools
        self._env, self._workdir = base.command_settings(spec, image.env, image.workdir)
        self._serving: set[Container] = set()
        self._destroyed = False
        for pool in pools:
            pool.users += 1

    @property
    def alive(self) -> bool:
        return not self._destroyed

    async def exec(self, command: Command) -> ExecResult:
        return (await self._run(self._commands, *base.program_of(command), command))[0]

    async def run_python(self, request: bytes, timeout: float | None) -> tuple[ExecResult, bytes]:
        command = Command("", timeout, stdin=request)
        self._check()
        await self._python.warm()
        return await self._run(self._python, wire.PYTHON, [], command)

    async def memory_bytes(self) -> int:
        """Its share of the pools."""
        self._check()
        total = 0
        for container in [container for pool in self._pools for container in (*pool.idle, *pool.busy)]:
            with suppress(SandboxError):
                total += await container.memory_bytes()
        return total // self._commands.users

    async def destroy(self) -> None:
        if not self._destroyed:
            self._destroyed = True
            for pool in self._pools:
                pool.users -= 1
                pool.rest()
            await asyncio.gather(*(container.destroy() for container in self._serving))

    async def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self._check()
        raise ValueError(
            "the function substrate keeps nothing between calls, so it has only exec and call: "
            "send files along with a command, or use the container substrate"
        )

    shell = read_file = write_file = snapshot = commit = _refuse
    open_terminal = write_terminal = read_terminal = resize_terminal = close_terminal = _refuse

    def _check(self) -> None:
        if self._destroyed:
            raise SandboxLost("the sandbox is lost: it was destroyed")

    async def _run(self, pool: Pool, kind: int, args: list[str], command: Command) -> tuple[ExecResult, bytes]:
        files = [(path, len(content)) for path, content in command.files.items()]
        what = (kind, args, self._workdir, command.cwd, {**self._env, **command.env}, files)
        request = marshal.dumps(what, wire.MARSHAL_VERSION)
        stdin = b"".join((wire.LENGTH.pack(len(request)), request, *command.files.values(), command.stdin))
        timeout = base.timeout_seconds(self.spec, command.timeout)
        self._check()
        async with pool.lend() as container:
            self._check()
            self._serving.add(container)
            try:
                return await container.client.run(wire.ISOLATE, None, stdin, timeout, self.spec.limits.output_bytes)
            finally:
                self._serving.remove(container)


class FunctionSubstrate(base.Substrate):
    def __init__(self, folder: Path, images: ImageStore) -> None:
        super().__init__(folder, images)
        self._containers = ContainerSubstrate(folder, images)
        self._pools: dict[object, list[Pool]] = {}

    async def start(self, spec: Spec, snapshot: Path | None = None) -> Functions:
        if snapshot is not None:
            raise ValueError("the function substrate has no state, so it cannot start from a snapshot")
        image, limits = await self._containers.image(spec), spec.limits
        key = (image.layers, limits.memory_bytes, limits.processes, limits.disk_bytes, limits.cpus, *spec.waive)
        if key not in self._pools:
            self._pools[key] = [Pool(self._containers, spec, image, serves) for serves in ("commands", "python")]
        functions = Functions(spec, image, self._pools[key])
        try:
            await self._pools[key][0].warm()  # Python's waits for its first call
        except BaseException:
            await functions.destroy()
            raise
        return functions

    async def reap(self) -> None:
        await self._containers.reap()

    async def close(self) -> None:
        pools, self._pools = self._pools, {}
        await asyncio.gather(*(pool.close() for pair in pools.values() for pool in pair))
        await self.reap()
