"""Sends requests through the Message Batches API: those that have gathered become one round of batches.

A ledger says which batch holds each request whose result has not been used yet. It is saved before and after a batch is
made, so that after a restart the same request collects the reply that was paid for.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import APIError, ToolturnError
from ..wire.failures import broken, from_event
from ..wire.json import JSON, decode, digest, encode, without
from ..wire.request import Request
from ..wire.stream import Reply
from .base import Transport
from .batch_api import CLOSING_SECONDS, IDLE_SECONDS, BatchAPI, delay

MAX_REQUESTS, MAX_BYTES = 100_000, 250_000_000
_UNCONFIRMED = "?"
"""In the ledger, with a time and a count, for a batch that may or may not have been made."""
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
        self._open: dict[str, BatchAPI] = {}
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
            async with asyncio.timeout(CLOSING_SECONDS), self._creating:
                pass

    async def close(self) -> None:
        await self._record([], None)
        for id, api in () if self._save else self._open.items():
            await api.cancel(id)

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
        if isinstance(failure, APIError) and failure.retryable and (failure.retry_after or 0) <= IDLE_SECONDS:
            self._failures += 1  # One wait for all: thousands of runs would back off only a few at a time.
            await asyncio.sleep(failure.retry_after or delay(self._failures + 2))
            failure.retry_after = 0
        for entry in entries:
            if not entry.outcome.done():
                entry.outcome.set_result(failure or results.get(entry.custom_id, None if known else {}))

    async def _submit(self, entries: list[_Entry], tags: set[str]) -> dict[str, JSON]:
        api = BatchAPI(self._transport, entries[0].request)
        async with self._creating:
            if all(entry.outcome.done() for entry in entries):  # The job is ending.
                return {}
            await self._record(tags, f"{_UNCONFIRMED}{time.time():.0f} {len(entries)}")
            try:
                id = await api.create(entry[:2] for entry in entries)
            except APIError as error:
                if error.status and (error.status < 500 or error.status == 529):  # Refused for certain.
                    await self._record(tags, None)
                raise
            self._open[id] = api
            await self._record(tags, id)
        return await self._results(api, id)

    async def _collect(self, known: str, tags: set[str], like: Request) -> dict[str, JSON]:
        """From an earlier batch. Only its results can show whether an unconfirmed one is ours."""
        results: dict[str, JSON] = {}
        api, (_, unconfirmed, clues) = BatchAPI(self._transport, like), known.partition(_UNCONFIRMED)
        for id in await api.made_around(*map(int, clues.split())) if unconfirmed else [known]:
            for each, result in (await self._results(api, id)).items():
                # A request that failed in one batch may have succeeded in the next.
                if tag_of(each) in tags and (each not in results or _succeeded(result)):
                    results[each] = result
            if sum(map(_succeeded, results.values())) == len(tags):
                break
        return results

    async def _results(self, api: BatchAPI, id: str) -> dict[str, JSON]:
        results = await api.results(id)
        self._open.pop(id, None)
        return results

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
