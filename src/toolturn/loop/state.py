"""A run's state, derived from its facts by `apply`, and the next step, by `due`. No I/O, no clock.

`messages` only grows, and only at two facts: `Replied` adds the model's turn and `Asked` adds ours. In between, results
and text gather outside it, so they may arrive in any order and at any time, even while a reply streams.

A call goes from `new` to `running` to an outcome, by way of `waiting` if it needs approval. One found `running` when
the run is resumed goes back to `new` if it is safe to repeat, and otherwise waits.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from ..tools.call import Call, approved, call_of, not_run
from ..wire.content import blocks_in, strip_thinking, text_block, track_server_calls
from ..wire.json import JSON, encode
from ..wire.markers import without_markers
from ..wire.usage import Bill
from . import facts as f
from .facts import Ending, Fact
from .outbox import draft, is_tool_change, with_late_results

_UNFINISHED = "Your reply was cut off. Give your answer again, whole, and shorter if need be."


@dataclass(slots=True)
class State:
    start: f.Started = field(init=False)
    messages: list[JSON] = field(default_factory=list)
    tools: list[JSON] = field(default_factory=list)
    withdrawn: set[str] = field(default_factory=set)
    changes: list[JSON] = field(default_factory=list)
    """Every change to the tools, as a block. The first `changes_sent` are in the history."""
    changes_sent: int = 0
    announced: list[JSON] = field(default_factory=list)
    """Those that end the request. They enter the history with its reply, as nothing else may follow them."""
    calls: dict[str, Call] = field(default_factory=dict)
    open: dict[str, f.CallStarted | None] = field(default_factory=dict)
    """The calls with no final result, each with its latest start."""
    turn: list[str] = field(default_factory=list)
    """The calls that the next user message must answer."""
    news: dict[str, Any] = field(default_factory=dict)
    """Background calls of earlier turns that have progress or a result to send."""
    orphans: set[str] = field(default_factory=set)
    """Background calls that were summarised away."""
    queued: list[JSON] = field(default_factory=list)
    server_calls: set[str] = field(default_factory=set)
    """Those with no result yet. While there is one, the API takes results and nothing else."""
    children: dict[str, "State"] = field(default_factory=dict)
    last: f.Replied | None = None
    """The latest reply that entered the history."""
    paused: bool = False
    token: str | None = None
    """Resumes the latest reply, which may have had no complete block."""
    answer: list[JSON] = field(default_factory=list)
    """Its content, after that of the replies which it resumes."""
    forcing: bool = False
    """`tool_choice` asks for a call that has not been made yet."""
    in_words: bool = False
    """The model has been told so in a message."""
    container: str | None = None
    max_tokens: int | None = None
    window: int | None = None
    faults: dict[str, int] = field(default_factory=dict)
    """How many of each kind there have been since the last good reply."""
    turns: int = 0
    bills: list[Bill] = field(default_factory=list)
    seconds: float = 0
    """How long the run had been worked on at its latest fact, whose time is `at`."""
    at: float = 0
    ending: Ending | None = None
    """How the latest reply says that the run ends, once its calls have."""
    stopped: Ending | None = None
    """How the run ended. None while it is being run, and after a crash."""

    def copy(self) -> "State":
        """Facts that are applied to the copy leave this one as it is."""
        other = copy.copy(self)
        for name in self.__slots__:
            if isinstance(value := getattr(self, name), list | dict | set):
                setattr(other, name, value.copy())
        other.children = {id: child.copy() for id, child in self.children.items()}
        return other


def replay(facts: Iterable[Fact], since: State | None = None) -> State:
    state = since.copy() if since else State()
    for fact in facts:
        apply(state, fact)
    return state


def due(state: State) -> Ending | Literal["run_calls", "ask", "wait_for_news"]:
    if any(not in_background(state, id) for id in state.open):
        return "run_calls"
    ending = state.ending
    if ending is None or (ending.status == "done" and (state.queued or has_results(state))):
        return "ask"
    return "wait_for_news" if state.open else ending


def next_tag(state: State) -> str:
    """Names a run's next request, in any process, until a reply to it is billed."""
    return f"{state.start.key}-{len(state.bills)}"


def in_background(state: State, id: str) -> bool:
    start = state.open[id]
    return start is not None and start.background and state.calls[id].status == "running"


def has_results(state: State) -> bool:
    return any(id not in state.open for id in state.news)


