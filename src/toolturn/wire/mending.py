"""Mends one message by itself, for `repair`. What could only be mended by guessing is refused with its place."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn
from zlib import crc32

from ..errors import UsageError
from .blocks import (
    CALL_ID,
    ILLEGAL_IN_ID,
    MESSAGE_FIELDS,
    SOLITARY,
    Problem,
    check_block,
    check_envelope,
    check_form,
    is_setting,
)
from .content import THINKING, blocks_of, declined, is_blank, is_empty, is_error, text_block
from .json import JSON, encode


@dataclass(slots=True)
class Draft:
    """A message being mended."""

    role: str
    blocks: list[JSON]
    path: str
    source: JSON = field(default_factory=dict)

    def finish(self) -> JSON:
        if self.source and self.blocks == blocks_of(self.source):
            return self.source
        return self.source | {"role": self.role, "content": self.blocks}


def refuse(problem: Problem) -> NoReturn:
    raise UsageError(f"The history cannot be mended without guessing; correct or remove this part. {problem}")


def refuse_any(problems: Iterable[Problem]) -> None:
    for problem in problems:
        refuse(problem)


def mend_message(message: Any, path: str) -> Iterator[Draft]:
    """The message with each block mended. Results inside an assistant message split it."""
    if isinstance(message, dict):
        if message.get("tool_calls") or message.get("function_call") or message.get("role") == "tool":
            refuse(Problem(path, "this is another API's format; use `tool_use` and `tool_result` blocks"))
        if isinstance(message.get("content"), dict):
            message["content"] = [message["content"]]
        elif message.get("content", "") is None:
            message["content"] = []
    refuse_any(check_envelope(message, path))
    role = message["role"]
    source = {name: value for name, value in message.items() if name in MESSAGE_FIELDS[role]}
    placed = []
    for index, block in enumerate(blocks_of(source)):
        misplaced = role == "assistant" and isinstance(block, dict) and block.get("type") == "tool_result"
        place = "user" if misplaced else role
        placed += [(place, mended) for mended in _mend_block(block, f"{path}.content.{index}", place)]
    void = declined([block for _, block in placed])
    placed = [pair for index, pair in enumerate(placed) if index not in void]
    if is_blank([block for _, block in placed]):
        if role == "user" or is_setting(source):  # An empty user message still marks where results belong.
            yield Draft(role, [], path, source)
        return
    for place, group in groupby(placed, key=lambda pair: pair[0]):
        if not is_blank(blocks := [block for _, block in group]):
            yield Draft(place, blocks, path, source if place == role else {})


def _mend_block(block: Any, path: str, place: str) -> list[JSON]:
    block = text_block(block) if isinstance(block, str) else block
    if isinstance(block, dict) and block.get("type") == "thinking" and block.get("signature") is None:
        block = text_block(block.get("thinking") or "")  # Only Claude's own thinking can be sent as thinking.
    refuse_any(check_form(block, path, place))
    kind, spilled = block["type"], []
    if is_empty(block):
        return []
    if kind == "text":
        block.pop("parsed_output", None)
    if kind == "text" and place == "user" and block.get("citations"):
        del block["citations"]
    elif kind in THINKING and block.get("cache_control") is not None:
        del block["cache_control"]
    elif kind == "tool_use":
        block["id"] = _legal_id(block["id"])
    elif kind == "tool_result":
        spilled = _mend_result(block, path)
    refuse_any(check_block(block, path, place))
    return [block, *spilled]


def _legal_id(id: str) -> str:
    return id if CALL_ID.fullmatch(id) else f"{ILLEGAL_IN_ID.sub('_', id)}_{crc32(id.encode()):08x}"


def _mend_result(result: JSON, path: str) -> list[JSON]:
    """Mends a result in place, and returns the content that it may not hold, to be sent after it."""
    result["tool_use_id"] = _legal_id(result["tool_use_id"])
    if (result.get("status"), result.get("is_error")) in (("running", False), ("completed", False), ("failed", True)):
        del result["is_error"]
    content = result.get("content")
    spilled: list[JSON] = []
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        blocks = [b for n, old in enumerate(content) for b in _mend_block(old, f"{path}.content.{n}", "tool_result")]
        kinds = {block["type"] for block in blocks}
        only = "text" if is_error(result) else next((kind for kind in SOLITARY if kind in kinds), None)
        result["content"] = [block for block in blocks if only in (None, block["type"])]
        spilled = [block for block in blocks if only not in (None, block["type"])]
    elif not isinstance(content, str | None):  # A tool's return value that nobody turned into text.
        result["content"] = encode(content).decode()
    if is_error(result) and not result.get("content"):
        result["content"] = "The call failed."
    return quote(f"More of the result of call {result['tool_use_id']}:", spilled) if spilled else []


def quote(heading: str, blocks: list[JSON]) -> list[JSON]:
    """A tool's output as user content, marked off so that it is not taken for the user's own words."""
    body = [text_block(encode(block).decode()) if check_form(block, "", "user") else block for block in blocks]
    return [text_block(f"[{heading}"), *body, text_block("End of tool output.]")]
