"""Rate limits as the API keeps them: for each model, token buckets that start full and refill evenly."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypedDict

from ..wire.json import JSON
from .model import Prompt
from .script import Error, error


class RateLimits(TypedDict, total=False):
    """What is allowed in `seconds`, by default a minute. What is left out has no limit."""

    requests: int
    input_tokens: int
    output_tokens: int
    seconds: float


@dataclass
class _Bucket:
    limit: int
    rate: float
    missing: float = 0
    at: float = 0

    def take(self, amount: float) -> None:
        now = time.monotonic()
        self.missing, self.at = max(0, max(0, self.missing - (now - self.at) * self.rate) + amount), now

    def wait(self, amount: float) -> float:
        """More than the limit goes through when the bucket is full."""
        self.take(0)
        return (self.missing + min(amount, self.limit) - self.limit) / self.rate


class Buckets:
    def __init__(self, limits: RateLimits) -> None:
        given: JSON = dict(limits)
        for name, value in given.items():
            if name not in RateLimits.__annotations__ or not (isinstance(value, int | float) and value > 0):
                names = ", ".join(RateLimits.__annotations__)
                raise ValueError(f"rate_limits takes numbers above 0 for {names}, not {name}={value!r}")
        seconds = given.pop("seconds", 60)
        self._models: dict[str, dict[str, _Bucket]] = defaultdict(
            lambda: {name: _Bucket(limit, limit / seconds) for name, limit in given.items()}
        )
        self._cached: set[int] = set()

    def admit(self, prompt: Prompt) -> Error | dict[str, int]:
        """A 429, or what was taken on an estimate. Cache reads are free, and output is not known yet."""
        buckets = self._models[prompt.body["model"]]
        if not buckets:
            return {}
        read = max((position.tokens for position in prompt.positions if position.key in self._cached), default=0)
        needs = {"requests": 1, "input_tokens": prompt.tokens - read, "output_tokens": 1}
        seconds, name = max((bucket.wait(needs[name]), name) for name, bucket in buckets.items())
        if seconds > 0:
            message = f"This request would exceed the rate limit of {buckets[name].limit} {name.replace('_', ' ')}."
            return error(429, message=message, headers={"retry-after": math.ceil(seconds)})
        for name, bucket in buckets.items():
            bucket.take(needs[name])
        return needs

    def settle(self, prompt: Prompt, taken: dict[str, int], usage: JSON) -> None:
        if not taken:
            return
        written, read = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("creation", "read"))
        used = {"requests": 1, "input_tokens": usage["input_tokens"] + written, "output_tokens": usage["output_tokens"]}
        for name, bucket in self._models[prompt.body["model"]].items():
            bucket.take(used[name] - taken[name])
        if written or read:
            self._cached.update(position.key for position in prompt.positions if position.marker)

    def headers(self, prompt: Prompt) -> dict[str, str]:
        headers = {}
        for name, bucket in self._models[prompt.body["model"]].items():
            bucket.take(0)
            prefix = f"anthropic-ratelimit-{name.replace('_', '-')}"
            reset = datetime.fromtimestamp(math.ceil(time.time() + bucket.missing / bucket.rate), UTC)
            headers[f"{prefix}-limit"] = str(bucket.limit)
            headers[f"{prefix}-remaining"] = str(max(0, int(bucket.limit - bucket.missing)))
            headers[f"{prefix}-reset"] = f"{reset:%Y-%m-%dT%H:%M:%SZ}"
        return headers
