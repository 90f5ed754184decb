"""A call while it is being run, and what earlier calls mean for later ones."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from ..errors import ToolError
from ..wire.json import JSON
from .call import Call, Result, not_run
from .context import Context
from .tool import Tool


class Suspended(BaseException):
    """Raised by a tool that cannot finish until someone decides something: an agent used as a tool."""


class Interrupted(Exception):
    """Raised by a tool that lost touch with whatever does its work, which may or may not have been done."""


@dataclass(slots=True, eq=False)
class Job:
    call: Call
    tool: Tool[..., Any] | None
    key: str = ""
    """The idempotency key."""
    context: Context[Any] | None = None
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    started: float | None = None
    in_thread: bool = False
    awaited: bool = False
    """An async tool is running, and has not returned."""
    has_slot: bool = False
    settled: bool = False
    result: Result | None = None
    """None for a settled job that waits, for a decision or behind one that does."""
    void: bool = False
    """Its reply was discarded."""
    event: asyncio.Event | None = None

    async def wait(self, *, or_started: bool = False) -> None:
        while not (self.settled or (or_started and self.started is not None)):
            self.event = self.event or asyncio.Event()
            await self.event.wait()

    def wake(self) -> None:
        if self.event:
            self.event.set()
            self.event = None

    def stopped(self, why: str) -> Result:
        """The truth about a call that ends without a result of its own."""
        if self.started is None or self.tool is None:
            return not_run(self.call, f"it was stopped ({why}) before it started.")
        if self.tool.read_only:
            return Result("error", f"The call was stopped ({why}) and gave no result.")
        advice = "It is safe to call again." if self.tool.idempotent else "Do not repeat it: check, or tell the user."
        return Result("unknown", f"The call was stopped ({why}) after it had started. Its effect is unknown. {advice}")


@dataclass(slots=True)
class Memory:
    unknown: dict[str, list[tuple[JSON, str]]] = field(default_factory=dict)
    """By tool, the inputs whose effect is unknown, each with its idempotency key."""
    stuck: list[Job] = field(default_factory=list)
    """Exclusive jobs that were given up on and may still be running."""

    def learn(self, call: Call, tool: Tool[..., Any] | None, status: str, key: str) -> None:
        inputs = call.input, call.written or {}  # A hook may change an input differently each time.
        if status == "unknown":
            self.unknown.setdefault(call.name, []).extend((input, key) for input in inputs)
        elif status == "ok" and call.name in self.unknown and tool and tool.idempotent:
            known = {each for input, each in self.unknown[call.name] if each == key or input in inputs}
            self.unknown[call.name] = [entry for entry in self.unknown[call.name] if entry[1] not in known]

    def repeated(self, tool: Tool[..., Any], arguments: dict[str, Any], call: Call) -> str | None:
        """The key of a call with an unknown effect that means the same as this one, however its input is spelt."""
        for input, key in self.unknown.get(call.name, ()):
            try:
                if input in (call.input, call.written) or tool.validate(input) == arguments:
                    return key
            except (ToolError, ValueError):
                continue
        return None
