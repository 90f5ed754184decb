"""`read_result`, with which the model pages and searches a result that was cut. Its own answer is never cut."""

from collections.abc import Iterator
from typing import Any

from ..errors import ToolError
from .context import Context
from .tool import tool

PAGE_CHARS = 20_000
AROUND = 150  # Characters shown on each side of a match.


@tool(read_only=True)
def read_result(ctx: Context[Any], call_id: str, offset: int = 0, query: str = "") -> str:
    """Read more of a tool result that was cut: a page of it, or the places where some text occurs.

    Args:
        call_id: As given in the marker of the cut result.
        offset: The character to start from. A negative one counts from the end.
        query: Plain text to find, in any letter case. Leave it out to read a page.
    """
    text = ctx._whole_result(call_id)
    if text is None:
        raise ToolError("No whole result is kept under that call_id. Use the id in the marker of a cut result.")
    if offset >= len(text):
        raise ToolError(f"The offset is past the end: the result has {len(text)} characters.")
    start = max(offset + len(text), 0) if offset < 0 else offset
    chars = min(ctx._result_chars, PAGE_CHARS)
    answer = _search(text, query, start, chars) if query else _page(text, start, chars)
    return answer[:chars]


def _page(text: str, start: int, chars: int) -> str:
    def header(end: int) -> str:
        return f"[{start} to {end} of {len(text)} characters; {f'next offset {end}' if end < len(text) else 'end'}]\n"

    end = min(start + max(chars - len(header(len(text) - 1)) - 1, 1), len(text))
    return header(end) + text[start:end]


def _search(text: str, query: str, start: int, chars: int) -> str:
    def more(offset: int) -> str:
        return f"[more matches from offset {offset}]"

    room = chars - len(more(len(text)))
    around = min(AROUND, room // 6)
    lines: list[str] = []
    for at in _matches(text, query, start, around):
        line = f"[match at offset {at}] {text[max(at - around, 0) : at + len(query) + around]}"
        if lines and len(line) >= room:
            return "".join(lines) + more(at)
        lines.append(line[: max(room - 1, 0)] + "\n")
        room -= len(lines[-1])
    return "".join(lines) + ("[no more matches]" if lines else f"[no match from offset {start} on]")


def _matches(text: str, query: str, start: int, around: int) -> Iterator[int]:
    """Where the query occurs, but for the places that the previous match's surroundings show."""
    text, query = _fold(text), _fold(query)
    while (at := text.find(query, start)) >= 0:
        yield at
        start = at + max(around, 0) + 1


def _fold(text: str) -> str:
    """Lower case with every offset kept: a dotted capital I alone would become two characters."""
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")
