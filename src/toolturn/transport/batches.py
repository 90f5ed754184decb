"""Sends requests through the Message Batches API: those that have gathered become one round of batches.

A ledger says which batch holds each request whose result has not been used yet. It is saved before and after a batch is
made, so that after a restart the same request collects the reply that was paid for.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from ..errors import APIError, ToolturnError
from ..wire.failures import broken, from_event
from ..wire.json import JSON, decode, digest, encode, without
from ..wire.request import Request
from ..wire.stream import Reply
from .base import Transport

MAX_REQUESTS, MAX_BYTES = 100_000, 250_000_000
FIRST_DELAY, LONGEST_DELAY = 0.05, 60
_PATH = "/v1/messages/batches"
_READ_ATTEMPTS = 15
_IDLE_SECONDS, _CLOSING_SECONDS = 600, 10
_UNCONFIRMED = "?"
"""In the ledger, with a time and a count, for a batch that may or may not have been made."""
_SKEW_SECONDS = 900
_BESIDE_THE_QUESTION = ("max_tokens", "cache_control", "system", "tools")
"""A cost cap changes the first. A run keeps its system prompt and tools, but not the cache markers in them."""

Outcome = JSON | ToolturnError | None
"""A request's result; why its batch could not be made or read; or None if it was in no batch after all."""


class _Entry(NamedTuple):
    custom_id: str
    request: Request
    outcome: asyncio.Future[Outcome]


class Batches:
    def __init__(
        self, transport: Transport, ledger: dict[str, str], save: Callable[[bytes], Awaitable[Any]] | None
    ) -> None:
        """Without `save`, nobody could collect a batch later, so closing cancels those that are open."""
        self._transport, self.ledger, self._save = transport, ledger, save
        self.gathered: list[_Entry] = []
        self._creating = asyncio.Lock()
        self._open: dict[str, Request] = {}
        self._failures = 0

    def add(self, request: Request) -> asyncio.Future[Outcome]:
        self.gathered.append(_Entry(custom_id(request), request, asyncio.get_running_loop().create_future()))
        return self.gathered[-1].outcome

    def deliver(self, request: Request, outcome: JSON | ToolturnError, reply: Reply) -> None:
        """Make the outcome a whole reply, or raise it."""
        if isinstance(outcome, ToolturnError):
            error = type(outcome)(*outcome.args)  # Each run attaches itself to its error.
            vars(error).update(vars(outcome))
            raise error
        self.ledger.pop(request.tag, None)
        if not _succeeded(outcome):
            raise _failure(outcome)
        reply.feed(encode(outcome["message"]))
        reply.close()
        reply.message["usage"]["service_tier"] = "batch"

    async def round(self) -> None:
        """Give an outcome to each request that has gathered."""
        groups: dict[Any, list[_Entry]] = {}
        gathered, self.gathered = self.gathered, []
        for entry in gathered:
            groups.setdefault((self.ledger.get(entry.request.tag), *entry.request.headers.items()), []).append(entry)
        async with asyncio.TaskGroup() as tasks:
            for (known, *_), entries in groups.items():
                for part in [entries] if known else _within_limits(entries):
                    tasks.create_task(self._serve(known, part))

    async def earlier(self, ledger: dict[str, str], like: Request) -> dict[str, JSON]:
        """The results that succeeded, for this part of the ledger, once its batches have ended."""
        groups: dict[str, set[str]] = {}
        for tag, known in ledger.items():
            groups.setdefault(known, set()).add(tag)
        replies: dict[str, JSON] = {}
        with _readable():
            for known, tags in groups.items():
                results = await self._collect(known, tags, like)
                replies |= {id: result for id, result in results.items() if _succeeded(result)}
        await self._record(ledger.keys() - map(tag_of, replies), None)
        return replies

    async def settle(self) -> None:
        """Before a round is cancelled: a batch that is being made is worth a short wait for its id."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS), self._creating:
                pass

    async def close(self) -> None:
        await self._record([], None)
        for id, like in () if self._save else self._open.items():
            with contextlib.suppress(APIError):
                await self._transport.fetch(_at(like, f"/{quote(id, '')}/cancel", b"{}"), _CLOSING_SECONDS)

    async def _serve(self, known: str | None, entries: list[_Entry]) -> None:
        failure: ToolturnError | None = None
        results: dict[str, JSON] = {}
        like, tags = entries[0].request, {entry.request.tag for entry in entries}
        try:
            with _readable():
                results = await (self._collect(known, tags, like) if known else self._submit(entries, tags))
            if known:
                await self._record([entry.request.tag for entry in entries if entry.custom_id not in results], None)
            self._failures = 0
        except ToolturnError as error:
            failure = error
        if isinstance(failure, APIError) and failure.retryable and (failure.retry_after or 0) <= _IDLE_SECONDS:
            self._failures += 1  # One wait for all: thousands of runs would back off only a few at a time.
            await asyncio.sleep(failure.retry_after or _delay(self._failures + 2))
            failure.retry_after = 0
        for entry in entries:
            if not entry.outcome.done():
                entry.outcome.set_result(failure or results.get(entry.custom_id, None if known else {}))

    async def _submit(self, entries: list[_Entry], tags: set[str]) -> dict[str, JSON]:
        like = entries[0].request
        async with self._creating:
            if all(entry.outcome.done() for entry in entries):  # The job is ending.
                return {}
            await self._record(tags, f"{_UNCONFIRMED}{time.time():.0f} {len(entries)}")
            try:
                id: str = decode(await self._transport.fetch(_at(like, "", _body(entries)), _IDLE_SECONDS))["id"]
            except APIError as error:
                if error.status and (error.status < 500 or error.status == 529):  # Refused for certain.
                    await self._record(tags, None)
                raise
            self._open[id] = like
            await self._record(tags, id)
        return await self._results(id, like)

    async def _collect(self, known: str, tags: set[str], like: Request) -> dict[str, JSON]:
        """From an earlier batch. Only its results can show whether an unconfirmed one is ours."""
        results: dict[str, JSON] = {}
        for id in await self._candidates(known, like) if known.startswith(_UNCONFIRMED) else [known]:
            for each, result in (await self._results(id, like)).items():
                # A request that failed in one batch may have succeeded in the next.
                if tag_of(each) in tags and (each not in results or _succeeded(result)):
                    results[each] = result
            if sum(map(_succeeded, results.values())) == len(tags):
                break
        return results

    async def _candidates(self, unconfirmed: str, like: Request) -> list[str]:
        """The batches of that size from about that time, nearest first."""
        since, count = map(int, unconfirmed.removeprefix(_UNCONFIRMED).split())
        gaps, after = {}, ""
        while True:
            page = decode(await self._read(_at(like, f"?limit=1000{after}")))
            gap = -math.inf
            for batch in page["data"]:  # Newest first.
                gap = datetime.fromisoformat(batch["created_at"]).timestamp() - since
                if abs(gap) < _SKEW_SECONDS and sum(batch["request_counts"].values()) == count:
                    gaps[batch["id"]] = abs(gap)
            if gap <= -_SKEW_SECONDS or not page.get("has_more"):
                return sorted(gaps, key=gaps.__getitem__)
            after = f"&after_id={quote(page['last_id'], '')}"

    async def _results(self, id: str, like: Request) -> dict[str, JSON]:
        path, began, lines = f"/{quote(id, '')}", time.monotonic(), []
        try:
            while decode(await self._read(_at(like, path)))["processing_status"] != "ended":
                await asyncio.sleep(min(FIRST_DELAY + (time.monotonic() - began) / 4, LONGEST_DELAY))
            lines = (await self._read(_at(like, f"{path}/results"))).split(b"\n")
        except APIError as error:
            if error.status != 404:  # Deleted, or older than results are kept.
                raise
        self._open.pop(id, None)
        return {row["custom_id"]: dict(row["result"]) for row in map(decode, filter(bytes.strip, lines))}

    async def _read(self, request: Request) -> bytes:
        """Tried long and hard: giving up would leave paid replies uncollected."""
        for attempt in range(_READ_ATTEMPTS):
            try:
                return await self._transport.fetch(request, _IDLE_SECONDS)
            except APIError as error:
                # A wrong address leaves an unconfirmed batch, and should fail as soon as any other request.
                if not error.retryable or (attempt >= 2 and request.path.startswith(f"{_PATH}?")):
                    raise
                await asyncio.sleep(min(error.retry_after or _delay(attempt), LONGEST_DELAY))
        return await self._transport.fetch(request, _IDLE_SECONDS)

    async def _record(self, tags: Iterable[str], id: str | None) -> None:
        for tag in tags:
            if id:
                self.ledger[tag] = id
            else:
                self.ledger.pop(tag, None)
        if self._save:
            await self._save(encode(self.ledger))


def custom_id(request: Request) -> str:
    """It covers the question, so no reply is taken for another's."""
    return f"{request.tag}-{digest(without(decode(request.body), *_BESIDE_THE_QUESTION), 12)}"


