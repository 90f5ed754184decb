"""POSTs through a client of the official SDK, which knows every credential and cloud. Its own retries are off."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import anthropic
import httpx2

from ..errors import APIError, DefinitionError
from ..threads import in_thread
from ..wire.failures import broken, from_response
from ..wire.json import decode
from ..wire.models import traits
from ..wire.request import SAMPLING_VERSION, Request
from .base import Feed, Headers, Transport

_PLATFORMS = {
    "bedrock": (anthropic.AnthropicBedrock, anthropic.AsyncAnthropicBedrock),
    "mantle": (anthropic.AnthropicBedrockMantle, anthropic.AsyncAnthropicBedrockMantle),
    "vertex": (anthropic.AnthropicVertex, anthropic.AsyncAnthropicVertex),
    "foundry": (anthropic.AnthropicFoundry, anthropic.AsyncAnthropicFoundry),
    "anthropic": (anthropic.Anthropic, anthropic.AsyncAnthropic),
}
_OLD_VERSIONS = {"bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}


class SDK(Transport):
    def __init__(self, client: Any) -> None:
        platform = next((name for name, kinds in _PLATFORMS.items() if isinstance(client, kinds)), None)
        if platform is None and not hasattr(client, "with_middleware"):
            raise DefinitionError(f"client must be a client of the anthropic package, not a {type(client).__name__}.")
        super().__init__(id(client))
        self.platform = platform or "anthropic"
        self._is_async = asyncio.iscoroutinefunction(client.post)
        self._owner = client  # It closes its connections when it is collected.
        # With any middleware at all, Bedrock's client turns AWS's binary frames into server-sent events.
        self.client = client.with_middleware(_PassThrough()) if platform == "bedrock" else client

    def secrets(self) -> list[str]:
        keys = (getattr(self.client, name, None) for name in ("api_key", "auth_token", "access_token"))
        return [key for key in keys if isinstance(key, str) and len(key) > 8]

    async def http(self, request: Request, on_headers: Headers, feed: Feed) -> None:
        call = partial(self.client.post if request.body else self.client.get, request.path, **self._arguments(request))
        with _as_api_errors(on_headers):
            if self._is_async:
                response = await call()
                async with contextlib.aclosing(response), contextlib.aclosing(response.aiter_bytes()) as chunks:
                    on_headers(response.headers)
                    async for chunk in chunks:
                        feed(chunk)
            else:
                await self._from_thread(call, on_headers, feed)

    async def _from_thread(self, call: Callable[[], httpx2.Response], on_headers: Headers, feed: Feed) -> None:
        loop = asyncio.get_running_loop()
        chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        responses: list[httpx2.Response] = []
        abandoned = threading.Event()

        def read() -> None:
            with contextlib.closing(call()) as response:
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

    def _arguments(self, request: Request) -> dict[str, Any]:
        headers = dict(request.headers)
        sampling = headers["anthropic-version"] == SAMPLING_VERSION
        if not sampling or self.platform in _OLD_VERSIONS:
            del headers["anthropic-version"]
        own_betas = self.client.default_headers.get("anthropic-beta")
        if "anthropic-beta" in headers and isinstance(own_betas, str):
            headers["anthropic-beta"] += f",{own_betas}"
        options = {"headers": headers, "max_retries": 0, "follow_redirects": False}
        arguments = {"cast_to": httpx2.Response, "stream": True, "options": options}
        if not request.body:
            return arguments
        if self.platform not in _OLD_VERSIONS:
            return arguments | {"content": request.body}
        # These clients move the model into the path, so they want the body parsed.
        body, model = decode(request.body), traits(request.model)
        if sampling or (self.platform == "bedrock" and model.claude and model.sampling):
            body["anthropic_version"] = _OLD_VERSIONS[self.platform]
        return arguments | {"body": body}


class _PassThrough(anthropic.Middleware):
    def handle(self, request: Any, call_next: Any) -> Any:
        return call_next(request)

    async def handle_async(self, request: Any, call_next: Any) -> Any:
        return await call_next(request)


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
        raise broken(f"The connection failed ({type(cause).__name__}: {cause!s:.300})") from None
    except (APIError, asyncio.CancelledError):
        raise
    except Exception as error:  # A credential provider or a frame decoder, each with errors of its own.
        retryable = isinstance(error, anthropic.RetryableError) or type(error).__module__ == "botocore.eventstream"
        message = f"The SDK client failed ({type(error).__name__}: {error}). Check its settings and credentials."
        raise APIError(message, type="client_error", retryable=retryable) from error
