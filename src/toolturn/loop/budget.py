"""The limits on tokens and money, checked before each request from what was billed and what the request will read."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from decimal import Decimal
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..limits import Limits
from ..wire.json import JSON
from ..wire.request import Prefix
from ..wire.usage import Bill, cost, total
from .facts import Ending

if TYPE_CHECKING:
    from .driver import Driver
    from .state import State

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

    def __init__(self, dollars: Decimal, model: str, *, batch: bool) -> None:
        if cost([Bill(model, {}, time.time())]) is None:
            raise UsageError(
                f"max_cost cannot be kept: no price is known for {model}. Leave it out, or upgrade genai-prices."
            )
        self.waiting: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """Entered for as long as a request waits for money."""
        self._free, self._model, self._batch = dollars, model, batch
        self._reserved: dict[object, Decimal] = {}
        self.unanswered: set[str] = set()
        """The tags of the next requests of the job's stored runs. A reply to any other is among their bills."""
        self._prepaid: dict[str, Decimal] = {}
        self._blind = False
        self._freed, self._turn = asyncio.Event(), asyncio.Lock()

    async def reserve(self, owner: "Driver", model: str, input_tokens: int, max_tokens: int) -> int:
        """The output tokens that there is money for. Fewer than `max_tokens` only if no other request is out."""
        self.release(owner)
        if self._blind:
            raise UsageError("The server reports no usage, so max_cost cannot be kept; leave it out.")
        if (paid := self._prepaid.pop(next_tag(owner.state), None)) is not None:
            self._reserved[owner] = paid
            return max_tokens
        terms = _terms(owner.plan.prefix, input_tokens)
        if self._batch and not owner.parent:  # Only the run's own requests are batched.
            terms["service_tier"] = "batch"
        reading, each = rates(model, input_tokens, time.time(), terms)
        most = reading + each * max_tokens
        if self._turn.locked() or (self._reserved and most > self._free):
            async with self.waiting(), self._turn:
                while self._reserved and most > self._free:
                    self._freed.clear()
                    await self._freed.wait()
                return self._take(owner, reading, each, max_tokens)
        return self._take(owner, reading, each, max_tokens)

    def _take(self, owner: object, reading: Decimal, each: Decimal, max_tokens: int) -> int:
        tokens = max(0, min(max_tokens, _affordable(self._free - reading, each)))
        if tokens:
            self._reserved[owner] = reading + each * tokens
            self._free -= self._reserved[owner]
        return tokens

    def charge(self, bills: list[Bill]) -> None:
        self._free -= sum(map(self._price, bills))

    def prepay(self, tag: str, bill: Bill) -> None:
        """For a reply that waits in a batch. It is spent whether or not its run ever asks for it."""
        if tag in self.unanswered:
            self._prepaid[tag] = self._price(bill)
            self._free -= self._prepaid[tag]

    def release(self, owner: "Driver") -> None:
        self._blind |= owner.state.turns > len(owner.state.bills)
        self._free += self._reserved.pop(owner, 0)
        self._freed.set()

    def _price(self, bill: Bill) -> Decimal:
        """A gateway may answer under a name that has no price."""
        return cost([bill]) or cost([bill._replace(model=self._model)]) or Decimal(0)


def next_tag(state: "State") -> str:
    """Names a run's next request, in any process, until a reply to it is billed."""
    return f"{state.start.key}-{len(state.bills)}"


def _terms(prefix: Prefix, input_tokens: int) -> JSON:
    """The settings that raise the price, as a reply's usage would state them."""
    terms = {name: prefix.params[name] for name in ("speed", "inference_geo") if name in prefix.params}
    return terms | ({"cache_creation": {"ephemeral_1h_input_tokens": input_tokens}} if "1h" in prefix.markers else {})


def rates(model: str, input_tokens: int, at: float, terms: JSON | None = None) -> tuple[Decimal, Decimal]:
    """The price of reading, as if the cache had expired and must be written again, and of each token of output."""
    usage = {"cache_creation_input_tokens": input_tokens, **(terms or {})}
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
