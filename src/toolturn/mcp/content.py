"""Results from MCP's form to the API's, and back. What cannot be carried over leaves a note in its place."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ..errors import ToolError
from ..tools.results import Blocks, Document
from ..wire.content import as_blocks, text_block
from ..wire.json import JSON, decode, encode

_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp", "image/tiff")


def from_mcp(result: JSON) -> str | Blocks | None:
    """What the tool returns for a server's result. It raises `ToolError` for an error."""
    content = result.get("content") or []
    parts = [part for block in (content if isinstance(content, list) else [content]) for part in _parts(block)]
    structured = result.get("structuredContent")
    if structured is not None and not (parts and _repeats(structured, content, parts)):
        parts.append(_json(structured))
    if result.get("isError"):
        raise ToolError("\n".join(map(_as_text, parts)))
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts) if parts else None
    return Blocks(parts)


def _parts(block: Any) -> list[Any]:
    match block:
        case {"type": "text", "text": str(text)} | str(text):
            return [text]
        case {"type": "image", "data": str(data)}:
            return [_image(data)]
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            return [Document(text, title=uri) if text.strip() else f"[the resource {uri} is empty]"]
        case {"type": "resource", "resource": {"uri": str(uri), "blob": str(data)} as resource}:
            if resource.get("mimeType") in _IMAGES:
                return [f"[the resource {uri}]", _image(data)]
            with contextlib.suppress(ValueError):
                return [Document(base64.b64decode(data), title=uri)]
            return [f"[the resource {uri} left out: its data is not base64]"]
        case {"type": "resource_link", "uri": str()}:
            keys = ("uri", "name", "title", "description", "mimeType", "size")
            return [f"[link to a resource: {_json({key: block[key] for key in keys if block.get(key) is not None})}]"]
        case {"type": "audio"}:
            return [f"[audio ({block.get('mimeType')}) left out: Claude does not take audio]"]
    return [_json(block)]


def _image(data: str) -> JSON:
    return {"type": "image", "source": {"type": "base64", "data": data}}


def _as_text(part: Any) -> str:
    if isinstance(part, Document) and isinstance(part.data, str):
        return f"{part.title}:\n{part.data}"
    return part if isinstance(part, str) else "[attachment left out: an error holds only text]"


def _json(value: Any) -> str:
    return encode(value).decode()


def _repeats(structured: Any, content: Any, parts: list[Any]) -> bool:
    """Whether the content has every value of the structured form. Most servers send both, but some only a summary."""
    parsed = []
    for part in parts:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            parsed.append(decode(getattr(part, "data", part)))  # A text, or that of a document.
    whole = parsed[0] if len(parsed) == 1 else parsed
    if parsed and structured in (whole, {"result": whole}):  # The usual case, and much quicker.
        return True
    return _values(structured) <= _values([content, *parsed])


def _values(value: Any) -> set[Any]:
    nodes = [value]
    for node in nodes:
        if isinstance(node, dict | list):
            nodes += (node.values() if isinstance(node, dict) else node) or [type(node)]  # Emptiness counts.
    # A bool is wrapped, or True would pass for 1.
    return {(node,) if type(node) is bool else node for node in nodes if not isinstance(node, dict | list)}


def to_mcp(result: JSON) -> JSON:
    """A server's result for a `tool_result` block."""
    return {"content": list(_blocks(result["content"])), "isError": result.get("is_error", False)}


def _blocks(content: str | list[JSON]) -> Iterator[JSON]:
    for block in as_blocks(content):
        match block:
            case {"type": "text", "text": text}:
                yield text_block(text)
            case {"type": "image", "source": {"type": "base64", "data": data, "media_type": kind}}:
                yield {"type": "image", "data": data, "mimeType": kind}
            case {"type": "document", "source": {"type": form, "data": data, "media_type": kind}}:
                if context := block.get("context"):
                    yield from _blocks(context)
                uri = f"document:{quote(block.get('title', 'untitled'))}"
                key = "text" if form == "text" else "blob"
                yield {"type": "resource", "resource": {"uri": uri, "mimeType": kind, key: data}}
            case {"type": "document", "source": {"type": "content", "content": parts}}:
                yield from _blocks(parts)
            case {"type": "search_result", "title": title, "source": source, "content": parts}:
                yield from _blocks("\n".join([f"title: {title}", f"source: {source}", *(p["text"] for p in parts)]))
            case _:
                yield from _blocks(_json(block))
