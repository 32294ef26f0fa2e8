"""One running QEMU, with its monitor, and the agent on a virtio port."""

import asyncio
import json
import os
import shutil
import socket
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar

from posttrain.sandbox.errors import SandboxError, SandboxLost
from posttrain.sandbox.images import BUSYBOX, PYTHON, TOOLKIT, ImageStore
from posttrain.sandbox.spec import MIB, Spec
from posttrain.sandbox.substrates.base import GuestInstance
from posttrain.sandbox.substrates.qemu import state
from posttrain.sandbox.substrates.qemu.host import qemu_command
from posttrain.sandbox.substrates.qemu.state import Description

_ANSWER_SECONDS = 300.0
AGENT_FOLDER = f"{TOOLKIT}/agent"
RUN_AGENT = f"{PYTHON} -I -S -B {AGENT_FOLDER}/main.py --busybox {BUSYBOX} --port"
# Shell functions for both kinds of guest. The limits arrive in the port's name, which needs no kernel command line.
GUEST_FUNCTIONS = """
find_port() {
    until named=$(grep -sH "^posttrain[.]$1" /sys/class/virtio-ports/*/name) && port=${named%/name:*} &&
        port=/dev/${port##*/} && [ -e $port ]; do sleep 0.02; done
}
enter_limits() {
    limits=${named##*agent.}
    echo '+pids +memory' >$1/cgroup.subtree_control && mkdir $1/posttrain &&
        echo ${limits%.*} >$1/posttrain/pids.max && echo ${limits#*.} >$1/posttrain/memory.max &&
        echo 0 >$1/posttrain/cgroup.procs
}
"""
_CONSOLE_BYTES = 3000


