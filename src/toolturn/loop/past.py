"""What a new run starts from: its prompt, and a history that is legal under the tools the agent has now."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import UsageError
from ..wire.content import strip_thinking, text_block
from ..wire.json import JSON, plain
from ..wire.markers import MAX_MARKERS, lifetimes, surplus
from .background import as_ordinary_calls, has_background_calls
from .conversation import conversation
from .log import wholes
from .outbox import without_tool_changes
from .plan import Plan
from .run import Run
from .state import pending


def content_of(prompt: Any) -> str | list[JSON]:
    if isinstance(prompt, bytes) or prompt is None:
        raise UsageError(f"The prompt must be text or a list of content blocks, not {type(prompt).__name__}.")
    try:
        content = plain(prompt)
    except TypeError as error:
        raise UsageError(f"The prompt must be text or a list of content blocks: {error}.") from None
    blocks = content if isinstance(content, list) else [content]
    blocks = [text_block(block) if isinstance(block, str) else block for block in blocks]
    if any(isinstance(block, dict) and "role" in block for block in blocks):
        raise UsageError("The prompt holds messages. Pass those as history=, and the new content as the prompt.")
    if not all(isinstance(block, dict) and "type" in block for block in blocks):
        raise UsageError("The prompt must be text or a list of content blocks, each a dict with a type.")
    if all(block["type"] == "text" and not str(block.get("text") or "").strip() for block in blocks):
        raise UsageError("The prompt is empty; give it some text.")
    return content if isinstance(content, str) else blocks


def past(plan: Plan, history: Any, prompt: str | list[JSON]) -> JSON:
    """The fields of `Started` that hold the prompt and what came before it."""
    fields: JSON = {"prompt": prompt}
    messages: Any = history or []
    legal = not history
    if isinstance(history, Run):
        state = history._state
        if history.status == "running" or pending(state):
            raise UsageError(f"Run {history.id} is {history.status}, so it is no history yet. Resume it first.")
        messages, legal = conversation(state), not state.server_calls
        fields["wholes"] = wholes(state)
        if state.queued and (state.paused or state.server_calls):  # Said, but there was no safe point for it.
            messages, legal = [*messages, {"role": "user", "content": state.queued}], False
    elif isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise UsageError(f"history must be an earlier Run or a list of messages, not a {type(history).__name__}.")
    if not messages and isinstance(prompt, str):
        return fields
    from ..wire.repair import repair_history

    asked = [{"role": "user", "content": prompt}]
    if legal:
        asked = repair_history(asked)
        fields |= {"prompt": asked[0]["content"], "history": _for_plan(messages, plan)}
        if messages and plan.store and history._log.store == plan.store and fields["history"] == messages:
            fields["parent"] = history.id, history._count
    else:
        mended = repair_history([*messages, *asked])
        fields |= {"history": _for_plan(mended, plan), "holds_prompt": True}
    marked = list(lifetimes(fields["history"] + (asked if legal else [])))
    return fields | {"markers_dropped": surplus(marked, MAX_MARKERS - len(plan.prefix.markers))}


def _for_plan(messages: list[JSON], plan: Plan) -> list[JSON]:
    fitted = _for_tools(messages, plan.prefix.tools)
    if has_background_calls(fitted):
        names = {each.get("name") for each in plan.prefix.tools}
        fitted = as_ordinary_calls(fitted, names if plan.prefix.traits.async_tools else set())
    # Thinking is bound to all that came before it.
    changed = (index for index, (old, new) in enumerate(zip(messages, fitted, strict=False)) if old != new)
    return strip_thinking(fitted, (next(changed, len(fitted)), 0))


def _for_tools(messages: list[JSON], definitions: list[JSON]) -> list[JSON]:
    """The API refuses a reference to a tool that is not declared, so such a search result becomes text."""
    names = {definition.get("name") for definition in definitions}

    def fitted(block: JSON) -> JSON:
        content = block.get("content")
        if block["type"] == "tool_result" and isinstance(content, list):
            found = [part["tool_name"] for part in content if part["type"] == "tool_reference"]
            if not names.issuperset(found):
                return block | {"content": f"Found: {', '.join(found)}. Some of these are no longer available."}
        elif block["type"] == "tool_search_tool_result" and isinstance(content, dict) and "tool_references" in content:
            still = [reference for reference in content["tool_references"] if reference["tool_name"] in names]
            return block | {"content": content | {"tool_references": still}}
        return block

    return [
        message | {"content": list(map(fitted, message["content"]))}
        if type(message.get("content")) is list
        else message
        for message in without_tool_changes(messages)
    ]
