"""The limits on time, tokens and money, checked before each request from what was billed and what it will read."""

import math
import time
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..limits import Limits
from ..wire.json import JSON
from ..wire.request import Prefix
from ..wire.usage import Bill, total
from .facts import Ending, Fact, Replied, Stopped
from .state import State

if TYPE_CHECKING:
    from .purse import Purse

JOB_OUT_OF_MONEY = Ending("limit", "max_cost")
_TIER = 10_000
_PLENTY = Decimal(10**9)


class Allowance:
    """What a run may still use: the least that its own limits, those of the runs that called it, and its job leave."""

    def __init__(
        self, limits: Limits, state: State, prefix: Prefix, purse: "Purse | None", caller: "Allowance | None"
    ) -> None:
        self.state, self.prefix, self.caller = state, prefix, caller
        self._seconds = limits.seconds
        self._purse: Purse | None = caller._purse if caller else purse
        self._budgets: list[_Budget] = list(caller._budgets) if caller else []
        if limits.tokens is not None or limits.cost is not None:
            self._budgets.append(_Budget(limits, state.bills))

    def seconds_left(self, now: float | None = None) -> float:
        now, state = now or time.time(), self.state
        left = math.inf if self._seconds is None else self._seconds - state.seconds - (now - state.at)
        return min(left, self.caller.seconds_left(now)) if self.caller else left

    async def output_tokens(self, input_tokens: int, wanted: int) -> tuple[int, Ending | None]:
        """How many the next request may ask for, and the limit that holds that below `wanted`, if any."""
        now = time.time()
        if self.seconds_left(now) <= 0:
            return 0, Ending("limit", "seconds")
        if self._budgets and self.state.turns > len(self.state.bills):
            raise UsageError("The server reports no usage, so Limits.tokens and cost cannot be kept; use Limits.turns.")
        rooms = [room for budget in self._budgets for room in budget.allows(self.prefix, input_tokens, now)]
        room, binding = min(rooms) if rooms and min(rooms)[0] < wanted else (wanted, None)
        if self._purse and room > 0 and (paid_for := await self._purse.reserve(self, input_tokens, room)) < room:
            return paid_for, JOB_OUT_OF_MONEY
        return room, binding

    def settle(self, fact: Fact) -> None:
        """Give back what was set aside for a request, and pay its bill."""
        if self._purse and isinstance(fact, Replied | Stopped):
            self._purse.release(self)
            if isinstance(fact, Replied) and fact.usage:
                self._purse.charge([Bill(fact.model, fact.usage, fact.at)])

    def is_callers(self, ending: Ending) -> bool:
        """Whether this is the limit of a run that called this one, and not its own."""
        caller, now = self.caller, time.time()
        if caller is None:
            return False
        if ending == ("limit", "seconds"):
            return self.seconds_left(now) == caller.seconds_left(now)
        rooms = [
            (room, budget in caller._budgets)
            for budget in self._budgets
            for room, limit in budget.allows(self.prefix, 0, now)
            if limit == ending
        ]
        return min(rooms)[1] if rooms else ending == JOB_OUT_OF_MONEY


class _Budget:
    """Follows a list of bills as it grows, so that each is priced once."""

    def __init__(self, limits: Limits, bills: list[Bill]) -> None:
        self.limits, self._bills = limits, bills
        self._counted = self._tokens = 0
        self._cost = Decimal(0)

    def allows(self, prefix: Prefix, input_tokens: int, at: float) -> list[tuple[int, Ending]]:
        """For each limit, the output tokens that it leaves room for."""
        limits, new = self.limits, self._bills[self._counted :]
        self._counted += len(new)
        room = []
        if limits.tokens is not None:
            self._tokens += total(new).total_tokens
            room.append((limits.tokens - self._tokens - input_tokens, Ending("limit", "tokens")))
        if limits.cost is not None:
            self._cost += sum(map(priced, new))
            reading, each = rates(prefix, input_tokens, at)
            room.append((affordable(Decimal(str(limits.cost)) - self._cost - reading, each), Ending("limit", "cost")))
        return room


def rates(prefix: Prefix, input_tokens: int, at: float, *, batch: bool = False) -> tuple[Decimal, Decimal]:
    """The price of reading, as if the cache had expired and must be written again, and of each token of output."""
    terms = prefix.params.get("speed"), prefix.params.get("inference_geo"), "batch" if batch else None
    # Rates step up with the input's size and change with the date. Looking them up costs as much as a whole turn.
    size = max(1, math.ceil(input_tokens / _TIER)) * _TIER
    reading, writing = _rates(prefix.model, size, "1h" in prefix.markers, at // 60 * 60, *terms)
    return reading * input_tokens, writing


@lru_cache(maxsize=256)
def _rates(model: str, size: int, for_an_hour: bool, at: float, *terms: str | None) -> tuple[Decimal, Decimal]:
    usage: JSON = dict(zip(("speed", "inference_geo", "service_tier"), terms, strict=True))
    usage |= {"cache_creation_input_tokens": size, "cache_creation": {"ephemeral_1h_input_tokens": size * for_an_hour}}
    reading = priced(Bill(model, usage, at))
    return reading / size, priced(Bill(model, usage | {"output_tokens": 1}, at)) - reading


def affordable(dollars: Decimal, each: Decimal) -> int:
    return int(min(dollars / each, _PLENTY) if each else _PLENTY)


def check_price(limits: Limits, model: str) -> None:
    """Refuses a cost limit that cannot be kept, before anything is spent or run."""
    if limits.cost is not None:
        priced(Bill(model, {}, time.time()))


def priced(bill: Bill) -> Decimal:
    if bill.dollars is None:
        raise UsageError(
            f"Limits.cost cannot be kept: no price is known for {bill.model}. "
            "Use Limits(tokens=...), or upgrade genai-prices."
        )
    return bill.dollars
