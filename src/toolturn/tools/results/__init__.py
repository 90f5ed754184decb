"""What a tool returned, as `tool_result` content. Whatever the value, the content is legal and within its cap.

History only grows, so this is the one chance to get a result right. Nothing here raises, and the content is never
empty: it is legal for an error too, and a model that is told nothing tends to guess.
"""

from collections.abc import Container
from typing import Any, NamedTuple

from ...wire.content import text_block
from ...wire.json import JSON, clean, encode
from .blocks import Blocks, Builder, Document, Image, SearchResult, is_explicit
from .media import Media
from .values import Renderer

__all__ = ["Blocks", "Content", "Document", "Image", "SearchResult", "to_content"]

_GAP = "\n\n"  # Between the texts of several blocks, in the whole text.


class Content(NamedTuple):
    content: str | list[JSON] | None
    whole: str | None
    """The full text, if `content` holds only its head and tail."""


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
            return _cut_blocks(value, chars, call_id if readable else None)
    text = clean(value)
    if not text or text.isspace():
        text = f"[only whitespace: {encode(text).decode()}]" if text else "[empty text]"
    if len(text) <= chars:
        return Content(text, None)
    head, marker, tail = _plan(len(text), chars, call_id if readable else None)
    return Content(text[:head] + marker + text[tail:], text)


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
        return text_block(_heading(block) + _GAP.join(part["text"] for part in block["content"]))
    if block["type"] == "tool_reference":
        return text_block(f"[tool: {block['tool_name']}]")
    return block


def _plan(size: int, chars: int, call_id: str | None) -> tuple[int, str, int]:
    """Where the head ends, the marker, and where the tail starts, so that the three fit within `chars`."""

    def marker(head: int, tail: int) -> str:
        how = f' Call read_result with call_id "{call_id}" and an offset or a query to see more.' if call_id else ""
        return f"\n[Result cut: {size} characters in all; those from offset {head} to {tail} are left out.{how}]\n"

    room = chars - len(marker(size, size))
    if room >= chars // 4:
        head, tail = room - room // 3, size - room // 3
        return head, marker(head, tail), tail
    brief = f"[cut from {size} characters]"
    if call_id and len(named := f"[cut from {size} characters; read_result {call_id}]") <= chars:
        brief = named
    room = max(chars - len(brief), 0)
    return room - room // 3, brief[: max(chars, 1)], size - room // 3


def _heading(block: JSON) -> str:
    return "".join(f"{key}: {block[key]}\n" for key in ("title", "source", "context") if type(block.get(key)) is str)


def _parts(block: JSON) -> list[JSON]:
    """The block itself, or what it is made of."""
    holder = block["source"] if block["type"] == "document" else block
    parts: list[JSON] = holder.get("content", [holder])
    return parts


def _text_key(part: JSON) -> str | None:
    return None if part["type"] != "text" else "text" if "text" in part else "data"


def _cut_blocks(blocks: list[JSON], chars: int, call_id: str | None) -> Content:
    """Cuts the blocks' texts as if they were one. Media stays; a block whose text is all gone goes too."""
    pieces: list[str] = []
    spans: list[tuple[JSON, str, int]] = []
    size = gaps = longest = 0
    for block in blocks:
        heading = _heading(block)
        longest = max(longest, len(heading))
        for part in _parts(block):
            if key := _text_key(part):
                lead = (_GAP if pieces else "") + heading
                gaps += len(lead) - len(heading)
                spans.append((part, key, size + len(lead)))
                pieces += lead, part[key]
                size += len(lead) + len(part[key])
                heading = ""
    if size - gaps <= chars:
        return Content(blocks, None)
    # Up to two blocks keep a heading that lies in the part left out.
    head, marker, tail = _plan(size, chars - min(2 * longest, chars // 2), call_id)
    for part, key, start in spans:
        text = part[key]
        if start + len(text) > head:
            part[key] = text[: max(head - start, 0)] + marker + text[max(tail - start, 0) :]
            marker = ""
    return Content([block for block in blocks if _prune(block)], "".join(pieces))


def _prune(block: JSON) -> bool:
    """Drops the block's blank parts, and says whether any part is left."""
    parts = _parts(block)
    parts[:] = [part for part in parts if not (key := _text_key(part)) or part[key].strip()]
    return bool(parts)
