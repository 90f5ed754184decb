"""What a tool returned, as `tool_result` content. Whatever the value, the content is legal and within its cap.

History only grows, so this is the one chance to get a result right. Nothing here raises, and the content is never
empty: it is legal for an error too, and a model that is told nothing tends to guess.
"""

from collections.abc import Container
from typing import Any

from ...wire.content import text_block
from ...wire.json import JSON, clean, encode
from .blocks import Blocks, Builder, Document, Image, SearchResult, is_explicit
from .cutting import GAP, Content, cut_blocks, cut_text, heading_of
from .media import Media
from .values import Renderer

__all__ = ["Blocks", "Document", "Image", "SearchResult", "to_content"]


def to_content(
    value: Any,
    *,
    chars: int,
    media: Media,
    call_id: str,
    readable: bool,
    tools: Container[str] | None = None,
    browser: bool = False,
) -> Content:
    """The content for a value, with at most `chars` characters of text.

    `readable` says that the model has `read_result`. `tools` holds the names that a `tool_reference` may give.
    `browser` says that the call was to the browser toolset, whose results alone may carry a `browser_state`.
    """
    if type(value) is not str:
        try:
            value = _render(value, media, tools, browser)
        except Exception as error:  # Out of memory or stack, say. The tool did its work all the same.
            value = f"[the tool succeeded, but its result could not be shown: {type(error).__name__}]"
        if type(value) is list:
            return cut_blocks(value, chars, call_id if readable else None)
    text = clean(value)
    if not text or text.isspace():
        text = f"[only whitespace: {encode(text).decode()}]" if text else "[empty text]"
    return cut_text(text, chars, call_id if readable else None)


def _render(value: Any, media: Media, tools: Container[str] | None, browser: bool) -> str | list[JSON]:
    if value is None:
        return "[no value returned]"
    renderer = Renderer(is_explicit)
    data = renderer.result(value)
    if not renderer.placed and not renderer.attached:
        return data if type(data) is str else encode(data).decode()
    builder = Builder(media, tools, browser)
    blocks: list[JSON] = []
    for item in data if renderer.placed and type(data) is list else [data]:
        blocks += builder.build(encode(item).decode() if type(item) in (dict, list) else item)
    for label, item in renderer.attached.values():
        blocks += [text_block(label), *builder.build(item)]
    if len({block["type"] for block in blocks}) > 1:
        blocks = [_among_others(block) for block in blocks]
    return blocks or "[no content]"


def _among_others(block: JSON) -> JSON:
    """Search results and tool references are legal only among their own kind, so in other company they are text."""
    if block["type"] == "search_result":
        return text_block(heading_of(block) + GAP.join(part["text"] for part in block["content"]))
    if block["type"] == "tool_reference":
        return text_block(f"[tool: {block['tool_name']}]")
    return block
