"""The endpoints of the Message Batches API. Reading is tried long and hard: giving up would waste paid replies."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from datetime import datetime
from urllib.parse import quote

from ..errors import APIError
from ..wire.json import JSON, decode
from ..wire.request import Request
from .base import Transport

FIRST_DELAY, LONGEST_DELAY = 0.05, 60
IDLE_SECONDS, CLOSING_SECONDS = 600, 10
_READ_ATTEMPTS = 16
_SKEW_SECONDS = 900


class BatchAPI:
    def __init__(self, transport: Transport, like: Request) -> None:
        """`like` has the headers to send."""
        self._transport, self._like = transport, like

    async def create(self, requests: Iterable[tuple[str, Request]]) -> str:
        """Takes each request with its `custom_id`, and gives the batch's id. It is tried once."""
        items = (
            b'{"custom_id":"%b","params":%b}' % (custom_id.encode(), request.body.replace(b',"stream":true', b"", 1))
            for custom_id, request in requests
        )
        return str(decode(await self._fetch("", b'{"requests":[%b]}' % b",".join(items)))["id"])

    async def cancel(self, id: str) -> None:
        with contextlib.suppress(APIError):
            await self._fetch(f"/{quote(id, '')}/cancel", b"{}", CLOSING_SECONDS)

    async def results(self, id: str) -> dict[str, JSON]:
        """By `custom_id`, once the batch has ended."""
        path, began, lines = f"/{quote(id, '')}", time.monotonic(), []
        try:
            while decode(await self._read(path))["processing_status"] != "ended":
                await asyncio.sleep(min(FIRST_DELAY + (time.monotonic() - began) / 4, LONGEST_DELAY))
            lines = (await self._read(f"{path}/results")).split(b"\n")
        except APIError as error:
            if error.status != 404:  # Deleted, or older than results are kept.
                raise
        return {row["custom_id"]: dict(row["result"]) for row in map(decode, filter(bytes.strip, lines))}

    async def made_around(self, when: int, count: int) -> list[str]:
        """The batches of that many requests from about that time, nearest first."""
        gaps, after = {}, ""
        while True:
            # A wrong address leaves an unconfirmed batch, and should fail as soon as any other request.
            page = decode(await self._read(f"?limit=1000{after}", attempts=3))
            gap = -math.inf
            for batch in page["data"]:  # Newest first.
                gap = datetime.fromisoformat(batch["created_at"]).timestamp() - when
                if abs(gap) < _SKEW_SECONDS and sum(batch["request_counts"].values()) == count:
                    gaps[batch["id"]] = abs(gap)
            if gap <= -_SKEW_SECONDS or not page.get("has_more"):
                return sorted(gaps, key=gaps.__getitem__)
            after = f"&after_id={quote(page['last_id'], '')}"

    async def _read(self, path: str, attempts: int = _READ_ATTEMPTS) -> bytes:
        for failures in range(attempts - 1):
            try:
                return await self._fetch(path)
            except APIError as error:
                if not error.retryable:
                    raise
                await asyncio.sleep(min(error.retry_after or delay(failures), LONGEST_DELAY))
        return await self._fetch(path)

    async def _fetch(self, path: str, body: bytes = b"", idle: float = IDLE_SECONDS) -> bytes:
        return await self._transport.fetch(self._like._replace(path=f"/v1/messages/batches{path}", body=body), idle)


def delay(failures: int) -> float:
    return min(FIRST_DELAY * (1 << min(failures, 20)), LONGEST_DELAY)
