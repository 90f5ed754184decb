"""Sends requests through the Message Batches API: those that gather while the runs work become one round of batches.

A ledger says which batch holds each request. It is saved before and after a batch is made, so that after a restart the
same request collects the reply that was paid for.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

from ..errors import APIError, ToolturnError
from ..wire.failures import broken, from_event
from ..wire.json import JSON, decode, encode
from ..wire.request import Request
from ..wire.stream import Reply
from .base import Transport

MAX_REQUESTS, MAX_BYTES = 100_000, 250_000_000
FIRST_POLL, LONGEST_POLL = 0.05, 60
_PATH = "/v1/messages/batches"
_READ_ATTEMPTS = 15
_UNCONFIRMED = "?"
"""In the ledger, with a time and a count, for a batch that may or may not have been made."""

_Entry = tuple[Request, asyncio.Future[JSON]]


class Batches:
    def __init__(
        self, transport: Transport, ledger: dict[str, str], save: Callable[[bytes], Awaitable[Any]] | None
    ) -> None:
        """Without `save`, nobody could collect a batch later, so closing cancels those that are open."""
        self.platform = transport.platform
        self._transport, self.ledger, self._save = transport, ledger, save
        self._gathered: list[_Entry] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._saving = asyncio.Lock()

    async def send(self, request: Request, reply: Reply, idle: float) -> None:
        self._gathered.append((request, outcome := asyncio.get_running_loop().create_future()))
        message = await outcome
        message["usage"] = {**(message.get("usage") or {}), "service_tier": "batch"}
        reply.feed(encode(message))
        reply.close()

    def submit(self) -> None:
        """Send off what has gathered."""
        groups: dict[Any, list[_Entry]] = {}
        for request, outcome in self._gathered:
            if not outcome.done():
                key = self.ledger.get(request.tag), *request.headers.items()
                groups.setdefault(key, []).append((request, outcome))
        self._gathered = []
        for (id, *_), entries in groups.items():
            for part in [entries] if id else _within_limits(entries):
                self._tasks.add(task := asyncio.create_task(self._serve(id, part)))
                task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._record({})

    async def _serve(self, id: str | None, entries: list[_Entry]) -> None:
        like = entries[0][0]
        try:
            id = await self._find(id, like) if id and id.startswith(_UNCONFIRMED) else id
            id = id or await self._create([request for request, _ in entries])
            results = await self._results(id, like)
            failed = {request.tag for request, _ in entries if results.get(request.tag, {}).get("type") != "succeeded"}
            await self._record(dict.fromkeys(failed))
            outcomes = [_outcome(results.get(request.tag, {})) for request, _ in entries]
        except asyncio.CancelledError:
            if id and not self._save:
                with contextlib.suppress(APIError):
                    await self._transport.fetch(_at(like, f"/{quote(id, '')}/cancel", b"{}"), 10)
            raise
        except ToolturnError as error:
            outcomes = [_copy(error) for _ in entries]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            text = f"The Message Batches API's answer cannot be read ({error!r:.200}). Check base_url."
            outcomes = [APIError(text, type="invalid_response") for _ in entries]
        for (_, future), outcome in zip(entries, outcomes, strict=True):
            if not future.done():
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)

    async def _create(self, requests: list[Request]) -> str:
        tags = [request.tag for request in requests]
        await self._record(dict.fromkeys(tags, f"{_UNCONFIRMED}{time.time():.0f} {len(tags)}"))
        bodies = (request.body.replace(b',"stream":true', b"", 1) for request in requests)
        items = (b'{"custom_id":%b,"params":%b}' % (encode(tag), body) for tag, body in zip(tags, bodies, strict=True))
        try:
            answer = await self._transport.fetch(_at(requests[0], "", b'{"requests":[%b]}' % b",".join(items)), 600)
        except APIError as error:
            if error.status and error.status < 500:  # Refused for certain.
                await self._record(dict.fromkeys(tags))
            raise
        id: str = decode(answer)["id"]
        await self._record(dict.fromkeys(tags, id))
        return id

    async def _find(self, unconfirmed: str, like: Request) -> str | None:
        """A batch of that size and time. If it is another's, its results match nothing and are asked for again."""
        since, count = map(int, unconfirmed.removeprefix(_UNCONFIRMED).split())
        known = set(self.ledger.values())
        gaps = {
            batch["id"]: datetime.fromisoformat(batch["created_at"]).timestamp() - since
            for batch in decode(await self._read(_at(like, "?limit=1000")))["data"]
            if batch["id"] not in known and sum(batch["request_counts"].values()) == count
        }
        return min((id for id, gap in gaps.items() if -60 < gap < 660), key=lambda id: abs(gaps[id]), default=None)

    async def _results(self, id: str, like: Request) -> dict[str, JSON]:
        path, delay = f"/{quote(id, '')}", FIRST_POLL
        try:
            while decode(await self._read(_at(like, path)))["processing_status"] != "ended":
                await asyncio.sleep(delay := min(delay * 1.3, LONGEST_POLL))
            lines = (await self._read(_at(like, f"{path}/results"))).split(b"\n")
        except APIError as error:
            if error.status == 404:  # Deleted, or older than results are kept.
                return {}
            raise
        return {row["custom_id"]: row["result"] for row in map(decode, filter(bytes.strip, lines))}

    async def _read(self, request: Request) -> bytes:
        """Tried long and hard: giving up would leave paid replies uncollected."""
        for attempt in range(_READ_ATTEMPTS):
            try:
                return await self._transport.fetch(request, 300)
            except APIError as error:
                if not error.retryable:
                    raise
                await asyncio.sleep(min(error.retry_after or FIRST_POLL * 2**attempt, LONGEST_POLL))
        return await self._transport.fetch(request, 300)

    async def _record(self, changes: dict[str, Any]) -> None:
        for tag, id in changes.items():
            if id:
                self.ledger[tag] = id
            else:
                self.ledger.pop(tag, None)
        if self._save:
            async with self._saving:
                await self._save(encode(self.ledger))


def _at(like: Request, path: str, body: bytes = b"") -> Request:
    return like._replace(path=_PATH + path, body=body)


def _within_limits(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    part: list[_Entry] = []
    size = 0
    for entry in entries:
        if part and (len(part) == MAX_REQUESTS or size + len(entry[0].body) + 100 > MAX_BYTES):
            yield part
            part, size = [], 0
        part.append(entry)
        size += len(entry[0].body) + 100
    yield part


def _outcome(result: JSON) -> JSON | Exception:
    match result.get("type"):
        case "succeeded":
            return dict(result["message"])
        case "errored":
            return from_event(result["error"])
        case "canceled":
            return APIError("The batch was canceled. Run the job again to go on.", type="batch_canceled")
    return broken("The batch expired, or ended without this request", "batch_expired")


def _copy(error: ToolturnError) -> Exception:
    """Each run attaches itself to its error."""
    copied = type(error)(*error.args)
    vars(copied).update(vars(error))
    return copied
