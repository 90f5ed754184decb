"""Paces the requests of all runs that share credentials, so that they meet the rate limits instead of retrying at them.

It mirrors the API's buckets from the `anthropic-ratelimit-*` headers. Where those say nothing, before the first reply
and after a 429, it bounds the requests that are unanswered. A server that replies without them is not paced at all.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from ..errors import APIError
from ..wire.json import JSON

FIRST_REQUESTS = 16
_POLL_SECONDS = 0.01
_PATIENCE_SECONDS = 1
"""Of silence from the server, after which the bound on unanswered requests doubles with each poll."""
_WIDEST = 1024
_PER_BYTE = 2 / 7
_DOUBT_SECONDS = 0.25


class _Cost(NamedTuple):
    requests: float = 0
    input: float = 0
    output: float = 0

    def plus(self, other: "_Cost", sign: int = 1) -> "_Cost":
        return _Cost(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])

    def of(self, kind: str) -> float:
        return self.input + self.output if kind == "tokens" else self[_KINDS.index(kind)]


_KINDS = ("requests", "input-tokens", "output-tokens", "tokens")
_NOTHING = _Cost()


@dataclass(slots=True)
class Ticket:
    size: int
    at: float = 0
    """When it was let go. The rest is as it stood then, this request included."""
    sent: _Cost = _NOTHING
    unsettled: _Cost = _NOTHING
    owes: _Cost = _NOTHING
    """Its own part of what is unsettled."""


@dataclass(slots=True)
class _Bucket:
    limit: float
    rate: float
    level: float
    at: float
    told: float = 0
    """What the server last said remains, less what was sent since, plus what has flowed back."""

    def fill(self, now: float) -> float:
        refill, self.at = (now - self.at) * self.rate, now
        self.level, self.told = min(self.limit, self.level + refill), min(self.limit, self.told + refill)
        return self.level

    def wait(self, cost: float, now: float, idle: bool) -> float:
        need = min(cost + self.limit // 20, self.limit)  # Costs are estimates, and the API rounds what remains.
        seconds = (need - self.fill(now)) / self.rate
        # With nothing in flight, no reply would correct a count that is too low, so one request goes to find out.
        return 0 if idle and seconds > _DOUBT_SECONDS and self.told >= need else seconds

    def take(self, cost: float) -> None:
        self.level -= min(cost, self.limit)
        self.told -= cost


class Governor:
    """For one model. Safe from any thread and event loop."""

    def __init__(self, *, probe: bool) -> None:
        """`probe`: the server may have limits to tell, so a crowd waits for the first reply."""
        self._lock = threading.Lock()
        self._lines: dict[asyncio.AbstractEventLoop, deque[tuple[Ticket, asyncio.Future[None]]]] = {}
        self._buckets: dict[str, _Bucket] = {}
        self._sent = self._unsettled = _NOTHING
        """Unsettled is what the server may not have counted: a request until its headers, its output until its end."""
        self._newest = self._paused_until = self._silence = 0.0
        self._window = FIRST_REQUESTS if probe else math.inf
        self._refused, self._in_flight = False, 0
        self._replies = self._largest = 0
        self._bytes, self._input, self._output = 1.0, 0.0, 1000.0
        """Means over recent requests."""

    async def admit(self, ticket: Ticket, patience: float) -> None:
        """First come, first served. Call `finished` however this ends."""
        loop = asyncio.get_running_loop()
        if loop not in self._lines:
            if not self._try(ticket):
                return
            for other in list(self._lines):
                if other.is_closed():
                    self._lines.pop(other, None)
            self._lines[loop] = deque()
            loop.call_soon(self._advance, loop)
        self._lines[loop].append((ticket, turn := loop.create_future()))
        try:
            await asyncio.wait_for(turn, None if patience == math.inf else patience)
        except TimeoutError:
            text = "The run's time ran out while its request was held back for rate limits."
            raise APIError(text, type="rate_limit_error", retryable=True) from None

    def _advance(self, loop: asyncio.AbstractEventLoop) -> None:
        line = self._lines[loop]
        while line:
            ticket, turn = line[0]
            if not turn.done():
                if seconds := self._try(ticket):
                    loop.call_later(min(seconds, 0.05), self._advance, loop)  # A reply may shorten the wait.
                    return
                turn.set_result(None)
            line.popleft()
        del self._lines[loop]

    def _try(self, ticket: Ticket) -> float:
        """Let the request go and return 0, or return how long to wait."""
        with self._lock:
            now = time.monotonic()
            if now < self._paused_until:
                return self._paused_until - now
            if self._unsettled.requests + 1 > self._window:
                self._silence += _POLL_SECONDS  # Not by the clock: while our own loop is busy, no reply is heard.
                if self._silence > _PATIENCE_SECONDS:
                    self._window *= 2
                return _POLL_SECONDS
            known = min(ticket.size, self._largest)  # Small requests say little about how much of a large one counts.
            cost = _Cost(1, known * self._input / self._bytes + (ticket.size - known) * _PER_BYTE, self._output)
            if self._buckets:
                idle = not self._in_flight
                if (wait := max(each.wait(cost.of(kind), now, idle) for kind, each in self._buckets.items())) > 1e-6:
                    return wait
                for kind, bucket in self._buckets.items():
                    bucket.take(cost.of(kind))
            self._in_flight += 1
            ticket.at, ticket.owes = now, cost
            ticket.sent = self._sent = self._sent.plus(cost)
            ticket.unsettled = self._unsettled = self._unsettled.plus(cost)
            return 0

    def answered(self, ticket: Ticket, headers: Mapping[str, str]) -> None:
        with self._lock:
            self._settle(ticket, _Cost(output=ticket.owes.output))
            self._silence = 0
            if ticket.sent.requests > self._newest:
                for kind in _KINDS:
                    if f"anthropic-ratelimit-{kind}-limit" in headers:
                        with contextlib.suppress(KeyError, ValueError):
                            self._mirror(kind, ticket, headers)

    def accepted(self, ticket: Ticket) -> None:
        """Its reply has begun. Only that shows what the server allows: a gateway's error has no such headers."""
        with self._lock:
            if ticket.sent.requests > self._newest:
                self._buckets.clear()
            if not self._refused or self._window > _WIDEST:
                self._window = math.inf
            elif ticket.at >= self._paused_until:
                self._window += 1 if self._buckets else 1 / 8

    def refused(self, seconds: float) -> None:
        """A 429. Nothing is sent for this long; then two requests are, and more at once as they are accepted."""
        with self._lock:
            self._paused_until = max(self._paused_until, time.monotonic() + seconds)
            self._refused, self._window = True, 2

    def finished(self, ticket: Ticket, usage: JSON | None) -> None:
        """Learns what requests cost. Cache reads do not count against the limits."""
        with self._lock:
            self._in_flight -= bool(ticket.at)
            refund = _Cost(output=ticket.owes.output - (usage or {}).get("output_tokens", 0))
            for kind, bucket in self._buckets.items():
                bucket.level += min(refund.of(kind), bucket.limit)
            self._settle(ticket, _NOTHING)
            if usage and self._buckets:
                self._replies, self._largest = self._replies + 1, max(self._largest, ticket.size)
                weight = 1 / min(self._replies, 64)
                read = usage.get("input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
                self._bytes += (ticket.size - self._bytes) * weight
                self._input += (read - self._input) * weight
                self._output += (usage.get("output_tokens", 0) - self._output) * weight

    def _settle(self, ticket: Ticket, rest: _Cost) -> None:
        self._unsettled, ticket.owes = self._unsettled.plus(ticket.owes, -1).plus(rest), rest

    def _mirror(self, kind: str, ticket: Ticket, headers: Mapping[str, str]) -> None:
        prefix, now = f"anthropic-ratelimit-{kind}-", time.monotonic()
        limit, remaining = float(headers[prefix + "limit"]), float(headers[prefix + "remaining"])
        if not (1 <= limit < 1e18 and abs(remaining) < 1e18):
            return
        self._newest, remaining = ticket.sent.requests, max(0, remaining)
        bucket = self._buckets.get(kind)
        if bucket is None or bucket.limit != limit:
            bucket = self._buckets[kind] = _Bucket(limit, limit / 60, -math.inf, now)
        with contextlib.suppress(KeyError, ValueError):
            seconds = _seconds_until(headers[prefix + "reset"], headers.get("date")) + now - ticket.at
            rate = (limit - remaining - (1 if kind == "requests" else min(500, limit / 16))) / seconds
            if rate > limit / 30:  # Limits are by the minute, unless the reset is too soon for rounding to explain.
                bucket.rate = max(bucket.rate, rate)
        # The headers were written at some time since the request left, so they give bounds. Within those, our own
        # count stands.
        later, refill = self._sent.plus(ticket.sent, -1).of(kind), (now - ticket.at) * bucket.rate
        unwritten = _Cost(output=min(ticket.unsettled.output, self._unsettled.output)).of(kind)
        least = remaining - later - ticket.unsettled.of(kind) + (kind == "requests")
        most = remaining + max(0, refill - later) - unwritten
        floor = -limit - _Cost(output=self._unsettled.output).of(kind)  # What is refunded later must stay taken.
        bucket.level, bucket.told = max(least, min(bucket.fill(now), most), floor), remaining - later


def _seconds_until(reset: str, date: str | None) -> float:
    """At most this long, by the server's clock if it tells the time."""
    now = parsedate_to_datetime(date).timestamp() if date else time.time()
    return max(0, datetime.fromisoformat(reset).timestamp() - now) + (0.05 if "." in reset else 1)
