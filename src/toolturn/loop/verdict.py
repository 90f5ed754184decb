"""What a whole reply means: one table decides by its stop reason, and the decision is one fact. No I/O.

Only `tool_use` lets calls run. Whatever enters the history is legal, and every recovery is bounded by `PATIENCE`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import ToolError
from ..logger import logger
from ..wire.blocks import CALL_ID, ILLEGAL_IN_ID, may_be_echoed
from ..wire.content import THINKING, declined, is_server_call, open_server_calls
from ..wire.json import JSON
from ..wire.stream import Reply
from . import choice
from .conversation import final_text
from .facts import Ending, Replied
from .state import State, has_results, with_resumed

if TYPE_CHECKING:
    from ..tools.output import Output

# How many faults of a kind are put up with in a row, and how the run ends at the next.
PATIENCE: dict[str, tuple[int, Ending]] = {
    "empty": (2, Ending("failed", "empty_reply")),
    "tool_choice": (2, Ending("failed", "tool_choice")),
    "output": (2, Ending("failed", "invalid_output")),
    "stray_calls": (2, Ending("failed", "stop_reason")),
    "schema": (2, Ending("failed", "schema_enforcement_failed")),
    "server_timeout": (2, Ending("failed", "server_timeout")),
    "more_tokens": (2, Ending("limit", "max_tokens")),
    "cut_call": (2, Ending("limit", "max_tokens")),
    "pause": (20, Ending("limit", "pause_turn")),
}

_CUT = "the reply was cut off at max_tokens. Make smaller calls, or fewer at once."


def call_id(tool_use_id: str, earlier: Collection[str], siblings: Collection[str]) -> str:
    """An id that is legal and the run's own. The API promises that only within one reply, and other servers never."""
    id = stem = ILLEGAL_IN_ID.sub("_", tool_use_id) or "toolu"
    count = len(earlier) + len(siblings)
    while id in earlier or id in siblings:
        count += 1
        id = f"{stem}_{count}"
    return id


def billed_model(asked: str, message: JSON) -> str:
    """A cloud's name for a model says more about its price than the name in the reply."""
    return asked if "anthropic." in asked or "model" not in message else str(message["model"])


@dataclass(slots=True)
class _Case:
    """A reply while it is judged."""

    state: State
    message: JSON
    output: "Output[Any] | None"
    more_tokens: int | None
    content: list[JSON] = field(default_factory=list)
    calls: dict[str, JSON] = field(default_factory=dict)
    barred: dict[str, str] = field(default_factory=dict)
    facts: JSON = field(default_factory=dict)

    def fault(self, kind: str, **facts: Any) -> None:
        patience, ending = PATIENCE[kind]
        self.facts.update(facts, fault=kind, ending=ending if self.state.faults.get(kind, 0) >= patience else None)

    def void(self) -> None:
        self.content, self.calls, self.barred = [], {}, {}

    def bar_all(self, why: str) -> None:
        self.barred = dict.fromkeys(self.calls, why)

    def meets_choice(self) -> bool:
        """Only a call that can run counts."""
        declared = [str(tool.get("name") or tool.get("type")).split("_toolset_")[0] for tool in self.state.tools]
        names = [call.get("toolset_name") or call["name"] for id, call in self.calls.items() if id not in self.barred]
        served = [block["name"] for block in self.content if is_server_call(block)]
        return choice.met(self.state.start.tool_choice or {}, [name for name in names if name in declared] + served)

    def drop(self, blocks: list[JSON]) -> None:
        self.content = [block for block in self.content if not any(block is other for other in blocks)]


def judge(state: State, reply: Reply, model: str, output: "Output[Any] | None", more_tokens: int | None) -> Replied:
    """`more_tokens`: the `max_tokens` to ask again with if a call was cut off, where that is allowed."""
    message = reply.message
    case = _Case(state, message, output, more_tokens)
    _tidy(case, reply)
    STOP_REASONS.get(message["stop_reason"], _unknown)(case)
    if not case.facts.get("token"):  # A token is bound to every complete block, thinking included.
        _trim(case)
    container = message.get("container")
    return Replied(
        billed_model(model, message),
        message["usage"],
        message["stop_reason"],
        case.content,
        list(case.calls),
        case.barred,
        forced=state.forcing and case.meets_choice(),
        container=container.get("id") if isinstance(container, dict) else None,
        **case.facts,
    )


