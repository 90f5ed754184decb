"""Sends one request ahead of a crowd. Until its reply has begun, each would pay to write the same cache entry."""

import asyncio
import math

from ..transport.base import Transport
from ..wire.request import Request
from ..wire.stream import Reply

SHORTEST_PREFIX = 400
"""In estimated tokens. No model caches fewer than 512."""
LONGEST_WAIT = 10


class Warming:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._warm = False
        self._ahead: asyncio.Event | None = None

    async def send(self, request: Request, reply: Reply, idle: float, patience: float = math.inf) -> None:
        while self._ahead and not self._warm:
            await self._ahead.wait()
        if self._warm:
            await self._transport.send(request, reply, idle, patience)
            return
        self._ahead = ahead = asyncio.Event()

        def began() -> None:
            self._warm = True
            ahead.set()

        timer = asyncio.get_running_loop().call_later(LONGEST_WAIT, began)
        try:
            await self._transport.send(request, reply, idle, patience, began)
            began()
        finally:  # If it failed, the next in line goes ahead.
            timer.cancel()
            self._ahead = None
            ahead.set()
