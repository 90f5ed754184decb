"""Paces the requests of all runs that share credentials, so that they meet the rate limits instead of retrying at them.

It mirrors the API's buckets from the `anthropic-ratelimit-*` headers. A server that sends none is not paced at all.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime

from ..wire.json import JSON

FIRST_REQUESTS = 16
_KINDS = ("requests", "input-tokens", "output-tokens", "tokens")
_POLL_SECONDS = 0.01


@dataclass(slots=True)
class Ticket:
    size: int
    costs: tuple[float, ...] = ()
    number: int = 0
    spent: tuple[float, ...] = ()
    """By all requests that had been answered when this one was sent."""
    answered: bool = False


@dataclass(slots=True)
class _Bucket:
    limit: float
    rate: float
    level: float
    at: float

    def wait(self, cost: float, now: float) -> float:
        self.level, self.at = min(self.limit, self.level + (now - self.at) * self.rate), now
        margin = min(self.limit / 20, self.rate)  # Costs are estimates, and the API rounds what remains.
        return (min(cost + margin, self.limit) - self.level) / self.rate


class Governor:
    """For one model. Safe from any thread and event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[asyncio.AbstractEventLoop, tuple[asyncio.Lock, set[int]]] = {}
        self._buckets: dict[int, _Bucket] = {}
        self._sent = self._answered = (0.0,) * len(_KINDS)
        self._count = self._newest = self._unanswered = 0
        self._probing: float | None = 0
        """Since when the limits are unknown, or 0 if nothing was sent since. None once a reply has told them."""
        self._paused_until = 0.0
        self._input_per_byte, self._output = 2 / 7, 200.0

    async def admit(self, size: int) -> Ticket:
        ticket = Ticket(size)
        if not self._lines and not self._try(ticket):
            return ticket
        loop = asyncio.get_running_loop()
        turn, waiting = self._lines.setdefault(loop, (asyncio.Lock(), set()))
        waiting.add(id(ticket))
        try:
            async with turn:  # First come, first served, and only the first in line watches the clock.
                while seconds := self._try(ticket):
                    await asyncio.sleep(min(seconds, 0.1))
        finally:
            waiting.discard(id(ticket))
            if not waiting:
                del self._lines[loop]
        return ticket

    def _try(self, ticket: Ticket) -> float:
        """Let the request go and return 0, or return how long to wait."""
        with self._lock:
            now = time.monotonic()
            if now < self._paused_until:
                return self._paused_until - now
            if self._probing is not None:
                self._probing = self._probing or now
                # A few go ahead to learn the limits. If they are slow to be answered, the rest are not kept for long.
                if self._unanswered >= FIRST_REQUESTS * 2 ** min(30, max(0, now - self._probing - 1) * 4):
                    return _POLL_SECONDS
            reading = ticket.size * self._input_per_byte
            costs = 1, reading, self._output, reading + self._output
            if self._buckets:
                if (wait := max(bucket.wait(costs[kind], now) for kind, bucket in self._buckets.items())) > 1e-6:
                    return wait
                for kind, bucket in self._buckets.items():
                    bucket.level -= costs[kind]
            self._count += 1
            self._unanswered += 1
            self._sent = _sum(self._sent, costs)
            ticket.costs, ticket.number, ticket.spent = costs, self._count, self._answered
            return 0

    def answered(self, ticket: Ticket, headers: Mapping[str, str] | None) -> None:
        """`headers` is None if the request got no response."""
        if ticket.answered:
            return
        with self._lock:
            ticket.answered = True
            self._unanswered -= 1
            self._answered = _sum(self._answered, ticket.costs)
            if headers is None:
                return
            if time.monotonic() >= self._paused_until:
                self._probing = None
            if ticket.number > self._newest:
                self._newest = ticket.number
                for kind, name in enumerate(_KINDS):
                    if f"anthropic-ratelimit-{name}-limit" in headers:
                        with contextlib.suppress(KeyError, ValueError):
                            self._mirror(kind, ticket, headers)

    def billed(self, ticket: Ticket, usage: JSON) -> None:
        """Learn what requests cost. Cache reads do not count against the limits."""
        if self._buckets and usage:
            read = usage.get("input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
            self._input_per_byte += (read / ticket.size - self._input_per_byte) / 8
            self._output += (usage.get("output_tokens", 0) - self._output) / 8

    def pause(self, seconds: float) -> None:
        """After a 429. When the pause ends, a few requests go first."""
        with self._lock:
            self._paused_until, self._probing = max(self._paused_until, time.monotonic() + seconds), 0

    def _mirror(self, kind: int, ticket: Ticket, headers: Mapping[str, str]) -> None:
        prefix = f"anthropic-ratelimit-{_KINDS[kind]}-"
        limit, remaining = float(headers[prefix + "limit"]), float(headers[prefix + "remaining"])
        if not (0 < limit < 1e18 and abs(remaining) < 1e18):
            return
        known = self._buckets.get(kind)
        rate = known.rate if known and known.limit == limit else limit / 60
        with contextlib.suppress(KeyError, ValueError):
            rate = max(rate, (limit - remaining) / _seconds_until(headers[prefix + "reset"], headers.get("date")))
        # The server may not yet have counted any request that was unanswered when this one left, or left later.
        unseen = self._sent[kind] - ticket.spent[kind] - ticket.costs[kind]
        self._buckets[kind] = _Bucket(limit, rate, remaining - unseen, time.monotonic())


def _sum(first: tuple[float, ...], second: tuple[float, ...]) -> tuple[float, ...]:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]


def _seconds_until(reset: str, date: str | None) -> float:
    """At most this long. The server's clock is used if ours disagrees with it."""
    now = time.time()
    if date and abs((theirs := parsedate_to_datetime(date).timestamp()) - now) > 2:
        now = theirs
    return max(0, datetime.fromisoformat(reset).timestamp() - now) + (0.1 if "." in reset else 1)
