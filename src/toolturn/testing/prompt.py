"""A request as the model reads it: one row of blocks, in which two spellings of the same content are equal."""

from collections.abc import Iterator

from ..wire.content import as_blocks, blocks_of, is_direct
from ..wire.json import JSON


def conversation(body: JSON) -> Iterator[tuple[str, str, JSON]]:
    """The path, role and block of all that follows the tools: the system prompt, then the messages."""
    for block in as_blocks(body.get("system")):
        yield "system", "", block
    from_code = set()
    for i, message in enumerate(body["messages"]):
        for j, block in enumerate(blocks_of(message)):
            if not is_direct(block):
                from_code.add(block.get("id"))
            elif block.get("type") == "tool_result" and block.get("tool_use_id") in from_code:
                block = block | {"content": None}  # It goes to the code, and the model does not read it.
            yield f"messages.{i}.content.{j}", message["role"], block


def loaded_tools(body: JSON) -> list[JSON]:
    """Deferred tools stay out of the prompt."""
    return [tool for tool in body.get("tools") or () if not tool.get("defer_loading")]


def bare(block: JSON) -> JSON:
    """The block without what the model does not see: cache markers and fields that are null."""
    seen = {name: value for name, value in block.items() if value is not None and name != "cache_control"}
    if block.get("type") == "tool_result":
        seen["content"] = [bare(part) for part in blocks_of(block)]
    return seen
