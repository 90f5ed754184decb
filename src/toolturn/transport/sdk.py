"""POSTs through a client of the official SDK, which knows every credential and cloud. Its own retries are off."""

import asyncio
import contextlib
import ssl
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache, partial
from typing import Any

import anthropic
import httpx2
from anthropic._base_client import AsyncHttpxClientWrapper
from anthropic._constants import RAW_RESPONSE_HEADER

from ..errors import APIError, DefinitionError, ToolturnError, UsageError
from ..threads import in_thread
from ..wire.failures import from_response, unconnected
from ..wire.json import decode
from ..wire.models import traits
from ..wire.request import SAMPLING_VERSION, VERSION, Request, with_betas
from .base import ERROR_SECONDS, MAX_ERROR_BYTES, Feed, Headers, Transport, secrets_in

_PLATFORMS = {
    "bedrock": (anthropic.AnthropicBedrock, anthropic.AsyncAnthropicBedrock),
    "mantle": (anthropic.AnthropicBedrockMantle, anthropic.AsyncAnthropicBedrockMantle),
    "vertex": (anthropic.AnthropicVertex, anthropic.AsyncAnthropicVertex),
    "foundry": (anthropic.AnthropicFoundry, anthropic.AsyncAnthropicFoundry),
    "anthropic": (anthropic.Anthropic, anthropic.AsyncAnthropic),
}
_OLD_VERSIONS = {"bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
_KEYS = ("api_key", "auth_token", "access_token", "aws_session_token")
_HUNG_UP = (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError)
_homes: weakref.WeakKeyDictionary[Any, asyncio.AbstractEventLoop] = weakref.WeakKeyDictionary()
"""The loop that each async HTTP client's connections belong to."""


class SDK(Transport):
    def __init__(self, client: Any) -> None:
        platform = next((name for name, kinds in _PLATFORMS.items() if isinstance(client, kinds)), None)
        if platform is None and not hasattr(client, "with_middleware"):
            raise DefinitionError(f"client must be a client of the anthropic package, not a {type(client).__name__}.")
        super().__init__(id(client), str(client.base_url))
        self.platform = platform or "anthropic"
        self._is_async = asyncio.iscoroutinefunction(client.post)
        self.client = client
        self._guarded: tuple[list[Any], Any] | None = None
        self._sent_secrets: list[str] = []
        self._pooled = False

    def secrets(self) -> list[str]:
        keys = (getattr(self.client, name, None) for name in _KEYS)
        return [key for key in keys if isinstance(key, str) and len(key) > 8] + self._sent_secrets

    async def http(self, request: Request, on_headers: Headers, feed: Feed, idle: float) -> None:
        with _as_api_errors(on_headers):
            try:
                async with self._client_here() as client:
                    method = client.post if request.body else client.get
                    call = partial(method, request.path, **self._arguments(request, idle))
                    await self._exchange(call, request.path == "/v1/messages", on_headers, feed)
            except anthropic.APIStatusError as error:
                self._sent_secrets = secrets_in(error.request.headers)
                raise

    async def _exchange(self, call: Callable[[], Any], repeatable: bool, on_headers: Headers, feed: Feed) -> None:
        """Sends once more if the token or a pooled connection had gone stale, which is no failure of the API's."""
        may_resend = repeatable and self._pooled

        def heard(headers: Any) -> None:
            nonlocal may_resend
            may_resend, self._pooled = False, True
            on_headers(headers)

        attempt = partial(self._on_loop if self._is_async else self._from_thread, call, heard, feed)
        try:
            await attempt()
            return
        except anthropic.AuthenticationError:
            if getattr(self.client, "_token_cache", None) is None:
                raise
        except anthropic.APIConnectionError as error:
            self._pooled = False
            if not (may_resend and isinstance(error.__cause__, _HUNG_UP)):
                raise
        await attempt()

    @contextlib.asynccontextmanager
    async def _client_here(self) -> AsyncIterator[Any]:
        """A copy of the client that has the guard, and connections that this loop can use."""
        settings = [getattr(self.client, name, None) for name in (*_KEYS, "base_url", "timeout")]
        if not self._guarded or self._guarded[0] != settings:
            self._guarded = settings, self.client.with_middleware(_Guard())
        client, loop = self._guarded[1], asyncio.get_running_loop()
        if not self._is_async or (home := _homes.setdefault(client._client, loop)) is loop:
            yield client
        elif isinstance(client._client, AsyncHttpxClientWrapper):  # The SDK made it, so there are no settings to lose.
            async with anthropic.DefaultAsyncHttpxClient(verify=_trust()) as connections:
                yield client.copy(http_client=connections)
        elif home.is_closed():
            _homes[client._client] = loop
            yield client
        else:
            raise UsageError("The client's http_client belongs to another event loop. Give the agent a sync client.")

    async def _on_loop(self, call: Callable[[], Any], on_headers: Headers, feed: Feed) -> None:
        response = (await call()).http_response
        async with contextlib.aclosing(response), contextlib.aclosing(response.aiter_bytes()) as chunks:
            on_headers(response.headers)
            async for chunk in chunks:
                feed(chunk)

    async def _from_thread(self, call: Callable[[], Any], on_headers: Headers, feed: Feed) -> None:
        loop = asyncio.get_running_loop()
        chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        responses: list[httpx2.Response] = []
        abandoned = threading.Event()

        def read() -> None:
            with contextlib.closing(call().http_response) as response:
                responses.append(response)
                loop.call_soon_threadsafe(on_headers, response.headers)
                for chunk in response.iter_bytes():
                    if abandoned.is_set():
                        return
                    loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        reader = in_thread(read)
        reader.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while (chunk := await chunks.get()) is not None:
                feed(chunk)
            reader.result()
        finally:
            abandoned.set()
            if not reader.cancel():
                reader.exception()  # Seen, if only to be outranked by the error on its way out.
            for response in responses:
                _hang_up(response)

    def _arguments(self, request: Request, idle: float) -> dict[str, Any]:
        headers = request.headers | {RAW_RESPONSE_HEADER: "stream"}  # As `with_streaming_response` does.
        sampling = headers["anthropic-version"] == SAMPLING_VERSION
        if headers["anthropic-version"] == VERSION or self.platform in _OLD_VERSIONS:
            del headers["anthropic-version"]
        for name, value in self.client.default_headers.items() if "anthropic-beta" in headers else ():
            if name.lower() == "anthropic-beta" and isinstance(value, str):
                headers = with_betas(headers, value.split(","))
        options: dict[str, Any] = {"headers": headers, "max_retries": 0, "follow_redirects": False}
        if self.client.timeout == anthropic.DEFAULT_TIMEOUT:  # Silence is for Limits.idle_seconds to judge.
            options["timeout"] = httpx2.Timeout(min(2 * idle, 86_400), connect=anthropic.DEFAULT_TIMEOUT.connect)
        arguments: dict[str, Any] = {"cast_to": object, "stream": True, "options": options}
        if not request.body:
            return arguments
        if self.client.middleware:  # It reads the parsed body, and the SDK's own acts only on beta requests.
            options["qualifiers"] = {"beta": "true"}
        elif self.platform not in _OLD_VERSIONS:
            return arguments | {"content": request.body}
        # Bedrock's and Vertex's clients move the model into the path, so they too want the body parsed.
        body, model = decode(request.body), traits(request.model)
        old = sampling or (self.platform == "bedrock" and model.claude and model.sampling)
        if old and self.platform in _OLD_VERSIONS:
            body["anthropic_version"] = _OLD_VERSIONS[self.platform]
        return arguments | {"body": body}


class _Guard(anthropic.Middleware):
    """Cuts an error's body short. With any middleware, Bedrock's client also turns its frames into events."""

    def handle(self, request: Any, call_next: Any) -> Any:
        response = (result := call_next(request)).http_response
        if not (response.is_success or response.is_closed):
            start, deadline = b"", time.monotonic() + ERROR_SECONDS
            response.request.extensions.get("timeout", {})["read"] = ERROR_SECONDS
            with (
                contextlib.suppress(anthropic.APIConnectionError, httpx2.HTTPError),
                contextlib.closing(response.stream),
            ):
                for chunk in response.stream:
                    if len(start := start + chunk) >= MAX_ERROR_BYTES or time.monotonic() > deadline:
                        break
            response.stream = httpx2.ByteStream(start)
        return result

    async def handle_async(self, request: Any, call_next: Any) -> Any:
        response = (result := await call_next(request)).http_response
        if not (response.is_success or response.is_closed):
            start = b""
            with contextlib.suppress(anthropic.APIConnectionError, httpx2.HTTPError, TimeoutError):
                async with contextlib.aclosing(response.stream), asyncio.timeout(ERROR_SECONDS):
                    async for chunk in response.stream:
                        if len(start := start + chunk) >= MAX_ERROR_BYTES:
                            break
            response.stream = httpx2.ByteStream(start)
        return result


@cache
def _trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _hang_up(response: httpx2.Response) -> None:
    """End a read that another thread is blocked in. Closing the response would not, and the model would write on."""
    if not response.is_closed and (stream := response.extensions.get("network_stream")):
        with contextlib.suppress(OSError):
            stream.get_extra_info("socket").shutdown(2)


@contextlib.contextmanager
def _as_api_errors(on_headers: Headers) -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:
        on_headers(error.response.headers)
        raise from_response(error.status_code, error.response.headers, error.response.content) from None
    except (anthropic.APIConnectionError, httpx2.HTTPError, httpx2.StreamError, OSError) as error:
        cause = error.__cause__ or error
        status = int(code) if isinstance(cause, httpx2.ProxyError) and (code := str(cause)[:3]).isdecimal() else 0
        raise unconnected(f"The connection failed ({type(cause).__name__}: {cause!s:.300})", cause, status) from None
    except (ToolturnError, asyncio.CancelledError):
        raise
    except Exception as error:  # A credential provider or a frame decoder, each with errors of its own.
        retryable = isinstance(error, anthropic.RetryableError) or type(error).__module__ == "botocore.eventstream"
        message = f"The SDK client failed ({type(error).__name__}: {error}). Check its settings and credentials."
        raise APIError(message, type="client_error", retryable=retryable) from error
