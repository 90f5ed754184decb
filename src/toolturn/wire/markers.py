"""`cache_control` markers. The API takes four, and none that lasts an hour after one that lasts five minutes."""

from collections.abc import Iterator
from typing import Any

from .blocks import Problem
from .content import THINKING, holder_of
from .json import JSON, without

MAX_MARKERS = 4
MARKER = {"type": "ephemeral"}


def lifetimes(items: Any) -> Iterator[str]:
    """That of each marker in these tools, blocks or messages."""
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict):
            yield from lifetimes(holder_of(item).get("content"))
            if marker := item.get("cache_control"):
                yield marker.get("ttl", "5m")


def surplus(marked: list[str], room: int) -> int:
    """How many of the oldest markers must go. A later one covers all that an earlier one does."""
    last_long = max((n for n, ttl in enumerate(marked) if ttl == "1h"), default=0)
    return max([0, len(marked) - room, *(n + 1 for n, ttl in enumerate(marked[:last_long]) if ttl != "1h")])


def without_markers(items: list[JSON], count: int) -> list[JSON]:
    """A copy of these messages or blocks that lacks their first `count` markers."""
    copied = []
    for item in items:
        if count and (inner := len(list(lifetimes(holder_of(item).get("content"))))):
            holder = holder_of(item) | {"content": without_markers(holder_of(item)["content"], count)}
            item = holder if holder_of(item) is item else item | {"source": holder}
            count = max(0, count - inner)
        if count and item.get("cache_control"):
            item, count = without(item, "cache_control"), count - 1
        copied.append(item)
    return copied


def with_marker(blocks: list[JSON], marker: JSON = MARKER) -> list[JSON]:
    """A copy of these blocks or tools in which the last that can have a marker has one."""
    for index, block in reversed(list(enumerate(blocks))):
        if not block.get("defer_loading") and block.get("type") not in (*THINKING, "fallback"):
            own = {"cache_control": block.get("cache_control") or marker}
            return [*blocks[:index], block | own, *blocks[index + 1 :]]
    return blocks


def check_markers(holders: list[tuple[str, JSON]]) -> Iterator[Problem]:
    """The problems of these tools, blocks or request, given with their paths in prefix order."""
    marked = [
        (f"{path}.cache_control".lstrip("."), holder["cache_control"])
        for path, holder in holders
        if holder.get("cache_control") is not None
    ]
    short_seen = False
    for path, marker in marked:
        if not _is_marker(marker):
            yield Problem(path, "Input should be {type: 'ephemeral'}, with an optional ttl of '5m' or '1h'")
        elif marker.get("ttl") != "1h":
            short_seen = True
        elif short_seen:
            message = "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block"
            yield Problem(f"{path}.ttl", message)
    if len(marked) > MAX_MARKERS:
        message = f"A maximum of {MAX_MARKERS} blocks with cache_control may be provided. Found {len(marked)}."
        yield Problem(marked[MAX_MARKERS][0], message)


def mend_markers(blocks: list[JSON]) -> None:
    """Keeps, in place, the last four that are in order."""
    kept, long_follows = 0, False
    for block in reversed(blocks):
        if (marker := block.get("cache_control")) is None:
            continue
        if kept == MAX_MARKERS or not _is_marker(marker) or (long_follows and marker.get("ttl") != "1h"):
            del block["cache_control"]
        else:
            kept, long_follows = kept + 1, marker.get("ttl") == "1h"


def _is_marker(marker: Any) -> bool:
    return isinstance(marker, dict) and marker.get("type") == "ephemeral" and marker.get("ttl", "5m") in ("5m", "1h")