def pending(state: State) -> list[Call]:
    """The calls that wait for a decision, under the ids that decisions give."""
    calls = []
    for call in map(state.calls.__getitem__, state.open):
        if call.reason == "agent":
            calls += [replace(inner, id=f"{call.id}/{inner.id}") for inner in pending(state.children[call.id])]
        elif call.status == "waiting":
            # Asked for a second time, an approval has a new id: one given for what was shown before does not count.
            calls.append(replace(call, id=f"{call.id}~{call.asked}") if call.asked > 1 else call)
    return calls


def held_up(state: State) -> Ending:
    """How a run ends whose open calls can go no further."""
    reasons = {call.reason for call in pending(state)}
    # The run's limit may have stopped an agent that it called. That call stays open, so resuming goes on there.
    inner = (state.children[id].stopped for id in state.open if state.calls[id].reason == "agent")
    if not reasons and (limit := next((each for each in inner if each and each.status == "limit"), None)):
        return limit
    return Ending("waiting", "unknown_outcome" if "unknown_outcome" in reasons else "approval")


def with_resumed(state: State, content: list[JSON]) -> list[JSON]:
    return state.answer + content if state.last and state.last.token else content


def apply(state: State, fact: Fact) -> None:
    if state.at and not isinstance(fact, f.Resumed | f.Decided):
        state.seconds += max(0, fact.at - state.at)
    state.at = fact.at
    _TRANSITIONS[type(fact)](state, fact)


def _started(state: State, fact: f.Started) -> None:
    state.start, state.tools = fact, fact.tools
    state.messages += fact.history
    if not fact.holds_prompt:
        state.messages.append({"role": "user", "content": fact.prompt})
    if fact.instruction:
        _queue(state, fact.instruction)
    if fact.markers_dropped:
        state.messages = without_markers(state.messages, fact.markers_dropped)
    state.forcing = fact.tool_choice is not None and fact.tool_choice["type"] in ("any", "tool")


def _said(state: State, fact: f.Said) -> None:
    _queue(state, fact.text)
    state.in_words |= fact.by == "tool_choice"


def _queue(state: State, text: str) -> None:
    state.queued.append(text_block(text))


def _asked(state: State, fact: f.Asked) -> None:
    state.ending = None
    if content := draft(state):
        if joined := with_late_results(state.messages, content):
            state.messages = joined
        else:
            state.messages.append({"role": "user", "content": content})
        state.turn = []
        if state.server_calls:
            state.news = {id: progress for id, progress in state.news.items() if id in state.orphans}
        else:
            state.news, state.queued = {}, []
    may_announce = state.messages[-1]["role"] == "user" and not state.server_calls
    state.announced = state.changes[state.changes_sent :] if may_announce else []


def _replied(state: State, fact: f.Replied) -> None:
    if fact.usage:
        state.bills.append(Bill(fact.model, fact.usage, fact.at))
    if fact.stop_reason:
        state.turns, state.token = state.turns + 1, fact.token
        state.faults.pop("api", None)
    if fact.fault:
        state.faults[fact.fault] = state.faults.get(fact.fault, 0) + 1
    elif state.faults:  # Calls between two wrong answers are no progress.
        state.faults = {"output": state.faults["output"]} if "output" in state.faults and not fact.ending else {}
    if fact.content:
        _enter(state, fact)
    if fact.note:
        _queue(state, fact.note)
    if fact.content or fact.note or fact.paused:
        state.paused = fact.paused
    state.ending = fact.ending
    state.forcing &= not fact.forced
    state.container = None if fact.fault == "container" else fact.container or state.container
    state.window = fact.window or state.window
    state.max_tokens = fact.max_tokens or state.max_tokens


def _enter(state: State, fact: f.Replied) -> None:
    if state.announced:
        state.messages.append({"role": "system", "content": state.announced})
        state.changes_sent, state.announced = state.changes_sent + len(state.announced), []
    state.messages.append({"role": "assistant", "content": fact.content})
    state.turn = list(fact.calls)
    state.answer, state.last = with_resumed(state, fact.content), fact
    ids = iter(fact.calls)
    for block in fact.content:
        if block["type"] == "tool_use":
            call = call_of(block, next(ids))
            state.calls[call.id], state.open[call.id] = call, None
            if why := fact.barred.get(call.id):
                _call_finished(state, f.CallFinished(call.id, "not_run", not_run(call, why).content, at=fact.at))
    track_server_calls(state.server_calls, fact.content)
    if fact.ending and fact.ending.status == "done":
        state.server_calls.clear()


def _change(state: State, id: str, **changes: Any) -> None:
    state.calls[id] = replace(state.calls[id], **changes)


