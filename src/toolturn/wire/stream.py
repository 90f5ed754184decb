"""Bytes of a response in, one reply out, however the bytes are chunked.

A reply is whole only once `message_stop` has come. A call's input is parsed once, strictly: input that is cut off or
malformed is never guessed at. Unknown events are skipped; unknown blocks and fields are kept as they came.
"""

import json
import re
from typing import Any, Protocol

import msgspec

from ..errors import APIError
from .content import text_block
from .failures import broken, from_event
from .json import JSON, clean, decode, nests_deeper
from .shapes import check_block, check_whole, checked_usage

MAX_BYTES = 512 << 20
MAX_DEPTH = 200

_DATA = re.compile(rb"\ndata:([^\n]*)")
# Bedrock's client labels an event that it cannot parse `completion`.
_KNOWN_EVENT = re.compile(rb"\nevent: ?(message_|content_block_|error|completion)")
_decode_all = msgspec.json.Decoder().decode_lines
_TEXT_OF = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class Listener(Protocol):
    def opened(self, index: int, block: JSON) -> None:
        """A block has begun, so the ones before it are complete."""

    def grew(self, index: int, block: JSON, parts: list[str], start: int) -> None:
        """`parts[start:]` are new pieces of the block's text, thinking or input."""


class Reply:
    """`message` is the reply so far; it may be acted on once `whole` is set."""

    def __init__(self, listener: Listener) -> None:
        self.message: JSON = {}
        self.content: list[JSON] = []
        self.whole = False
        self.invalid: dict[int, str] = {}
        """Why the input of the call at each of these indexes could not be read. Its block holds `{}`."""
        self._listener = listener
        self._buffer = bytearray(b"\n")
        self._size = 0
        self._after_cr = False
        self._open: dict[int, list[str]] = {}
        self._incomplete: list[int] = []

    def feed(self, chunk: bytes) -> None:
        if self._size < 3:  # A byte-order mark may open an event stream, and nothing else there is beyond ASCII.
            chunk = chunk.lstrip(b"\xef\xbb\xbf")
        self._size += len(chunk)
        if self._size > MAX_BYTES:
            raise APIError(f"The reply is longer than {MAX_BYTES >> 20} MB. Check base_url.", type="invalid_response")
        if self._after_cr or b"\r" in chunk:
            skip = self._after_cr and chunk.startswith(b"\n")
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        buffer = self._buffer
        searched = len(buffer) - 1
        buffer += chunk
        end = buffer.rfind(b"\n\n", searched)
        if end >= 0 and buffer[1] != ord("{"):
            events = bytes(buffer[:end])
            del buffer[: end + 1]
            self._read(events)

    def close(self) -> None:
        """The body has ended."""
        if self.whole:
            return
        rest = bytes(self._buffer)
        if not self.message and rest.lstrip().startswith(b"{"):  # Not streamed: a batch, or a server that cannot.
            self._read(b"\ndata:" + rest.replace(b"\n", b" "))
        elif b"\ndata:" in rest:
            self._read(rest)
        if not self.whole:
            raise broken("The reply ended early" if self.message else "The response is not a Messages API reply")

    def _read(self, events: bytes) -> None:
        try:
            try:
                parsed = _decode_all(b"\n".join(_DATA.findall(events)))
            except ValueError:
                for event in events.split(b"\n\n"):
                    self._apply(_salvage(b"\n" + event))
            else:
                self._apply(parsed)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise broken(f"The reply holds a malformed event ({error!r:.200})", "invalid_response") from error

    def _apply(self, events: list[Any]) -> None:
        growing, start = -1, 0
        parts: list[str] = []
        for event in events:
            if self.whole:
                break
            kind = event["type"]
            if kind == "content_block_delta" and (field := _TEXT_OF.get(event["delta"]["type"])):
                if event["index"] != growing:
                    self._grew(growing, parts, start)
                    growing = event["index"]
                    parts = self._open[growing]
                    start = len(parts)
                parts.append(event["delta"][field] + "")  # Fails unless it is text.
            else:
                self._grew(growing, parts, start)
                growing = -1
                if handle := _HANDLERS.get(kind):
                    handle(self, event)
        self._grew(growing, parts, start)

    def _grew(self, index: int, parts: list[str], start: int) -> None:
        if index >= 0:
            self._listener.grew(index, self.content[index], parts, start)

    def _message_start(self, event: JSON) -> None:
        if self.message:
            raise ValueError("a second message_start")
        message = event["message"]
        blocks = message.get("content") or ()
        self.message = {**message, "content": self.content, "usage": checked_usage(message.get("usage"))}
        for index, block in enumerate(blocks):  # Calls made from code execution come ready-made.
            self._block_start({"index": index, "content_block": block})
            self._close_block(index)

    def _block_start(self, event: JSON) -> None:
        index, block = event["index"], event["content_block"]
        if index != len(self.message["content"]):
            raise ValueError("a block out of order")
        check_block(block)
        kind = block["type"]
        parts = [block[kind] + ""] if kind in ("text", "thinking") and block.setdefault(kind, "") else []
        self.content.append(block)
        self._open[index] = parts
        self._listener.opened(index, block)
        if parts:
            self._grew(index, parts, 0)

    def _block_delta(self, event: JSON) -> None:
        block, delta = self.content[event["index"]], event["delta"]
        if delta["type"] == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])
        elif delta["type"] in ("signature_delta", "compaction_delta"):
            block.update(delta, type=block["type"])

    def _block_stop(self, event: JSON) -> None:
        self._close_block(event["index"])
        if event.get("incomplete"):
            self._incomplete.append(event["index"])

    def _close_block(self, index: int) -> None:
        block, text = self.content[index], "".join(self._open.pop(index))
        kind = block["type"]
        if kind in ("text", "thinking"):
            block[kind] = clean(text) if text else ""
        elif kind.endswith("tool_use") or "input" in block:
            block["input"], problem = _input(text, block.get("input", {}))
            if problem:
                self.invalid[index] = problem

    def complete(self, index: int) -> bool:
        return index not in self._open and index not in self._incomplete and index not in self.invalid

    def _message_delta(self, event: JSON) -> None:
        message = self.message
        message["usage"].update(checked_usage(event.get("usage")))  # Cumulative, so it replaces.
        for fields in (event, event["delta"]):
            for key, value in fields.items():
                if value is not None and key not in ("type", "delta", "usage", "content"):
                    message[key] = value

    def _message_stop(self, event: JSON) -> None:
        check_whole(self.message)
        for index in list(self._open):
            self._close_block(index)
        token = ((self.message.get("stop_details") or {}).get("resumption") or {}).get("token")
        for index in self._incomplete:
            if token or self.content[index]["type"] != "text":  # With no token, no later reply repeats the text.
                self.content[index] = text_block("")  # Never echoed; the indexes stay as they are.
        self.whole = True

    def _whole_message(self, event: JSON) -> None:
        self._message_start({"message": event})
        self._message_stop(event)

    def _error(self, event: JSON) -> None:
        raise from_event(event)


_HANDLERS = {
    "message_start": Reply._message_start,
    "content_block_start": Reply._block_start,
    "content_block_delta": Reply._block_delta,
    "content_block_stop": Reply._block_stop,
    "message_delta": Reply._message_delta,
    "message_stop": Reply._message_stop,
    "message": Reply._whole_message,
    "error": Reply._error,
}


def _salvage(event: bytes) -> list[Any]:
    """One event of a chunk that failed as a whole: it may be a stranger's, or hold half of a surrogate pair."""
    data = b"\n".join(_DATA.findall(event))
    if not data.strip() or data.strip() == b"[DONE]" or (b"\nevent:" in event and not _KNOWN_EVENT.search(event)):
        return []
    return [json.loads(data)]


def _input(text: str, opening: Any) -> tuple[JSON, str | None]:
    try:
        value = decode(clean(text)) if text and not text.isspace() else opening
        if not isinstance(value, dict):
            return {}, "it is not a JSON object"
        if (not text or text.count("{") + text.count("[") > MAX_DEPTH) and nests_deeper(value, MAX_DEPTH):
            raise RecursionError
    except ValueError as error:
        return {}, str(error)
    except RecursionError:
        return {}, f"it is nested more than {MAX_DEPTH} levels deep"
    return value, None
