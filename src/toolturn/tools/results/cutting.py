"""A result that is too long keeps its head and tail, around a marker that says what is left out.

`call_id` is given if the model has `read_result`, which the marker then names.
"""

from typing import NamedTuple

from ...wire.json import JSON

GAP = "\n\n"  # Between the texts of several blocks, in the whole text.


class Content(NamedTuple):
    content: str | list[JSON]
    whole: str | None
    """The full text, if `content` holds only its head and tail."""


def cut_text(text: str, chars: int, call_id: str | None) -> Content:
    if len(text) <= chars:
        return Content(text, None)
    head, marker, tail = _plan(len(text), chars, call_id)
    return Content(text[:head] + marker + text[tail:], text)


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


def heading_of(block: JSON) -> str:
    return "".join(f"{key}: {block[key]}\n" for key in ("title", "source", "context") if type(block.get(key)) is str)


def _parts(block: JSON) -> list[JSON]:
    """The block itself, or what it is made of."""
    holder = block["source"] if block["type"] == "document" else block
    parts: list[JSON] = holder.get("content", [holder])
    return parts


def _text_key(part: JSON) -> str | None:
    return None if part["type"] != "text" else "text" if "text" in part else "data"


def cut_blocks(blocks: list[JSON], chars: int, call_id: str | None) -> Content:
    """Cuts the blocks' texts as if they were one. Media stays; a block whose text is all gone goes too."""
    pieces: list[str] = []
    spans: list[tuple[JSON, str, int]] = []
    size = gaps = longest = 0
    for block in blocks:
        heading = heading_of(block)
        longest = max(longest, len(heading))
        for part in _parts(block):
            if key := _text_key(part):
                lead = (GAP if pieces else "") + heading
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
