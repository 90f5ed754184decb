"""The limits on tokens and money, checked before each request from what was billed and what the request will read."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from decimal import Decimal

from ..errors import UsageError
from ..limits import Limits
from ..wire.json import JSON
from ..wire.usage import Bill, cost, total
from .facts import Ending

_PLENTY = Decimal(10**9)


class Budget:
    """Follows a list of bills as it grows, so that each is priced once."""

    def __init__(self, limits: Limits, bills: list[Bill]) -> None:
        self.limits, self._bills = limits, bills
        self._counted = self._tokens = 0
        self._cost = Decimal(0)

    def allows(self, model: str, input_tokens: int, at: float) -> list[tuple[int, Ending]]:
        """For each limit, the output tokens that it leaves room for."""
        limits, new = self.limits, self._bills[self._counted :]
        self._counted += len(new)
        room = []
        if limits.tokens is not None:
            self._tokens += total(new).total_tokens
            room.append((limits.tokens - self._tokens - input_tokens, Ending("limit", "tokens")))
        if limits.cost is not None:
            self._cost += sum(map(priced, new))
            reading, each = rates(model, input_tokens, at)
            room.append((_affordable(Decimal(str(limits.cost)) - self._cost - reading, each), Ending("limit", "cost")))
        return room


class Purse:
    """The money of a whole job. Each request sets aside the most it can cost, so runs in flight cannot overspend."""

    def __init__(
        self, dollars: Decimal, model: str, batch: bool, waiting: Callable[[], AbstractAsyncContextManager[None]]
    ) -> None:
        priced(Bill(model, {}, time.time()))
        self._left, self._waiting = dollars, waiting
        self._tier = {"service_tier": "batch"} if batch else {}
        self._reserved: dict[object, Decimal] = {}
        self._total = Decimal(0)
        self._freed, self._turn = asyncio.Event(), asyncio.Lock()

    async def reserve(self, owner: object, model: str, input_tokens: int, max_tokens: int) -> int:
        """The output tokens that there is money for. Fewer than `max_tokens` only if no other request is out."""
        self.release(owner)
        reading, each = rates(model, input_tokens, time.time(), self._tier)
        most = reading + each * max_tokens
        if self._reserved and (self._turn.locked() or most > self._left - self._total):
            async with self._waiting(), self._turn:
                while self._reserved and most > self._left - self._total:
                    self._freed.clear()
                    await self._freed.wait()
                return self._take(owner, reading, each, max_tokens)
        return self._take(owner, reading, each, max_tokens)

    def _take(self, owner: object, reading: Decimal, each: Decimal, max_tokens: int) -> int:
        tokens = min(max_tokens, _affordable(self._left - self._total - reading, each))
        if tokens > 0:
            self._reserved[owner] = reading + each * tokens
            self._total += self._reserved[owner]
        return tokens

    def charge(self, bills: list[Bill]) -> None:
        self._left -= sum(map(priced, bills))

    def release(self, owner: object) -> None:
        self._total -= self._reserved.pop(owner, 0)
        self._freed.set()


def rates(model: str, input_tokens: int, at: float, terms: JSON | None = None) -> tuple[Decimal, Decimal]:
    """The price of reading, as if nothing were cached since an entry may have expired, and of each token written."""
    usage = {"input_tokens": input_tokens, **(terms or {})}
    reading = priced(Bill(model, usage, at))
    return reading, priced(Bill(model, usage | {"output_tokens": 1}, at)) - reading


def _affordable(dollars: Decimal, each: Decimal) -> int:
    return int(min(dollars / each, _PLENTY) if each else _PLENTY)


def priced(bill: Bill) -> Decimal:
    dollars = cost([bill])
    if dollars is None:
        raise UsageError(
            f"Limits.cost cannot be kept: no price is known for {bill.model}. "
            "Use Limits(tokens=...), or upgrade genai-prices."
        )
    return dollars
