"""A run as it stood at one moment. It does not change: resuming gives a new `Run`."""

import contextlib
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from msgspec.structs import replace
from typing_extensions import TypeVar

from ..errors import RunIncomplete, ToolError, UsageError
from ..tools.call import Call
from ..wire.json import JSON, plain
from ..wire.usage import Usage, cost, total
from .conversation import answer, conversation, unsent
from .facts import Fact, Replied, Status
from .log import Log
from .state import State, pending, replay

if TYPE_CHECKING:
    from ..tools.output import Output

OutputT = TypeVar("OutputT", default=str, covariant=True)

_REMEDIES = {
    "waiting": "Resume it with decisions for run.pending.",
    "limit": "Resume it, with higher limits if need be.",
    "refused": "The model declined; rephrase the prompt.",
    "running": "Wait for it, or resume it if its process died.",
}


class Run(Generic[OutputT]):
    index: int | None = None
    """The place of its prompt, in `map`."""

    def __init__(self, log: Log, state: State | None = None, output: "Output[Any] | None" = None) -> None:
        self.id = log.id
        self._log, self._count, self._output = log, len(log.facts), output
        if state:
            self._state = state

    @property
    def _facts(self) -> list[Fact]:
        return self._log.facts[: self._count]

    @cached_property
    def _state(self) -> State:
        return replay(self._facts)

    def _now(self) -> "Run[OutputT]":
        """The same run with the facts that have come since. Only those are replayed."""
        now: Run[OutputT] = Run(self._log, output=self._output)
        if now._count == self._count:
            return self
        now._state = replay(self._log.facts[self._count : now._count], self._state)
        return now

    @property
    def status(self) -> Status:
        return self._state.stopped.status if self._state.stopped else "running"

    @property
    def reason(self) -> str | None:
        """Why it is not done."""
        return self._state.stopped.reason if self._state.stopped else None

    @property
    def error(self) -> str | None:
        """If the API failed it, the message of that `APIError`."""
        replies = (fact for fact in reversed(self._facts) if isinstance(fact, Replied))
        return next((reply.error for reply in replies), None) if self.status == "failed" else None

    @cached_property
    def output(self) -> OutputT:
        """The answer: text, or the agent's `output` type. Raises `RunIncomplete` unless the run is done."""
        if self.status != "done":
            why = f" ({self.reason})" if self.reason else ""
            remedy = _REMEDIES.get(self.status, "Resume it, or continue it with history=.")
            raise RunIncomplete(f"Run {self.id} has no output: its status is {self.status!r}{why}. {remedy}")
        try:
            return answer(self._state, self._output)  # type: ignore[no-any-return]
        except ToolError as misfit:
            raise UsageError(
                f"The answer of run {self.id} does not fit this agent's output type. Read it as text in run.messages, "
                "or use the type that it was run with."
            ) from misfit

    @cached_property
    def messages(self) -> list[JSON]:
        """The conversation as API dicts. They are a copy."""
        if said := unsent(self._state):
            from ..wire.repair import repair_history

            with contextlib.suppress(UsageError):  # The call of an unknown server tool cannot be ended.
                return repair_history(conversation(self._state) + said)
        return plain(conversation(self._state))  # type: ignore[no-any-return]

    @cached_property
    def calls(self) -> list[Call]:
        return [_copy(call) for call in self._state.calls.values()]

    @cached_property
    def pending(self) -> list[Call]:
        """The calls that wait for a decision."""
        return [_copy(call) for call in pending(self._state)]

    @cached_property
    def usage(self) -> Usage:
        return total(self._state.bills)

    @cached_property
    def cost(self) -> Decimal | None:
        """Dollars at list prices, or None if a price is unknown."""
        return cost(self._state.bills)

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.status}{f' ({self.reason})' if self.reason else ''}>"


def _copy(call: Call) -> Call:
    content = plain(call.content) if isinstance(call.content, list) else call.content
    return replace(call, input=plain(call.input), written=None, content=content)