def _call_started(state: State, fact: f.CallStarted) -> None:
    call = state.calls[fact.id]
    state.open[fact.id], input = fact, call.input if fact.input is None else fact.input
    _change(state, fact.id, status="running", attempt=call.attempt + 1, started=fact.at, input=input)


def _call_held(state: State, fact: f.CallHeld) -> None:
    _change(state, fact.id, status="waiting", reason=fact.reason)
    if fact.reason == "approval":
        asked = state.calls[fact.id].asked + 1
        _change(state, fact.id, input=fact.input, shown=fact.shown, approved=None, asked=asked)


def _progressed(state: State, fact: f.Progressed) -> None:
    state.news[fact.id] = fact.content


def _call_finished(state: State, fact: f.CallFinished) -> None:
    call, start = state.calls[fact.id], state.open.pop(fact.id)
    state.calls[fact.id] = replace(
        call,
        input=call.input if fact.input is None else fact.input,
        status=fact.outcome,
        reason=None,
        content=fact.content,
        whole=fact.whole,
        started=fact.started or call.started,
        ended=fact.ended or fact.at,
    )
    if start and start.background and fact.id not in state.turn:
        state.news[fact.id] = None


def _decided(state: State, fact: f.Decided) -> None:
    call = state.calls[fact.id]
    if fact.result:
        _call_finished(state, fact.result)
    elif fact.decision == "retry":
        _change(state, fact.id, status="new", reason=None)
    else:
        state.calls[fact.id] = approved(call, fact.input)
    if fact.input is not None:
        _queue(state, f"The approver changed the input of call {call.tool_use_id} to: {encode(fact.input).decode()}")


def _thinking_dropped(state: State, fact: f.ThinkingDropped) -> None:
    state.messages = strip_thinking(state.messages, fact.place)


def _compacted(state: State, fact: f.Compacted) -> None:
    state.messages = list(fact.messages)
    state.changes_sent = sum(len(message["content"]) for message in fact.messages if is_tool_change(message))
    state.last = state.last and replace(state.last, usage={})  # Its count of the context no longer holds.
    state.faults.pop("summary", None)
    kept = {block.get("id") for block in blocks_in(fact.messages)}
    state.orphans = {id for id in (*state.open, *state.news) if state.calls[id].tool_use_id not in kept}


def _tools_changed(state: State, fact: f.ToolsChanged) -> None:
    state.withdrawn = state.withdrawn - {fact.name} if fact.available else state.withdrawn | {fact.name}
    if fact.block:
        state.changes.append(fact.block)
    if fact.declare:
        state.tools = [*state.tools, fact.declare]


def _resumed(state: State, fact: f.Resumed) -> None:
    for call in [state.calls[id] for id in state.open]:
        if call.id in fact.rerun or call.reason == "agent":
            _change(state, call.id, status="new", reason=None)
        elif call.status == "running":
            _change(state, call.id, status="waiting", reason="unknown_outcome")
    # An ending that the run never got to act on still stands: only a run that stopped at it is given another go.
    if state.ending and state.stopped and state.stopped.status == state.ending.status != "done":
        state.ending = None
        if state.messages[-1]["role"] == "assistant" and not (state.turn or state.queued or state.paused):
            _queue(state, _UNFINISHED)
    if state.stopped:
        state.faults.clear()
    state.stopped = None


def _stopped(state: State, fact: f.Stopped) -> None:
    state.stopped = Ending(fact.status, fact.reason)


def _nested(state: State, fact: f.Nested) -> None:
    child = state.children.setdefault(fact.id, State())
    billed = len(child.bills)
    if child.at and child.stopped:  # A decision reaches it before it is resumed, and the wait was not its time.
        child.at = fact.fact.at
    apply(child, fact.fact)
    state.bills += child.bills[billed:]
    if state.calls[fact.id].reason == "agent":  # Only a decision reaches a run that is not being driven.
        _change(state, fact.id, status="new", reason=None)


_TRANSITIONS: dict[type, Any] = {
    f.Started: _started,
    f.Said: _said,
    f.Asked: _asked,
    f.Replied: _replied,
    f.CallStarted: _call_started,
    f.CallHeld: _call_held,
    f.Progressed: _progressed,
    f.CallFinished: _call_finished,
    f.Decided: _decided,
    f.ThinkingDropped: _thinking_dropped,
    f.Compacted: _compacted,
    f.ToolsChanged: _tools_changed,
    f.Resumed: _resumed,
    f.Stopped: _stopped,
    f.Nested: _nested,
}