def _tidy(case: _Case, reply: Reply) -> None:
    """Keep what may be echoed, and give each call an id of its own."""
    state, void = case.state, declined(reply.content)
    seen: dict[str, list[JSON]] = {}
    # The API's ids that a result could be taken to answer: those of calls whose results are still to come.
    in_use = {state.calls[id].tool_use_id for id in (*state.open, *state.news)}
    for index, block in enumerate(reply.content):
        if index in void or not may_be_echoed(block):
            continue
        if block["type"] == "tool_use":
            if block in seen.setdefault(block["id"], []):  # One call, sent twice.
                continue
            seen[block["id"]].append(block)
            id = call_id(block["id"], state.calls, case.calls)
            if block["id"] in in_use or not CALL_ID.fullmatch(block["id"]):
                block = block | {"id": id}
            block = block if block["name"] else block | {"name": "unnamed"}
            in_use.add(block["id"])
            case.calls[id] = block
            if index in reply.invalid:
                case.barred[id] = f"its input is not valid JSON: {reply.invalid[index]}. Make the call again."
        case.content.append(block)


def _trim(case: _Case) -> None:
    content = case.content
    while content and content[-1]["type"] in THINKING:
        content.pop()
    if _says_nothing(content):
        case.void()


def _says_nothing(content: list[JSON]) -> bool:
    return all(b["type"] in (*THINKING, "fallback") or (b["type"] == "text" and b["text"].isspace()) for b in content)


def _tool_use(case: _Case) -> None:
    if not case.calls:
        if open_server_calls(case.content):
            _pause(case)
        else:
            case.fault("empty", note="Your reply stopped for a tool call but held none. Make the call, or answer.")
        return
    state, allowed = case.state, 0
    for id, block in case.calls.items():
        if why := choice.bars(state.start.tool_choice, state.forcing, block["name"], allowed):
            case.barred[id] = why
        else:
            allowed += 1
    if state.forcing and not allowed:
        _unmet_choice(case)
    elif not allowed or (state.forcing and not case.meets_choice()):
        case.fault("tool_choice")


def _answer(case: _Case) -> None:
    state = case.state
    if case.calls:
        case.bar_all(f"the reply ended with stop reason {case.message['stop_reason']}. Make the call again.")
        case.fault("stray_calls")
    elif open_server_calls(case.content):
        _pause(case)
    elif state.forcing and not case.meets_choice():
        _unmet_choice(case)
    elif _says_nothing(case.content) and not (state.open or has_results(state)):
        case.fault("empty", note="Your reply was empty. Please continue.")
    else:
        case.facts["ending"] = Ending("done")
        if case.output and not (state.open or has_results(state)):
            try:
                case.output.parse(final_text(with_resumed(state, case.content)))
            except ToolError as correction:
                case.fault("output", note=str(correction))
            except Exception as error:
                logger.exception("A validator of the output type raised")
                case.fault("output", note=f"Checking your answer failed with {type(error).__name__}. Answer again.")


def _unmet_choice(case: _Case) -> None:
    if not case.state.server_calls:  # Else it holds a server call's result, which must stay.
        case.void()
    case.fault("tool_choice", note=choice.in_words(case.state.start.tool_choice or {}))


def _pause(case: _Case) -> None:
    case.bar_all("the reply was paused before it ended. Make the call again.")
    token = _token(case)
    case.fault("pause", paused=bool(token) or not (case.calls or _says_nothing(case.content)), token=token)


def _token(case: _Case) -> str | None:
    resumption = (case.message.get("stop_details") or {}).get("resumption") or {}
    return None if case.calls else resumption.get("token")


def _server_timeout(case: _Case) -> None:
    if _token(case):
        _pause(case)
    else:
        case.void()
        case.fault("server_timeout")


def _max_tokens(case: _Case) -> None:
    cut_server_calls = open_server_calls(case.content)
    if _token(case):
        _pause(case)
    elif not (case.calls or cut_server_calls):
        case.facts["ending"] = Ending("limit", "max_tokens")
    elif case.more_tokens:
        case.void()
        case.fault("more_tokens", max_tokens=case.more_tokens)
    else:
        case.drop(cut_server_calls)
        case.bar_all(_CUT)
        case.fault("cut_call", note=None if case.calls else f"Your call was not run: {_CUT}")


def _window_full(case: _Case) -> None:
    case.drop(open_server_calls(case.content))
    case.bar_all("the reply was cut off, as the context window is full.")
    case.facts["ending"] = Ending("limit", "model_context_window_exceeded")


def _refusal(case: _Case) -> None:
    case.void()
    case.facts["ending"] = Ending("refused", (case.message.get("stop_details") or {}).get("category") or "refusal")


def _schema_failed(case: _Case) -> None:
    case.void()
    case.fault("schema")


def _unknown(case: _Case) -> None:
    case.void()
    case.facts["ending"] = Ending("failed", f"unknown stop reason {case.message['stop_reason']:.100}")


STOP_REASONS: dict[str, Callable[[_Case], None]] = {
    "tool_use": _tool_use,
    "end_turn": _answer,
    "stop_sequence": _answer,
    "pause_turn": _pause,
    "compaction": _pause,
    "server_timeout": _server_timeout,
    "max_tokens": _max_tokens,
    "model_context_window_exceeded": _window_full,
    "refusal": _refusal,
    "schema_enforcement_failed": _schema_failed,
}
