"""What can happen in a run. A run is a list of these and nothing else; the journal stores them as JSON.

A fact records what was decided, not only what was seen, so a later version replays it to the same history. Stored
journals hold these names: add fields with defaults, and change none.
"""

import re
import time
from typing import Literal, NamedTuple

import msgspec

from ..tools.call import Outcome
from ..wire.json import JSON

Status = Literal["running", "done", "waiting", "limit", "refused", "cancelled", "failed"]


class Ending(NamedTuple):
    status: Status
    reason: str | None = None


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


class _Fact(msgspec.Struct, tag=_snake_case, kw_only=True, omit_defaults=True, frozen=True):
    at: float = msgspec.field(default_factory=time.time)


class Started(_Fact, frozen=True):
    key: str
    """Random. Idempotency keys are made from it."""
    model: str
    prompt: str | list[JSON]
    system: str | list[JSON] | None = None
    tools: list[JSON] = []
    tool_choice: JSON | None = None
    history: list[JSON] = []
    """The messages before the prompt."""
    parent: tuple[str, int] | None = None
    """The stored run that `history` and `wholes` come from, and how many facts it had. They are then not stored."""
    wholes: dict[str, str] = {}
    """The full text of the results that are cut in `history`."""
    holds_prompt: bool = False
    """Whether `history` had to be mended together with the prompt, and so ends with it."""
    instruction: str | None = None
    """Follows the prompt: the output type, where the API cannot be given it."""
    has_deps: bool = False
    """Whether it was given `deps`, which are not stored."""
    markers_dropped: int = 0
    """How many of the user's oldest cache markers the API has no room for."""


class Said(_Fact, frozen=True):
    """Text for the model, sent at the next safe point."""

    text: str
    by: Literal["user", "toolturn", "tool_choice"] = "toolturn"


class Asked(_Fact, frozen=True):
    """A request is about to be sent. Results and text that were ready now enter the history."""


class Replied(_Fact, frozen=True):
    """A request has ended, well or badly."""

    model: str
    usage: JSON = {}
    stop_reason: str | None = None
    """None if no whole reply came."""
    content: list[JSON] = []
    """What enters the history: nothing, if the reply is void."""
    calls: list[str] = []
    """The run's id for each `tool_use` block."""
    barred: dict[str, str] = {}
    """The calls that may not run, each with the reason."""
    paused: bool = False
    """The model will go on from this content."""
    forced: bool = False
    """The reply has the call that `tool_choice` asked for."""
    note: str | None = None
    """What the model is told about the reply."""
    fault: str | None = None
    """What was wrong. Faults of one kind in a row are bounded."""
    error: str | None = None
    ending: Ending | None = None
    container: str | None = None
    token: str | None = None
    """For resumption."""
    max_tokens: int | None = None
    """A higher one for later requests."""
    window: int | None = None
    """The context window, if the API said that the request exceeds it."""


class CallStarted(_Fact, frozen=True):
    """On disk before the tool runs. A read-only call that the run waits for needs none."""

    id: str
    repeatable: bool = False
    background: bool = False
    input: JSON | None = None
    """If it is not the model's."""


class CallHeld(_Fact, frozen=True):
    id: str
    reason: Literal["approval", "agent"]
    input: JSON | None = None
    shown: str | None = None


class Progressed(_Fact, frozen=True):
    """News of a background call, for the model."""

    id: str
    content: str | list[JSON]


class CallFinished(_Fact, frozen=True):
    id: str
    outcome: Outcome
    content: str | list[JSON]
    whole: str | None = None
    started: float | None = None
    ended: float | None = None
    """If that was before its reply was whole."""
    input: JSON | None = None
    """If it is not the model's, and the call has no `CallStarted` to say so."""


class Decided(_Fact, frozen=True):
    id: str
    decision: Literal["approve", "deny", "answer", "retry"]
    input: JSON | None = None
    result: CallFinished | None = None


class ThinkingDropped(_Fact, frozen=True):
    """The API refused the thinking at this message and block, so it and all later thinking leave the history."""

    place: tuple[int, int]


class Compacted(_Fact, frozen=True):
    """The history outgrew the context window, and starts again as these messages."""

    messages: list[JSON]


class ToolsChanged(_Fact, frozen=True):
    name: str
    available: bool
    block: JSON | None = None
    """For a system message that tells the model."""
    declare: JSON | None = None
    """A definition to add to `tools`."""


class Resumed(_Fact, frozen=True):
    rerun: list[str] = []
    """Of the calls that were cut off, those that run again. The others wait with an unknown outcome."""


class Stopped(_Fact, frozen=True):
    status: Status
    reason: str | None = None


class Nested(_Fact, frozen=True):
    """A fact of the run that serves a call to an agent."""

    id: str
    fact: "Fact"


Fact = (
    Started
    | Said
    | Asked
    | Replied
    | CallStarted
    | CallHeld
    | Progressed
    | CallFinished
    | Decided
    | ThinkingDropped
    | Compacted
    | ToolsChanged
    | Resumed
    | Stopped
    | Nested
)
