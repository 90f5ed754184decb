"""POSTs with aiohttp, for a plain API key. Each event loop has one pool of connections, closed when the loop ends."""

import asyncio
import atexit
import contextlib
import itertools
import urllib.request
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
from yarl import URL

from ..threads import disown_after_fork
from ..wire.failures import broken, from_response
from ..wire.request import Request
from .base import CONNECT_SECONDS, MAX_ERROR_BYTES, Feed, Headers, Transport

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


class Direct(Transport):
    def __init__(self, base_url: str, api_key: str, headers: dict[str, str]) -> None:
        super().__init__((base_url.rstrip("/"), hash(api_key)))
        self.base = base = URL(base_url)
        self._messages = self._url("/v1/messages")
        self._key = api_key
        self._headers = {
            "authorization": f"Bearer {api_key}",
            "content-type": "application/json",
            "accept": "application/json",
            "user-agent": "toolturn",
        } | headers
        # Looked up once: aiohttp's own `trust_env` costs a thread hop on every request.
        proxies = {} if urllib.request.proxy_bypass(f"{base.host}:{base.port}") else urllib.request.getproxies()
        proxy = proxies.get(base.scheme) or proxies.get("all")
        self._proxy = proxy and URL(proxy if "://" in proxy else f"http://{proxy}")

    def secrets(self) -> list[str]:
        return [self._key] if len(self._key) > 8 else []

    def _url(self, path: str) -> URL:
        path, _, query = path.partition("?")
        url = self.base.with_path(self.base.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        return url.update_query(query)

    async def http(self, request: Request, on_headers: Headers, feed: Feed) -> None:
        session = await _session()
        try:
            async with session.request(
                "POST" if request.body else "GET",
                self._messages if request.path == "/v1/messages" else self._url(request.path),
                data=_Body(request.body) if request.body else None,
                headers=self._headers | request.headers,
                allow_redirects=False,
                proxy=self._proxy or None,
            ) as response:
                on_headers(response.headers)
                if response.status != 200:
                    raise from_response(response.status, response.headers, await _start_of(response))
                await _read(response.content, feed)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # Not chained: aiohttp's errors carry the request's headers, key included.
            detail = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
            failure = broken(f"The connection to {self.base.origin()} failed ({type(error).__name__}: {detail:.300})")
            failure.retryable = not isinstance(error, aiohttp.ClientConnectorCertificateError)
        else:
            return
        raise failure


class _Body(aiohttp.BytesPayload):
    """Bytes without aiohttp's warning past 1 MB, which a history with images soon is."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"", content_type="application/json")
        self._value, self._size = body, len(body)


async def _read(content: aiohttp.StreamReader, feed: Feed) -> None:
    pieces = content._buffer  # Private, but nothing public avoids these two costs.
    try:
        while first := await content.read(1):
            if len(pieces) > 1:  # aiohttp restarts its parser for each piece that is read, and each event is one.
                whole = b"".join(pieces)
                pieces.clear()
                pieces.append(whole)
            feed(first + content.read_nowait())
    except aiohttp.ClientError:
        feed(b"".join(pieces))  # What came just before a connection dropped has been billed, and may be everything.
        raise


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial
    except aiohttp.ClientError:  # The status says enough.
        return b""


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        _close_abandoned()
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=_TIMEOUT)
        keeper = _keep(loop, session)
        _sessions[loop] = session, keeper
        await anext(keeper)
    return _sessions[loop][0]


async def _keep(loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession) -> AsyncGenerator[None, None]:
    # A loop has no hook for its end, but it does close the async generators that are still suspended.
    try:
        yield
    finally:
        del _sessions[loop]
        await session.close()


def _close_abandoned(*, exiting: bool = False) -> None:
    """Close the pools of loops that were run by hand and never shut their generators down."""
    for loop, (session, keeper) in list(_sessions.items()):
        if loop.is_closed():
            with contextlib.suppress(StopIteration, RuntimeError, AttributeError):
                _close_sockets(session.connector)
                keeper.aclose().send(None)
        elif exiting and not loop.is_running():
            loop.run_until_complete(keeper.aclose())


def _close_sockets(connector: Any) -> None:
    # Without their loop, neither aiohttp nor asyncio has a public way to close them.
    for protocol, _ in itertools.chain(*connector._conns.values()):
        transport = getattr(getattr(protocol.transport, "_ssl_protocol", None), "_transport", protocol.transport)
        if socket := getattr(transport, "_sock", None):
            transport._sock = socket.close()


atexit.register(_close_abandoned, exiting=True)
disown_after_fork(_sessions)
