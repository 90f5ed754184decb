"""POSTs with aiohttp, for a plain API key. Each event loop has one pool of connections, closed when the loop ends."""

import asyncio
import atexit
import base64
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable
from typing import Any

import aiohttp
from yarl import URL

from ..threads import disown_after_fork
from ..wire.failures import from_response, unconnected
from ..wire.request import Request, with_betas
from .base import CONNECT_SECONDS, ERROR_SECONDS, MAX_ERROR_BYTES, Feed, Headers, Transport, secrets_in
from .network import open_socket, proxy_for, trust

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}


class Direct(Transport):
    def __init__(self, base_url: str, api_key: str, headers: dict[str, str]) -> None:
        super().__init__((base_url.rstrip("/"), hash(api_key)), base_url)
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
        self._proxy = proxy = proxy_for(base)
        self._trust = trust() if "https" in (base.scheme, proxy and proxy.scheme) else True

    def secrets(self) -> list[str]:
        keys = [self._key]
        if self._proxy and (password := self._proxy.password):
            keys += password, base64.b64encode(f"{self._proxy.user or ''}:{password}".encode()).decode()
        return [key for key in keys if len(key) > 8] + secrets_in(self._headers)

    def _url(self, path: str) -> URL:
        path, _, query = path.partition("?")
        url = self.base.with_path(self.base.raw_path.rstrip("/") + path, encoded=True, keep_query=True)
        return url.update_query(query)

    async def http(self, request: Request, on_headers: Headers, feed: Feed, idle: float) -> None:
        body = _Body(request.body) if request.body else None
        try:
            try:
                response = await self._start(await _session(), request, body)
            except aiohttp.ClientConnectionError:
                if not (body and body.pooled and request.path == "/v1/messages"):  # A batch must not be made twice.
                    raise
                # The server closed an idle connection just as it was taken, and may have closed the others too.
                async with _new_session() as session:
                    await _receive(await self._start(session, request, body), on_headers, feed)
            else:
                await _receive(response, on_headers, feed)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # Not chained: aiohttp's errors carry the request's headers, key included.
            detail = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
            text = f"The connection to {self.base.origin()} failed ({type(error).__name__}: {detail:.300})"
            failure = unconnected(text, error, error.status if isinstance(error, aiohttp.ClientHttpProxyError) else 0)
        else:
            return
        raise failure

    def _start(
        self, session: aiohttp.ClientSession, request: Request, body: "_Body | None"
    ) -> Awaitable[aiohttp.ClientResponse]:
        headers = self._headers | request.headers
        if betas := self._headers.get("anthropic-beta"):
            headers = with_betas(headers, betas.split(","))
        return session.request(
            "POST" if body else "GET",
            self._messages if request.path == "/v1/messages" else self._url(request.path),
            data=body,
            headers=headers,
            allow_redirects=False,
            proxy=self._proxy,
            ssl=self._trust,
        )


class _Body(aiohttp.BytesPayload):
    """Bytes without aiohttp's warning past 1 MB, which a history with images soon is."""

    pooled = True
    """Whether it went out on a connection that had been used before."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"", content_type="application/json")
        self._value, self._size = body, len(body)


class _Connector(aiohttp.TCPConnector):
    async def _create_connection(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Any:
        if isinstance(req.body, _Body):  # aiohttp's tracing tells this too, at a cost for every chunk.
            req.body.pooled = False
        return await super()._create_connection(req, *args, **options)


async def _receive(response: aiohttp.ClientResponse, on_headers: Headers, feed: Feed) -> None:
    async with response:
        on_headers(response.headers)
        if response.status != 200:
            raise from_response(response.status, response.headers, await _start_of(response))
        await _read(response.content, feed)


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
    start = b""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # The status says enough.
        async with asyncio.timeout(ERROR_SECONDS):
            while piece := await response.content.read(MAX_ERROR_BYTES - len(start)):
                start += piece
    return start


def _new_session() -> aiohttp.ClientSession:
    connector = _Connector(limit=0, socket_factory=open_socket)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=_TIMEOUT)


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        _close_abandoned()
        session = _new_session()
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
