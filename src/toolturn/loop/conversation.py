"""What people read from a run's state: its messages and its answer."""

from typing import TYPE_CHECKING, Any

from ..tools.call import not_run
from ..wire.content import all_text, strip_thinking
from ..wire.json import JSON
from .facts import CallFinished
from .outbox import draft, with_late_results, without_tool_changes
from .state import State, apply, in_background, pending

if TYPE_CHECKING:
    from ..tools.output import Output


def conversation(state: State) -> list[JSON]:
    """The history, with the message that would be sent next if it is complete."""
    if state.stopped and state.open and not pending(state):
        # It stopped inside these calls, and would go on there. As a history, it does without the rest of them.
        why = "the run reached a limit." if state.stopped.status == "limit" else "the run failed."
        state = state.copy()
        for id in list(state.open):
            result = not_run(state.calls[id], why)
            apply(state, CallFinished(id, result.outcome, result.content, at=state.at))
    complete = all(id not in state.open or in_background(state, id) for id in state.turn)
    content = draft(state) if complete else None
    if not content:
        return list(state.messages)
    return with_late_results(state.messages, content) or [*state.messages, {"role": "user", "content": content}]


def unsent(state: State) -> list[JSON]:
    """As a message, the text for which a run that has ended found no safe point: a server call was under way."""
    ended = state.stopped and not pending(state)
    held = state.queued and (state.paused or state.server_calls)
    return [{"role": "user", "content": state.queued}] if ended and held else []


def as_history(messages: list[JSON]) -> list[JSON]:
    """What any later run takes over, whatever its agent. A journal stores a pointer to this, so it must not change."""
    return edited(messages, without_tool_changes(messages))


def edited(before: list[JSON], after: list[JSON]) -> list[JSON]:
    """`after`, without the thinking that was bound to `before`."""
    changed = (index for index, (old, new) in enumerate(zip(before, after, strict=False)) if old != new)
    return strip_thinking(after, (next(changed, len(after)), 0))


def wholes(state: State) -> dict[str, str]:
    """The full text of each result that was cut, by its call's id."""
    return state.start.wholes | {call.id: call.whole for call in state.calls.values() if call.whole}


def final_text(content: list[JSON]) -> str:
    """The text after the last result of a server tool: what comes before is narration."""
    last = max((index for index, block in enumerate(content) if "tool_use_id" in block), default=-1)
    return all_text(content[last + 1 :])


def answer(state: State, output: "Output[Any] | None") -> Any:
    return output.parse(final_text(state.answer)) if output else all_text(state.answer)
