"""QEMU's machine protocol (QMP), one command at a time."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Any

from posttrain.sandbox.errors import SandboxError, SandboxLost

_ANSWER_SECONDS = 300.0


class Monitor:
    """Owns its line, and closes it when QEMU ends."""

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
