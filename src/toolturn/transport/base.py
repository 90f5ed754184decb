"""What every transport shares: one paced attempt ends in a whole reply or an `APIError`, and never hangs."""

import asyncio
import math
import re
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol

from ..errors import APIError
from ..wire.failures import broken
from ..wire.request import Request
from ..wire.stream import Reply
from .governor import Governor, Ticket

Feed = Callable[[bytes], None]
Headers = Callable[[Mapping[str, str]], None]

_SECRET = re.compile("key|token|auth|secret")
CONNECT_SECONDS = 10
MAX_ERROR_BYTES, ERROR_SECONDS = 65_536, 2
"""How much of an error's body is read, and for how long. A proxy's page may never end."""
# After `message_stop`, the end of the body is worth a short wait: it lets the connection be used again.
_LINGER_SECONDS = 0.25


class Sender(Protocol):
    """What the loop needs of a transport."""

    async def send(self, request: Request, reply: Reply, idle: float, patience: float = math.inf) -> None:
        """`patience`: how many seconds the request may be held back for rate limits."""


class _Governors(dict[str, Governor]):
    """By model, since each has limits of its own."""


_shared: weakref.WeakValueDictionary[Hashable, _Governors] = weakref.WeakValueDictionary()


def forget_rate_limits() -> None:
    for governors in list(_shared.values()):
        governors.clear()


class Transport:
    platform = "anthropic"
    """`anthropic`, `bedrock`, `vertex`, `mantle` or `foundry`."""

    def __init__(self, account: Hashable, url: str) -> None:
        self.url = url
        self._governors = _shared.setdefault(account, _Governors())

    async def http(self, request: Request, on_headers: Headers, feed: Feed, idle: float) -> None:
        """Pass on the response's headers and then, if it is a 200, its body as it comes. Or raise `APIError`."""
        raise NotImplementedError

    def secrets(self) -> list[str]:
        """What an error's text must not repeat, should a proxy echo the request."""
        return []

    async def send(
        self,
        request: Request,
        reply: Reply,
        idle: float,
        patience: float = math.inf,
        began: Callable[[], None] | None = None,
    ) -> None:
        """`began` is called once the model has begun its reply."""
        governor = self._governors.get(request.model) or self._governors.setdefault(
            request.model, Governor(probe=self.platform == "anthropic")
        )
        ticket, request_id = Ticket(len(request.body)), None

        def on_headers(headers: Mapping[str, str]) -> None:
            nonlocal request_id
            request_id = headers.get("request-id")
            governor.answered(ticket, headers)

        def feed(chunk: bytes) -> bool:
            if not reply.message:
                governor.accepted(ticket)
            if not reply.whole:
                reply.feed(chunk)
                if began and reply.message:
                    began()
            return reply.whole

        try:
            await governor.admit(ticket, patience)
            await self._watched(request, on_headers, feed, idle)
            reply.close()
        except APIError as error:
            if reply.whole:
                return
            error.request_id = error.request_id or request_id
            if error.status == 429 and error.retryable and (error.retry_after or 0) <= idle:
                governor.refused(error.retry_after or 0)
            raise self._redacted(error, request) from error.__cause__
        finally:
            governor.finished(ticket, reply.message["usage"] if reply.whole else None)

    async def fetch(self, request: Request, idle: float) -> bytes:
        """The body of the response, for endpoints other than Messages."""
        chunks: list[bytes] = []
        try:
            await self._watched(request, lambda headers: None, chunks.append, idle)
        except APIError as error:
            raise self._redacted(error, request) from error.__cause__
        return b"".join(chunks)

    async def _watched(
        self, request: Request, on_headers: Headers, feed: Callable[[bytes], bool | None], idle: float
    ) -> None:
        """`feed` returns True once it has all it needs."""
        now = asyncio.get_running_loop().time
        # Moving a timer costs more than a small chunk does, so it moves only when this much of its time has gone.
        slack = idle / 16
        moved, lingering = now(), False

        def watch(chunk: bytes) -> None:
            nonlocal moved, lingering
            enough = feed(chunk)
            if lingering or timeout.expired():
                return
            if enough:
                lingering = True
                timeout.reschedule(now() + _LINGER_SECONDS)
            elif now() - moved > slack:
                moved = now()
                timeout.reschedule(moved + idle + slack)

        try:
            async with asyncio.timeout_at(moved + idle + slack) as timeout:
                await self.http(request, on_headers, watch, idle)
        except TimeoutError:
            raise broken(f"The API sent nothing for {idle:g} s (Limits.idle_seconds)", "timeout_error") from None

    def _redacted(self, error: APIError, request: Request) -> APIError:
        keys = [*self.secrets(), *secrets_in(request.headers)]
        for secret in keys:  # By its start, since the text may have been cut in the middle of it.
            error.args = (re.sub(re.escape(secret[:9]) + r"""[^\s"',]*""", "[key]", str(error)),)
        return error


def secrets_in(headers: Mapping[str, str]) -> list[str]:
    given = (value.rpartition(" ")[2] for name, value in headers.items() if _SECRET.search(name.lower()))
    return [value for value in given if len(value) > 8]
