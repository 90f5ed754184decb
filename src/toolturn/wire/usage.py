"""Tokens and dollars. A bill is the model and the `usage` of one request, whether or not its reply was any good."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property

from .json import JSON

_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_BASE64 = re.compile(rb'"data":"([A-Za-z0-9+/=]{1000,})"')


@dataclass
class Bill:
    model: str
    usage: JSON
    at: float

    @cached_property
    def dollars(self) -> Decimal | None:
        """At list prices, or None if a price is unknown."""
        try:
            return _price(self)
        except LookupError:
            return None


@dataclass(frozen=True, slots=True)
class Usage:
    """What a run was billed for, under the API's names. `input_tokens` leaves out what was cached."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    web_search_requests: int = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens + self.output_tokens


def total(bills: Iterable[Bill]) -> Usage:
    bills = list(bills)
    passes = [usage for bill in bills for _, usage in _passes(bill)]
    tokens = {key: sum(usage.get(key) or 0 for usage in passes) for key in (*_INPUT, "output_tokens")}
    return Usage(**tokens, web_search_requests=sum(map(_searches, bills)), requests=len(bills))


def cost(bills: Iterable[Bill]) -> Decimal | None:
    prices = [bill.dollars for bill in bills]
    return None if any(price is None for price in prices) else sum(filter(None, prices), Decimal(0))


def context_tokens(usage: JSON) -> int:
    """How much of the context window the conversation fills after this reply."""
    sampled = [each for each in usage.get("iterations") or () if each.get("type") in ("message", "fallback_message")]
    last = sampled[-1] if sampled else usage
    return sum(last.get(key) or 0 for key in (*_INPUT, "output_tokens"))


def estimate(encoded: bytes) -> int:
    """Roughly the tokens in this JSON. An image costs by its area, which the API caps, and a PDF by its pages."""
    size, media = len(encoded), 0
    if size > 1000 and b'"base64"' in encoded:
        for match in _BASE64.finditer(encoded):
            length = match.end(1) - match.start(1)
            size -= length
            media += max(3000, length // 30) if encoded.startswith(b"JVBER", match.start(1)) else 1600
    return size * 2 // 7 + media


def _passes(bill: Bill) -> Iterator[tuple[str, JSON]]:
    # The top-level counts leave out compaction, advisors and declined attempts; `iterations` has every pass.
    for usage in bill.usage.get("iterations") or (bill.usage,):
        yield usage.get("model") or bill.model, usage


def _searches(bill: Bill) -> int:
    return (bill.usage.get("server_tool_use") or {}).get("web_search_requests") or 0


def _price(bill: Bill) -> Decimal:
    import genai_prices

    dollars, searches = Decimal(0), _searches(bill)
    terms = {"processing": bill.usage.get("service_tier") or "standard", "speed": bill.usage.get("speed") or "standard"}
    for model, usage in _passes(bill):
        written = usage.get("cache_creation_input_tokens") or 0
        written_1h = min(written, (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0)
        counts = genai_prices.Usage(
            input_tokens=sum(usage.get(key) or 0 for key in _INPUT),
            cache_write_tokens=written,
            cache_write_1h_tokens=written_1h,
            cache_read_tokens=usage.get("cache_read_input_tokens") or 0,
            output_tokens=usage.get("output_tokens") or 0,
            web_searches=searches,
        )
        price = genai_prices.calc_price(
            counts,
            model,
            provider_id="aws" if "anthropic." in model else "anthropic",
            genai_request_timestamp=datetime.fromtimestamp(bill.at, UTC),
            price_context=terms,
        )
        dollars += price.total_price
        if bill.usage.get("inference_geo") == "us":  # Tokens cost a tenth more there, which genai-prices leaves out.
            dollars += (price.input_price + price.output_price) / 10
        searches = 0
    return dollars
