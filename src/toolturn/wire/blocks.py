"""What the API refuses in one message or block, whatever stands around it.

A block of an unknown type and an unknown field of a block are never a problem: the API may be newer than we are.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .content import THINKING, TOOL_CHANGES, is_empty, is_error, is_server_result
from .json import JSON

CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
MESSAGE_FIELDS = {
    "user": ("role", "content"),
    "assistant": ("role", "content"),
    "system": ("role", "content", "clear_at", "output_config"),
}
SOLITARY = ("tool_reference", "search_result")
"""Inside a result, these stand only beside their own kind."""

_CALL: dict[str, type] = {"id": str, "name": str, "input": dict}
_REQUIRED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"source": str, "title": str, "content": list},
    "thinking": {"thinking": str, "signature": str},
    "redacted_thinking": {"data": str},
    "tool_result": {"tool_use_id": str},
    "tool_reference": {"tool_name": str},
    **dict.fromkeys(("tool_use", *SERVER_CALLS), _CALL),
    **{kind: {"tool": dict} for kind in TOOL_CHANGES},
}
_PLACES = {
    "text": ("user", "assistant", "system", "tool_result"),
    "tool_result": ("user",),
    **dict.fromkeys(("image", "document", "search_result"), ("user", "tool_result")),
    **dict.fromkeys(("tool_reference", "browser_state"), ("tool_result",)),
    **dict.fromkeys(("tool_use", *SERVER_CALLS, *THINKING), ("assistant",)),
    **dict.fromkeys(TOOL_CHANGES, ("system",)),
}
_OPENAIS = ("image_url", "input_audio", "input_file", "input_image", "input_text", "output_text")
_TYPE_NAMES = {str: "string", dict: "dictionary", list: "list", int: "integer", bool: "boolean"}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


@dataclass(frozen=True, slots=True)
class Problem:
    """One reason for which the API would refuse a request."""

    path: str
    """The place, such as `messages.2.content.0`."""
    message: str
    code: str | None = None
    """The API's `error.details.error_code`, where it has one."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def check_fields(value: Any, path: str, required: dict[str, type]) -> list[Problem]:
    """Whether the value is an object that has these fields, of these types."""
    if not isinstance(value, dict):
        return [Problem(path, "Input should be a valid dictionary")]
    return [
        Problem(
            f"{path}.{name}" if path else name,
            f"Input should be a valid {_TYPE_NAMES[kind]}" if name in value else "Field required",
        )
        for name, kind in required.items()
        if type(value.get(name)) is not kind
    ]


def check_envelope(message: Any, path: str) -> list[Problem]:
    """What keeps a message from being read at all."""
    if problems := check_fields(message, path, {"role": str}):
        return problems
    if message["role"] not in MESSAGE_FIELDS:
        return [Problem(f"{path}.role", "Input should be 'user', 'assistant' or 'system'")]
    if "content" not in message:
        return [] if is_setting(message) else [Problem(f"{path}.content", "Field required")]
    if not isinstance(message["content"], str | list):
        return [Problem(f"{path}.content", "Input should be a valid string or list")]
    return []


def is_setting(message: JSON) -> bool:
    """Whether this is a system message that only sets `output_config`. It is no turn, so it may stand anywhere."""
    return message["role"] == "system" and not message.get("content") and bool(message.get("output_config"))


def check_form(block: Any, path: str, place: str) -> list[Problem]:
    """What keeps a block from being read at all. `place` is its message's role, or `tool_result`."""
    if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
        return check_fields(block, path, {"type": str})
    if kind in _OPENAIS:
        return [Problem(path, f"Input tag '{kind}' is another API's; use `text`, `image` or `document`")]
    server = is_server_result(block)
    places = ("assistant",) if server else _PLACES.get(kind)
    if places and place not in places:
        where = "`tool_result` content" if place == "tool_result" else f"`{place}` messages"
        return [Problem(path, f"`{kind}` blocks are not permitted in {where}")]
    return check_fields(block, path, _REQUIRED.get("tool_result" if server else kind, {}))


def may_be_echoed(block: JSON) -> bool:
    """Whether a reply's block can stand in an assistant message. Its fields are its own server's to judge."""
    return not is_empty(block) and "assistant" in _PLACES.get(block["type"], ("assistant",))


def check_block(block: JSON, path: str, place: str) -> Iterator[Problem]:
    """The problems of a block that has passed `check_form`."""
    kind = block["type"]
    if kind == "text":
        if not block["text"]:
            yield Problem(path, "text content blocks must be non-empty")
        if "parsed_output" in block:  # The SDK's own addition, left in by `model_dump()`.
            yield Problem(f"{path}.parsed_output", "Extra inputs are not permitted")
        if place == "user" and block.get("citations"):
            yield Problem(f"{path}.citations", "text with citations is not permitted in `user` messages")
    elif kind == "tool_use":
        if not CALL_ID.fullmatch(block["id"]):
            yield Problem(f"{path}.id", f"String should match pattern '^{CALL_ID.pattern}$'")
        if not block["name"]:
            yield Problem(f"{path}.name", "String should have at least 1 character")
    elif kind == "tool_result":
        yield from _check_result(block, path)
    elif kind == "image" and block["source"].get("type") == "base64":
        yield from check_fields(block["source"], f"{path}.source", {"data": str})
        if block["source"].get("media_type") not in _IMAGE_TYPES:
            yield Problem(f"{path}.source.media_type", f"Input should be one of {', '.join(_IMAGE_TYPES)}")
    elif kind == "compaction" and block.get("content") == "":
        yield Problem(f"{path}.content", "compaction content cannot be empty")
    if kind in THINKING and block.get("cache_control") is not None:
        yield Problem(f"{path}.cache_control", "Extra inputs are not permitted")


def _check_result(result: JSON, path: str) -> Iterator[Problem]:
    if result.get("is_error") is not None:
        yield from check_fields(result, path, {"is_error": bool})
        if result.get("status") is not None:
            yield Problem(path, "`status` and `is_error` cannot be sent together")
    if result.get("status") not in (None, "running", "completed", "failed"):
        yield Problem(f"{path}.status", "Input should be 'running', 'completed' or 'failed'")
    content = result.get("content")
    if not isinstance(content, str | list | None):
        yield Problem(f"{path}.content", "Input should be a valid string or list")
    elif not content and is_error(result):
        yield Problem(path, "content cannot be empty if `is_error` is true")
    elif isinstance(content, list):
        kinds = set()
        for index, block in enumerate(content):
            inner = f"{path}.content.{index}"
            if problems := check_form(block, inner, "tool_result"):
                yield from problems
            else:
                kinds.add(block["type"])
                yield from check_block(block, inner, "tool_result")
        if is_error(result) and kinds - {"text"}:
            yield Problem(path, "all content must be type `text` if `is_error` is true")
        for kind in SOLITARY:
            if kind in kinds and len(kinds) > 1:
                yield Problem(path, f"`{kind}` blocks cannot be mixed with other content")
