"""What a new run starts from: its prompt, and the history before it."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import UsageError
from ..wire.content import text_block
from ..wire.json import JSON, plain
from ..wire.markers import MAX_MARKERS, lifetimes, surplus
from .conversation import as_history, conversation, unsent, wholes
from .fitting import fitted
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
        if said := unsent(state):
            messages, legal = messages + said, False
    elif isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise UsageError(f"history must be an earlier Run or a list of messages, not a {type(history).__name__}.")
    if not messages and isinstance(prompt, str):
        return fields
    from ..wire.repair import repair_history

    asked = [{"role": "user", "content": prompt}]
    if legal:
        asked, messages = repair_history(asked), as_history(messages)
        fields |= {"prompt": asked[0]["content"], "history": fitted(messages, plan)}
        if messages and plan.store and history._log.store == plan.store and fields["history"] == messages:
            fields["parent"] = history.id, history._count
    else:
        mended = repair_history([*messages, *asked])
        fields |= {"history": fitted(as_history(mended), plan), "holds_prompt": True}
    marked = list(lifetimes(fields["history"] + (asked if legal else [])))
    return fields | {"markers_dropped": surplus(marked, MAX_MARKERS - len(plan.prefix.markers))}
