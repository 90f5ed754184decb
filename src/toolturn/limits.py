"""The bounds on a run. Reaching a run-wide one is a status, not an exception."""

from dataclasses import dataclass
from decimal import Decimal

from .errors import DefinitionError

_WHOLE = ("turns", "result_chars", "parallel", "retries", "tokens")
_OPTIONAL = ("seconds", "tokens", "cost")


@dataclass(frozen=True, slots=True)
class Limits:
    turns: int = 50
    """Replies from the model in one run."""
    tool_seconds: float = 300
    """One call, unless its tool has a `timeout`."""
    result_chars: int = 100_000
    """The text of one result, as sent."""
    parallel: int = 32
    """Calls at once in one run."""
    retries: int = 4
    """Further attempts at one request."""
    idle_seconds: float = 300
    """Silence from the API, and the longest `retry-after` that is waited for."""
    seconds: float | None = None
    """The time a run is worked on. Waiting for a decision does not count."""
    tokens: int | None = None
    """Input, cached input and output, over the whole run."""
    cost: Decimal | float | None = None
    """Dollars."""

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            may_be_zero = name == "retries" or name in _OPTIONAL
            kinds = (int,) if name in _WHOLE else (int, float, Decimal) if name == "cost" else (int, float)
            if value is None and name in _OPTIONAL:
                continue
            if type(value) not in kinds or value != value or not (value >= 0 if may_be_zero else value > 0):
                number = "whole number" if name in _WHOLE else "number"
                raise DefinitionError(
                    f"Limits.{name} must be a {number} {'from 0 up' if may_be_zero else 'above 0'}, not {value!r}."
                )


DEFAULT_LIMITS = Limits()


def checked(limits: object, error: type[Exception] = DefinitionError) -> Limits:
    if not isinstance(limits, Limits):
        raise error(f"limits must be a Limits, such as Limits(turns=20), not {limits!r}.")
    return limits
