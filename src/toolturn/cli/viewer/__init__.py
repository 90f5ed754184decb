"""A run as one page. Every value is escaped as it enters the template, and the page may load and run nothing."""

import contextlib
from datetime import datetime
from decimal import Decimal
from functools import cache
from itertools import groupby
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from ...loop.run import Run
from ...wire.content import as_blocks
from ...wire.json import JSON
from ..terminal import exact, line, safe
from .story import Bar, Clock, Story, duration

_OPAQUE = ("signature", "encrypted_content", "encrypted_index", "tool_use_id", "cache_control")


def render(run: Run[Any]) -> str:
    story = Story(run._facts, run._state, Clock(run._facts))
    return _template().render(run=run, story=story, began=datetime.fromtimestamp(story.start.at).astimezone())


@cache
def _template() -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else safe(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(exact=exact, line=line, duration=duration, count="{:,}".format, dollars=_dollars, brief=_brief)
    pages.filters.update(blocks=as_blocks, place=_place, joined=_joined, indented=_indented, legible=_legible)
    return pages.get_template("page.html")


def _dollars(cost: Decimal | None) -> str:
    if cost is None:
        return "cost unknown"
    return "< $0.0001" if 0 < cost < 0.0001 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def _place(bar: Bar, start: float, end: float) -> str:
    scale = 100 / max(end - start, 1e-6)
    return f"left:{max(0, bar.start - start) * scale:.2f}%;width:{max(0, bar.end - bar.start) * scale:.2f}%"


def _joined(content: str | list[JSON]) -> list[JSON]:
    """The blocks, with each run of text as one: a reply is split at every citation."""
    blocks: list[JSON] = []
    for is_text, group in groupby(as_blocks(content), lambda block: block.get("type") == "text"):
        parts = list(group)
        cited = [citation for part in parts for citation in part.get("citations") or ()] if is_text else []
        blocks += (
            [{"type": "text", "text": "".join(p["text"] for p in parts), "citations": cited}] if is_text else parts
        )
    return blocks


def _indented(text: str) -> str:
    """JSON is laid out, with each token as it was."""
    if text.startswith(("{", "[")) and 80 < len(text) < 20_000:
        with contextlib.suppress(ValueError, RecursionError):
            return laid if len(laid := msgspec.json.format(text)) < 4 * len(text) else text
    return text


def _legible(value: Any, depth: int = 50) -> Any:
    """A block of the API without the parts that only the API can read."""
    if not depth:
        return "…"
    if isinstance(value, list):
        return [_legible(inner, depth - 1) for inner in value]
    if not isinstance(value, dict):
        return value
    hidden = (*_OPAQUE, "data") if value.get("type") in ("base64", "redacted_thinking") else _OPAQUE
    return {key: _legible(inner, depth - 1) for key, inner in value.items() if key not in hidden and inner is not None}


def _brief(value: Any) -> str:
    """An input or some content, in one line."""
    if isinstance(value, dict):
        return line(", ".join(f"{key}: {msgspec.json.encode(inner).decode()}" for key, inner in value.items()), 120)
    return line(" ".join(block.get("text") or f"[{block.get('type')}]" for block in as_blocks(value)), 120)
