"""Fits a legal history to the agent that takes it over: to its model, its tools and its output type."""

from collections.abc import Collection

from ..wire.content import blocks_of, has_background_calls, is_running
from ..wire.json import JSON, without
from .background import with_server_calls
from .conversation import edited
from .outbox import quoted, summary_block
from .plan import Plan


def fitted(history: list[JSON], plan: Plan) -> list[JSON]:
    names, traits = {tool.get("name") for tool in plan.prefix.tools}, plan.prefix.traits
    may_cite = not (plan.output and plan.output.format)  # The API refuses citations beside a format.
    messages = [_fit(message, names, may_cite) for message in _fit_summary(history, traits.compaction)]
    if has_background_calls(messages):
        messages = _as_ordinary_calls(messages, names if traits.async_tools else ())
    return edited(history, messages)


def _fit_summary(messages: list[JSON], compaction: bool) -> list[JSON]:
    """A signed summary cannot be edited, so it becomes text if it would be refused or would change the tools."""
    match messages:
        case [{"content": [{"type": "compaction", "signature": str(), "content": str(text)} as block, *rest]}, *later]:
            if block.get("tool_changes") or not compaction:
                opening = {"role": "user", "content": [summary_block(text)]}
                return [opening, *([messages[0] | {"content": rest}] if rest else []), *later]
    return messages


def _fit(part: JSON, names: Collection[str | None], may_cite: bool) -> JSON:
    """A message or a block. The API refuses a reference to a tool that is not declared."""
    kind, content = part.get("type"), part.get("content")
    if kind in ("document", "search_result"):
        return part if may_cite else without(part, "citations")
    if kind == "tool_search_tool_result" and isinstance(content, dict) and "tool_references" in content:
        still = [reference for reference in content["tool_references"] if reference["tool_name"] in names]
        return part | {"content": content | {"tool_references": still}}
    if kind not in (None, "tool_result") or not isinstance(content, list):
        return part
    found = [block["tool_name"] for block in content if block["type"] == "tool_reference"]
    if any(name not in names for name in found):
        return part | {"content": f"Found: {', '.join(found)}. Some of these are no longer available."}
    return part | {"content": [_fit(block, names, may_cite) for block in content]}


def _as_ordinary_calls(messages: list[JSON], kept: Collection[str | None]) -> list[JSON]:
    """Unless its tool is in `kept`, a background call ends at its first result, and the later ones become text."""
    names: dict[str, str] = {}
    ended: set[str] = set()
    late: list[JSON] = []
    mended = []
    for message, in_server_call in with_server_calls(messages):
        blocks = []
        for block in blocks_of(message):
            if block["type"] == "tool_use":
                names[block["id"]] = block["name"]
                ended.discard(block["id"])
            elif block["type"] == "tool_result" and block["tool_use_id"] in ended:
                late += quoted(block)
                continue
            elif is_running(block) and names[block["tool_use_id"]] not in kept:
                ended.add(block["tool_use_id"])
                block = without(block, "status")
            blocks.append(block)
        if message["role"] == "user" and not in_server_call:  # Else the API takes no text.
            blocks, late = blocks + late, []
        mended.append(message if blocks == blocks_of(message) else message | {"content": blocks})
    return [*mended, {"role": "user", "content": late}] if late else mended
