"""What every transport shares: one attempt ends in a whole reply or an `APIError`, and never hangs."""

import asyncio
import re
from collections.abc import Callable

from ..errors import APIError
from ..wire.failures import broken
from ..wire.request import Request
from ..wire.stream import Reply

Feed = Callable[[bytes], None]

CONNECT_SECONDS = 10
MAX_ERROR_BYTES = 65_536
# After `message_stop`, the end of the body is worth a short wait: it lets the connection be used again.
_LINGER_SECONDS = 0.25


class Transport:
    platform = "anthropic"
    """`anthropic`, `bedrock`, `vertex`, `mantle` or `foundry`."""

    async def post(self, request: Request, feed: Feed) -> None:
        """Pass the body of a 200 response to `feed` as it comes, or raise `APIError`."""
        raise NotImplementedError

    def secrets(self) -> list[str]:
        """What an error's text must not repeat, should a proxy echo the request."""
        return []

    async def send(self, request: Request, reply: Reply, idle: float) -> None:
        now = asyncio.get_running_loop().time
        # Moving a timer costs more than a small chunk does, so it moves only when this much of its time has gone.
        slack = idle / 16
        moved = now()

        def feed(chunk: bytes) -> None:
            nonlocal moved
            if reply.whole:
                return
            reply.feed(chunk)
            if timeout.expired():
                return
            if reply.whole:
                timeout.reschedule(now() + _LINGER_SECONDS)
            elif now() - moved > slack:
                moved = now()
                timeout.reschedule(moved + idle + slack)

        try:
            try:
                async with asyncio.timeout_at(moved + idle + slack) as timeout:
                    await self.post(request, feed)
            except TimeoutError:
                raise broken(f"The API sent nothing for {idle:g} s (Limits.idle_seconds)", "timeout_error") from None
            reply.close()
        except APIError as error:
            if not reply.whole:
                for secret in self.secrets():
                    error.args = (
                        re.sub(re.escape(secret[:9]) + r"[^\s\"',]*", "[key]", str(error)),
                    )  # Even if cut short.
                raise
