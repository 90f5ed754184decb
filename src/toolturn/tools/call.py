"""A call, the ways it can end, and the decisions that people make about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ..errors import DefinitionError
from ..wire.json import JSON

Outcome = Literal["ok", "error", "denied", "not_run", "unknown"]
"""`unknown`: the tool was started and then stopped, so whether it had its effect is not known."""


class Call(msgspec.Struct, frozen=True):
    """One call of a tool by the model, as it stood at one moment."""

    id: str
    """Unique in the run. It is `tool_use_id` unless the model used that id before."""
    name: str
    input: JSON
    tool_use_id: str
    toolset_name: str | None = None
    caller: str = "direct"
    status: Literal["new", "waiting", "running"] | Outcome = "new"
    reason: str | None = None
    """Why it waits: `approval` or `unknown_outcome`."""
    attempt: int = 0
    """How often a tool with effects was started for it."""
    content: str | list[JSON] | None = None
    """The result as sent."""
    whole: str | None = None
    """The result's full text, if it had to be cut."""
    started: float | None = None
    ended: float | None = None
    shown: str | None = None
    """A digest of the tool's schema at the time that approval was asked for."""
    asked: int = 0
    """How often approval was asked for."""
    approved: Literal["as_shown", "edited"] | None = None
    written: JSON | None = None
    """The input as the model wrote it, before any hook or approver."""

    @property
    def tool_name(self) -> str:
        return self.toolset_name or self.name

    @property
    def finished(self) -> bool:
        return self.content is not None

    @property
    def is_error(self) -> bool:
        return self.finished and self.status != "ok"

    @property
    def result(self) -> str | list[JSON] | None:
        """The result before it was cut to size."""
        return self.whole or self.content


def call_of(block: JSON, id: str) -> Call:
    caller, input = (block.get("caller") or {}).get("type", "direct"), block.get("input", {})
    return Call(id, block["name"], input, block["id"], block.get("toolset_name"), caller, written=input)


def approved(call: Call, input: JSON | None) -> Call:
    """The call, free to run as it was shown or with this input."""
    if input is None:
        return replace(call, status="new", reason=None, approved="as_shown")
    return replace(call, status="new", reason=None, approved="edited", input=input)


def result_block(call: Call, content: Any = None, status: str | None = None) -> JSON:
    """The `tool_result` of a call that has ended. That of a background call has a `status` in place of `is_error`."""
    block = {"type": "tool_result", "tool_use_id": call.tool_use_id, "content": call.content or content}
    if status:
        block["status"] = status
    elif call.status != "ok":
        block["is_error"] = True
    if call.toolset_name:
        block["toolset_name"] = call.toolset_name
    return block


class Result(NamedTuple):
    outcome: Outcome
    content: str | list[JSON]
    whole: str | None = None
    error: BaseException | None = None
    """For logs and stream listeners. It is neither sent nor stored."""


def failure_text(error: Exception) -> str:
    return str(error).strip() or "The tool failed."


def not_run(call: Call, why: str, outcome: Outcome = "not_run") -> Result:
    """The truth about a call that is not being run now, which an earlier attempt may have been."""
    if call.attempt:
        return Result("unknown", f"This call was interrupted, and its effect is unknown. It was not run again: {why}")
    return Result(outcome, f"This call was not run: {why}")


@dataclass(frozen=True, slots=True)
class Approve:
    """Run a call that waits for approval, with `input` in place of the model's if it is given."""

    input: JSON | None = None


@dataclass(frozen=True, slots=True)
class Deny:
    """Do not run the call, and tell the model why."""

    reason: str = ""


@dataclass(frozen=True, slots=True)
class Answer:
    """Do not run the call: `value` is its result."""

    value: Any


@dataclass(frozen=True, slots=True)
class Retry:
    """Run a call again whose outcome is unknown. `attempt` is the pending call's, so that this counts only once."""

    attempt: int


Decision = Approve | Deny | Answer | Retry


@dataclass(frozen=True, slots=True)
class Hooks:
    before_call: Callable[[Call], Any] | None = None
    after_call: Callable[[Call, Any], Any] | None = None
    approver: Callable[[Call], Any] | None = None

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise DefinitionError(f"{name} must be one function, not a {type(hook).__name__}.")