def tag_of(custom_id: str) -> str:
    return custom_id.rpartition("-")[0]


def _succeeded(result: JSON) -> bool:
    return result.get("type") == "succeeded" and isinstance(result.get("message"), dict)


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except ToolturnError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        text = f"The Message Batches API's answer cannot be read ({error!r:.200}). Check base_url."
        raise APIError(text, type="invalid_response") from None


def _delay(failures: int) -> float:
    return min(FIRST_DELAY * (1 << min(failures, 20)), LONGEST_DELAY)


def _at(like: Request, path: str, body: bytes = b"") -> Request:
    return like._replace(path=_PATH + path, body=body)


def _body(entries: list[_Entry]) -> bytes:
    items = (
        b'{"custom_id":"%b","params":%b}' % (custom_id.encode(), request.body.replace(b',"stream":true', b"", 1))
        for custom_id, request, _ in entries
    )
    return b'{"requests":[%b]}' % b",".join(items)


def _within_limits(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    part: list[_Entry] = []
    total = 0
    for entry in entries:
        size = len(entry.request.body) + 100
        if part and (len(part) == MAX_REQUESTS or total + size > MAX_BYTES):
            yield part
            part, total = [], 0
        part.append(entry)
        total += size
    yield part


def _failure(result: JSON) -> APIError:
    match result.get("type"):
        case "errored":
            # A result has no status, and the loop knows a refused feature by its 400.
            error = from_event(result.get("error"), 500 if from_event(result.get("error")).retryable else 400)
        case "canceled":
            error = APIError("The batch was canceled. Run the job again to go on.", type="batch_canceled")
        case _:
            error = broken("The batch expired, or ended without this request", "batch_expired")
    error.retry_after = 0  # The next round is wait enough.
    return error
