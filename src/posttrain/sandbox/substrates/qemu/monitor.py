"""QEMU's machine protocol (QMP), one command at a time."""

import asyncio
import json
import socket
from typing import Any

from posttrain.sandbox.errors import SandboxError, SandboxLost

_ANSWER_SECONDS = 300.0


class Monitor:
    def __init__(self, line: socket.socket) -> None:
        line.setblocking(False)
        self._line, self._unread, self._asked = line, b"", 0

    async def ask(self, command: str, arguments: dict[str, Any] | None = None, *descriptors: int) -> Any:
        self._asked += 1
        request = json.dumps({"execute": command, "arguments": arguments or {}, "id": self._asked}).encode()
        try:
            socket.send_fds(self._line, [request], descriptors)
            async with asyncio.timeout(_ANSWER_SECONDS):
                while (reply := await self._next()).get("id") != self._asked:
                    pass  # the greeting, an event, or the answer to a cancelled command
        except OSError as error:
            raise SandboxLost(f"the sandbox is lost: QEMU does not answer ({error!r})") from error
        if "error" in reply:
            raise SandboxError(f"QEMU refused {command}: {reply['error']['desc']}")
        return reply["return"]

    async def wait_while(self, query: str, *statuses: str) -> dict[str, Any]:
        while (state := await self.ask(query)).get("status") in statuses:
            await asyncio.sleep(0.005)
        return state

    async def _next(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not (chunk := await asyncio.get_running_loop().sock_recv(self._line, 1 << 16)):
                raise ConnectionResetError("it has ended")
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\n")
        return json.loads(message)
