"""JSON calls and event streams to one server, with its faults sorted into those worth a retry and the rest."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

_WORTH_A_RETRY = (408, 409, 425, 429)


class ServerError(ConnectionError):
    """A server failed, or said something that cannot be trusted."""


class Refused(ValueError):
    """A server says that the call itself is wrong."""


class Connection:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self.url = session, url

    async def json(self, route: str, body: Any = None) -> Any:
        """POST the body, or GET if there is none. An empty answer gives None."""
        async with self._call(route, body) as response:
            return json.loads(await response.read() or b"null")

    async def post(self, route: str, body: Any = None) -> None:
        """For a call whose status says all."""
        async with self._call(route, body or {}) as response:
            await response.read()

    async def events(self, route: str, body: Any) -> AsyncGenerator[Any, None]:
        """The JSON of each server-sent event. A line that is cut short is left out."""
        async with self._call(route, body) as response:
            rest = bytearray()
            async for chunk in response.content.iter_any():  # lines can be longer than aiohttp's readline allows
                rest += chunk
                if b"\n" not in chunk:  # a routing takes thousands of chunks, and must not be scanned for each
                    continue
                *lines, rest = rest.split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                        continue
                    event = json.loads(data)
                    if error := event.get("error"):
                        raise self.fault(error.get("code") if isinstance(error, dict) else None, str(error))
                    yield event

    def fault(self, status: object, text: str) -> Exception:
        message = f"{self.url} answered {status or 'with an error'}: {text[:500]}"
        if isinstance(status, int) and status < 500 and status not in _WORTH_A_RETRY:
            return Refused(message)
        return ServerError(message)

    @asynccontextmanager
    async def _call(self, route: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, self.url + route, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise self.fault(response.status, await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ServerError(f"{self.url}{route}: {type(error).__name__}: {error}") from error
