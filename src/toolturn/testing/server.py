"""An HTTP server on loopback, in a thread of its own. Closing it waits for no client and leaves nothing open."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from aiohttp import web

from .script import Pause

Part = bytes | Pause | None
"""Bytes to write, a time to wait, or None to hang up."""

_BACKLOG = 4096


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    parts: Iterable[Part]


class Server:
    def __init__(self, respond: Callable[[web.BaseRequest], Awaitable[Response]], port: int) -> None:
        self._respond = respond
        # Listening from here on, so there is no need to wait for the thread: early clients queue.
        self._socket = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
        self.port: int = self._socket.getsockname()[1]
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="toolturn-fake-api", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # On exit it cancels the handlers.
            runner.run(self._serve())

    async def _serve(self) -> None:
        http = web.Server(self._handle, handler_cancellation=True, access_log=None)
        listener = await self._loop.create_server(http, sock=self._socket, backlog=_BACKLOG)
        await self._closing.wait()
        self._loop.remove_reader(self._socket)
        for _ in range(3):  # A socket just accepted takes this many turns of the loop to become a connection.
            await asyncio.sleep(0)
        listener.close()
        for connection in http.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        out = web.StreamResponse()
        with contextlib.suppress(ConnectionError):  # A client may leave at any time.
            response = await self._respond(request)
            out.set_status(response.status)
            out.headers.update(response.headers)
            for part in response.parts:
                if isinstance(part, Pause):
                    await asyncio.sleep(part.seconds)
                elif part is not None:
                    await out.prepare(request)
                    await out.write(part)
                    await asyncio.sleep(0)
                elif request.transport:
                    request.transport.close()
        return out