class Monitor:
    """QEMU's machine protocol (QMP), one command at a time. It owns its line, and closes it when QEMU ends."""

    def __init__(self, line: socket.socket) -> None:
        self._line, self._asked = line, 0
        self._replies: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        self.listener = asyncio.create_task(self._listen())

    async def ask(self, command: str, arguments: dict[str, Any] | None = None, *descriptors: int) -> Any:
        self._asked += 1
        request = json.dumps({"execute": command, "arguments": arguments or {}, "id": self._asked}).encode()
        try:
            socket.send_fds(self._line, [request], descriptors)
            async with asyncio.timeout(_ANSWER_SECONDS):
                while (reply := await self._replies.get()) and reply["id"] != self._asked:
                    pass  # the answer to a cancelled command
        except OSError:
            reply = None
        if reply is None:
            raise SandboxLost("the sandbox is lost: QEMU has ended or does not answer")
        if "error" in reply:
            raise SandboxError(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    async def wait_while(self, query: str, *statuses: str) -> None:
        while (await self.ask(query)).get("status") in statuses:
            await asyncio.sleep(0.005)

    async def _listen(self) -> None:
        """Events are dropped as they come: a guest can cause any number, and QEMU would keep the unread ones."""
        unread = b""
        with self._line, suppress(OSError):
            while chunk := await asyncio.get_running_loop().sock_recv(self._line, 1 << 16):
                *lines, unread = (unread + chunk).split(b"\n")
                for message in map(json.loads, lines):
                    if "id" in message:
                        self._replies.put_nowait(message)
        self._replies.put_nowait(None)


class Machine(GuestInstance):
    """The folder holds final files and the top disk. Whatever else QEMU opens lies in its subfolder `run`."""

    BUS: ClassVar[str]  # the last word of a virtio device's name
    SYSTEM_MIB: ClassVar[int]  # memory for the guest's kernel and services, beside the commands' limit
    PORTS: ClassVar[tuple[str, ...]] = ("agent",)

    def __init__(self, spec: Spec, description: Description, folder: Path, images: ImageStore) -> None:
        super().__init__(spec)
        self.description, self.folder, self.images = description, folder, images
        self.process: asyncio.subprocess.Process | None = None
        self.lines: dict[str, socket.socket] = {}
        self.changing = asyncio.Lock()
        self._console = b""
        self._watcher: asyncio.Task[None] | None = None

    @abstractmethod
    def hardware(self) -> list[str]:
        """QEMU's arguments for the board and for every drive but the writable one, whose id is `disk`."""

    def started(self) -> None:
        """Called before the guest of a restored machine runs."""

    async def boot(self, seconds: float) -> None:
        await self._launch()
        await self._connect(seconds)

    async def restore(self, snapshot: Path, seconds: float) -> None:
        def prepare() -> None:
            state.share([path for path in state.final_files(snapshot) if path.name != state.MEMORY], self.folder)
            state.add_disk(self.folder, self.description.disk_bytes)

        def send(line: socket.socket) -> None:
            # If QEMU leaves, it says why.
            with line, (snapshot / state.MEMORY).open("rb") as file, suppress(ConnectionError):
                line.sendfile(file)

        await asyncio.to_thread(prepare)
        await self._launch("-incoming", "defer")
        await self._migrate("migrate-incoming", send)
        await self._monitor.wait_while("query-status", "inmigrate")
        self.started()
        await self._monitor.ask("cont")
        await self._connect(seconds)

    async def snapshot(self, folder: Path) -> None:
        # A caller that gives up must not leave the machine stopped, or halfway to its next disk.
        await asyncio.shield(self.save(folder))
        await asyncio.to_thread(state.make_durable, folder)

    async def save(self, folder: Path) -> None:
        def receive(line: socket.socket) -> None:
            with line, (folder / state.MEMORY).open("xb") as file, line.makefile("rb") as stream:
                shutil.copyfileobj(stream, file, MIB)

        async with self.changing, self.client.quiet():
            if len(state.chain(self.folder)) >= state.MAX_DISKS:
                raise ValueError(f"a virtual machine's chain of snapshots holds {state.MAX_DISKS} disks at most")
            await self._monitor.ask("stop")
            try:
                final = state.final_files(self.folder)
                await self._next_disk()
                await self._monitor.ask("migrate-set-parameters", {"max-bandwidth": 1 << 40})
                await self._migrate("migrate", receive)
            finally:
                await self._monitor.wait_while("query-migrate", "setup", "active", "device")
                await self._monitor.wait_while("query-status", "finish-migrate")
                ending = await self._monitor.ask("query-migrate")
                await self._monitor.ask("cont")
            if ending["status"] != "completed":
                raise SandboxError(f"QEMU could not save the machine: {ending.get('error-desc')}")
            await asyncio.to_thread(state.share, final, folder)

    async def memory_bytes(self) -> int:
        self.client.check()
        assert self.process is not None
        try:
            return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        except OSError as error:
            raise SandboxLost("the sandbox is lost: QEMU has ended") from error

    async def destroy(self) -> None:
        self.disconnect()
        if self.process is not None and self._watcher is not None:
            with suppress(ProcessLookupError):
                self.process.kill()
            await asyncio.shield(self._watcher)
        async with self.changing:
            while self.lines:
                self.lines.popitem()[1].close()
            await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def last_words(self) -> str:
        """The end of the console and of QEMU's own messages, without the codes that a terminal would obey."""
        return "".join(filter(lambda char: char.isprintable() or char == "\n", self._console.decode(errors="replace")))

    async def _launch(self, *extra: str) -> None:
        machine = self.description
        (self.folder / "run").mkdir()
        # The guest's kernel needs a table of its pages, and queues for each disk.
        memory_mib = machine.memory_bytes * 33 // 32 // MIB + self.SYSTEM_MIB + len(machine.layers)
        command = qemu_command(machine.accelerator, memory_mib, machine.cpus)
        # The guest's flushes are not passed on: a machine does not outlive its host, and a snapshot is synced whole.
        disk = f"file={state.chain(self.folder)[-1]},format=qcow2,cache=unsafe,werror=report"
        command += ["-drive", f"if=none,id=disk,{disk}", *self.hardware(), "-device", f"virtio-serial-{self.BUS}"]
        with ExitStack() as stack:
            descriptors = []
            for name in ("monitor", *self.PORTS):
                self.lines[name], theirs = socket.socketpair()
                self.lines[name].setblocking(False)
                descriptors.append(stack.enter_context(theirs).fileno())
                command += ["-chardev", f"socket,id={name},fd={theirs.fileno()}"]
            for name in self.PORTS:
                label = f"posttrain.{name}.{machine.processes}.{machine.memory_bytes}"
                command += ["-device", f"virtserialport,chardev={name},name={label}"]
            self.process = await asyncio.create_subprocess_exec(
                *(*command, "-mon", "chardev=monitor,mode=control", *extra),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                cwd=self.folder,
                env={},
                pass_fds=descriptors,
                start_new_session=True,
                restore_signals=False,  # SIGXFSZ stays ignored, so a write past the limit fails and kills nothing
            )
        self._watcher = asyncio.create_task(self._watch(self.process))
        self._monitor = Monitor(self.lines.pop("monitor"))
        await self._monitor.ask("qmp_capabilities")

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        while process.stdout and (chunk := await process.stdout.read(1 << 16)):
            self._console = (self._console + chunk)[-_CONSOLE_BYTES:]
            await asyncio.sleep(0.005)  # QEMU writes the console a byte at a time
        await process.wait()
        await self._monitor.listener

    async def _connect(self, seconds: float) -> None:
        reader, writer = await asyncio.open_connection(sock=self.lines.pop("agent"))
        await self.connect(reader, writer, self.description.env, self.description.workdir, seconds)

    async def _next_disk(self) -> None:
        name = await asyncio.to_thread(state.add_disk, self.folder, self.description.disk_bytes)
        switch = {"device": "disk", "snapshot-file": name, "format": "qcow2", "mode": "existing"}
        try:
            await self._monitor.ask("blockdev-snapshot-sync", switch)
        except SandboxError:
            (self.folder / name).unlink()
            raise

    async def _migrate(self, command: str, copy: Callable[[socket.socket], None]) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                await self._monitor.ask("getfd", {"fdname": "state"}, theirs.fileno())
            await self._monitor.ask(command, {"uri": "fd:state"})
            # The thread has a descriptor of its own, since a cancellation closes this one while it still runs.
            await asyncio.to_thread(copy, ours.dup())
