"""What a stream yields. Each event has a literal `type` to match on."""

from typing import TYPE_CHECKING, Any, Literal

import msgspec

from ..tools.call import Outcome
from ..wire.json import JSON, clean

if TYPE_CHECKING:
    from .run import Run


class TextEvent(msgspec.Struct, gc=False):
    text: str
    type: Literal["text"] = "text"


class ThinkingEvent(msgspec.Struct, gc=False):
    text: str
    type: Literal["thinking"] = "thinking"


class CallEvent(msgspec.Struct, gc=False):
    """The model has begun to write a call."""

    id: str
    name: str
    type: Literal["call"] = "call"


class InputEvent(msgspec.Struct):
    """More of a call's input has come."""

    id: str
    name: str
    _parts: list[str]
    _start: int
    _end: int
    type: Literal["input"] = "input"

    @property
    def partial_json(self) -> str:
        """The new text."""
        return "".join(self._parts[self._start : self._end])

    @property
    def input(self) -> JSON:
        """The input so far, parsed now and leniently: for showing, not for acting on."""
        from pydantic_core import from_json

        try:
            value = from_json(clean("".join(self._parts[: self._end])), allow_partial="trailing-strings")
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    def __repr__(self) -> str:
        return f"InputEvent(id={self.id!r}, name={self.name!r}, partial_json={self.partial_json!r})"


class ProgressEvent(msgspec.Struct):
    """A tool called `ctx.progress(value)`."""

    id: str
    name: str
    value: Any
    type: Literal["progress"] = "progress"


class ResultEvent(msgspec.Struct):
    id: str
    name: str
    status: Outcome
    content: str | list[JSON]
    error: BaseException | None = None
    """What the tool or a hook raised, with its traceback."""
    type: Literal["result"] = "result"

    @property
    def is_error(self) -> bool:
        return self.status != "ok"


class RetractEvent(msgspec.Struct):
    """A reply was voided: take back this text and thinking, which end what was streamed, and these calls."""

    reason: str
    text: str
    calls: list[str]
    thinking: str = ""
    type: Literal["retract"] = "retract"


class NoticeEvent(msgspec.Struct):
    """The runtime is recovering from something: a retry, say."""

    text: str
    type: Literal["notice"] = "notice"


class EndEvent(msgspec.Struct):
    run: "Run[Any]"
    type: Literal["end"] = "end"


Event = (
    TextEvent
    | ThinkingEvent
    | CallEvent
    | InputEvent
    | ProgressEvent
    | ResultEvent
    | RetractEvent
    | NoticeEvent
    | EndEvent
)
