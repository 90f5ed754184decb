"""The money of a whole job. Each request sets aside the most it can cost, so runs in flight cannot overspend."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from decimal import Decimal

from ..errors import UsageError
from ..wire.usage import Bill
from .budget import Allowance, affordable, rates
from .state import next_tag


class Purse:
    def __init__(self, dollars: Decimal, model: str, *, batch: bool) -> None:
        if Bill(model, {}, time.time()).dollars is None:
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

    async def reserve(self, owner: Allowance, input_tokens: int, max_tokens: int) -> int:
        """The output tokens that there is money for. Fewer than `max_tokens` only if no other request is out."""
        self.release(owner)
        if self._blind:
            raise UsageError("The server reports no usage, so max_cost cannot be kept; leave it out.")
        if (paid := self._prepaid.pop(next_tag(owner.state), None)) is not None:
            self._reserved[owner] = paid
            return max_tokens
        batched = self._batch and not owner.caller  # An inner agent's requests are not.
        reading, each = rates(owner.prefix, input_tokens, time.time(), batch=batched)
        most = reading + each * max_tokens
        if self._turn.locked() or (self._reserved and most > self._free):
            async with self.waiting(), self._turn:
                while self._reserved and most > self._free:
                    self._freed.clear()
                    await self._freed.wait()
                return self._take(owner, reading, each, max_tokens)
        return self._take(owner, reading, each, max_tokens)

    def _take(self, owner: object, reading: Decimal, each: Decimal, max_tokens: int) -> int:
        tokens = max(0, min(max_tokens, affordable(self._free - reading, each)))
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

    def release(self, owner: Allowance) -> None:
        self._blind |= owner.state.turns > len(owner.state.bills)
        self._free += self._reserved.pop(owner, 0)
        self._freed.set()

    def _price(self, bill: Bill) -> Decimal:
        """A gateway may answer under a name that has no price."""
        return bill.dollars or Bill(self._model, bill.usage, bill.at).dollars or Decimal(0)
