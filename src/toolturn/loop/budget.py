"""The limits on tokens and money, checked before each request from what was billed and what the request will read."""

from decimal import Decimal

from ..errors import UsageError
from ..limits import Limits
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
            # As if nothing were cached: a cache entry may have expired.
            reading = priced(Bill(model, {"input_tokens": input_tokens}, at))
            each = priced(Bill(model, {"input_tokens": input_tokens, "output_tokens": 1}, at)) - reading
            left = Decimal(str(limits.cost)) - self._cost - reading
            room.append((int(min(left / each, _PLENTY) if each else _PLENTY), Ending("limit", "cost")))
        return room


def priced(bill: Bill) -> Decimal:
    dollars = cost([bill])
    if dollars is None:
        raise UsageError(
            f"Limits.cost cannot be kept: no price is known for {bill.model}. "
            "Use Limits(tokens=...), or upgrade genai-prices."
        )
    return dollars
