"""Questions about the blocks of messages, which the rules, the loop and the fake all ask."""

from collections.abc import Iterable, Iterator

from .json import JSON

THINKING = ("thinking", "redacted_thinking")
TOOL_CHANGES = ("tool_addition", "tool_removal")


def text_block(text: str) -> JSON:
    return {"type": "text", "text": text}


def as_blocks(content: str | list[JSON] | None) -> list[JSON]:
    return content if isinstance(content, list) else [text_block(content)] if content else []


def blocks_of(holder: JSON) -> list[JSON]:
    """The content of a message or a result. Either may have none."""
    return as_blocks(holder.get("content"))


def blocks_in(messages: Iterable[JSON]) -> Iterator[JSON]:
    return (block for message in messages for block in blocks_of(message))


def holder_of(block: JSON) -> JSON:
    """What has the `content` inside a block: for a document, its source."""
    return block["source"] if isinstance(block.get("source"), dict) else block


def all_text(blocks: list[JSON]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def is_blank(blocks: list[JSON]) -> bool:
    return all(block["type"] == "text" and not block["text"].strip() for block in blocks)


def is_empty(block: JSON) -> bool:
    if block["type"] == "text":
        return not block["text"]
    return block["type"] == "compaction" and block.get("content") == ""


def is_error(result: JSON) -> bool:
    return result.get("is_error") is True or result.get("status") == "failed"


def is_running(block: JSON) -> bool:
    """Whether this is a result that says that its call goes on in the background."""
    return block.get("type") == "tool_result" and block.get("status") == "running"


def has_background_calls(messages: list[JSON]) -> bool:
    return any(map(is_running, blocks_in(messages)))


def is_direct(call: JSON) -> bool:
    """Whether the model made the call itself, not from code execution."""
    caller = call.get("caller")
    return not isinstance(caller, dict) or caller.get("type") == "direct"


def is_server_call(block: JSON) -> bool:
    return bool(block["type"].endswith("_tool_use"))


def is_server_result(block: JSON) -> bool:
    return bool(block["type"].endswith("_tool_result"))


def open_server_calls(blocks: list[JSON]) -> list[JSON]:
    """Those that have no result among these blocks."""
    answered = {str(block.get("tool_use_id")) for block in blocks}
    return [block for block in blocks if is_server_call(block) and str(block.get("id")) not in answered]


def track_server_calls(unresolved: set[str], blocks: list[JSON]) -> None:
    """Adds the ids of the server calls that these blocks begin, and removes those that they end."""
    for block in blocks:
        if is_server_call(block):
            unresolved.add(block["id"])
        unresolved.discard(block.get("tool_use_id", ""))


def declined(blocks: list[JSON]) -> set[int]:
    """The places of what a model began before it handed over at a `fallback` block. They may not be sent back."""
    handover = max((index for index, block in enumerate(blocks) if block["type"] == "fallback"), default=0)
    unpaired = open_server_calls(blocks[:handover]) if handover else []
    return {
        index
        for index, block in enumerate(blocks[:handover])
        if block["type"] in (*THINKING, "connector_text", "tool_use") or block in unpaired
    }


def strip_thinking(messages: list[JSON], start: tuple[int, int] = (0, 0)) -> list[JSON]:
    """A legal history without the thinking at `start` (message, block) and after. Other messages are shared."""
    stripped = list(messages[: start[0]])
    for index, message in enumerate(messages[start[0] :], start[0]):
        blocks = blocks_of(message)
        kept = [block for n, block in enumerate(blocks) if (index, n) < start or block["type"] not in THINKING]
        if len(kept) == len(blocks):
            stripped.append(message)
        elif not is_blank(kept):
            stripped.append(message | {"content": kept})
    return stripped
