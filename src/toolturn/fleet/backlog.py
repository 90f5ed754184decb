"""Replies that earlier goes at a job ordered in batches. They are paid for, so each later go uses and counts them."""

import asyncio
import math
import time

from ..errors import APIError
from ..logger import logger
from ..loop.purse import Purse
from ..transport.base import Sender
from ..transport.batches import Batches, custom_id, tag_of
from ..wire.json import JSON
from ..wire.request import Request
from ..wire.stream import Reply
from ..wire.usage import Bill


class Backlog:
    """Stands before the transport. A run that may have a reply here sends nothing until `collect` has ended."""

    def __init__(self, batches: Batches, transport: Sender, purse: Purse | None) -> None:
        self._batches, self._transport, self._purse = batches, transport, purse
        self._ledger = dict(batches.ledger)
        self._replies: dict[str, JSON] = {}
        self._failure: APIError | None = None

    async def collect(self, like: Request) -> None:
        """What did not succeed was not billed, and is simply asked again."""
        names = ", ".join(sorted(set(self._ledger.values())))
        text = "Collecting the job's earlier batches, which it waits for if they have not ended: %s"
        notice = asyncio.get_running_loop().call_later(5, logger.warning, text, names)
        try:
            self._replies = await self._batches.earlier(self._ledger, like)
        except APIError as error:
            self._failure, error.retryable = error, False
        finally:
            notice.cancel()
        if self._purse:
            for id, result in self._replies.items():
                usage = result["message"].get("usage", {}) | {"service_tier": "batch"}
                self._purse.prepay(tag_of(id), Bill(result["message"].get("model", like.model), usage, time.time()))

    async def send(self, request: Request, reply: Reply, idle: float, patience: float = math.inf) -> None:
        ordered = request.tag in self._ledger
        if self._failure and (ordered or self._purse):  # Nor is it known how much money is left.
            self._batches.deliver(request, self._failure, reply)
        elif ordered and (result := self._replies.pop(custom_id(request), None)):
            self._batches.deliver(request, result, reply)
        else:
            await self._transport.send(request, reply, idle, patience)
