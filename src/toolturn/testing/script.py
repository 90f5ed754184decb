"""The words of a script. They are inert values: serving one never changes it, so it can be used again."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from ..wire.content import text_block
from ..wire.json import JSON, encode, plain

How = Literal["error", "drop", "eof", "stall", "malformed", "html"]

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class Call:
    name: str
    json_text: str
    id: str | None = None


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Error:
    status: int
    type: str
    message: str
    headers: Mapping[str, str] = field(default_factory=dict)
    code: str | None = None

    def body(self) -> JSON:
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": self.type, "message": self.message, **details}}


@dataclass(frozen=True)
class Reply:
    blocks: Sequence[JSON | Call | Pause]
    fields: JSON = field(default_factory=dict)
    fault: How | Error | None = None


@dataclass(frozen=True)
class Raw:
    chunks: Sequence[bytes | Pause]
    status: int
    content_type: str


Block: TypeAlias = str | JSON | Call | Pause
Step: TypeAlias = "Block | Sequence[Block] | Reply | Error | Raw | Callable[[JSON], Step | Awaitable[Step]]"


def call(name: str, /, **input: Any) -> Call:
    """A `tool_use` block. It gets a new id each time it is sent."""
    return Call(name, encode(input).decode() if input else "")  # The API streams no text for an empty input.


def raw_call(name: str, json_text: str, id: str | None = None) -> Call:
    """A `tool_use` block whose input is streamed exactly as given, be it invalid, cut or empty."""
    return Call(name, json_text, id)


def thinking(text: str = "") -> JSON:
    """A `thinking` block. It is signed when sent, and checked when it comes back."""
    return {"type": "thinking", "thinking": text}


def pause(seconds: float) -> Pause:
    """A delay among a turn's blocks. After a call it falls just inside the next block, as with a real model."""
    return Pause(seconds)


def reply(*blocks: Block, stop_reason: str | None = None, usage: JSON | None = None, **message_fields: Any) -> Reply:
    """A turn with its own stop reason, usage or other fields of the message (`container`, `stop_details`, `model`)."""
    given = {name: value for name, value in (("stop_reason", stop_reason), ("usage", usage)) if value is not None}
    return Reply([_block(block) for block in blocks], plain(given | message_fields))


def error(
    status: int,
    type: str | None = None,
    message: str | None = None,
    headers: Mapping[str, object] | None = None,
    code: str | None = None,
) -> Error:
    """An HTTP error in the API's form. `type` follows from `status`; `code` is `error.details.error_code`."""
    type = type or ERROR_TYPES.get(status) or ERROR_TYPES[500 if status >= 500 else 400]
    message = message or type.removesuffix("_error").replace("_", " ").capitalize()
    return Error(status, type, message, {name.lower(): str(value) for name, value in (headers or {}).items()}, code)


def broken(*blocks: Block, how: How = "error", type: str = "overloaded_error", usage: JSON | None = None) -> Reply:
    """A turn that fails once `blocks` have been sent. `type` is that of the error event, for `how="error"`."""
    if how not in get_args(How):
        raise ValueError(f"how={how!r} is not a fault; use one of {', '.join(get_args(How))}")
    status = next((status for status, name in ERROR_TYPES.items() if name == type), 500)
    whole = reply(*blocks, usage=usage)
    return Reply(whole.blocks, whole.fields, error(status, type) if how == "error" else how)


def raw(
    body: bytes | str | Iterable[bytes | str | Pause], status: int = 200, content_type: str = "text/event-stream"
) -> Raw:
    """A response of exactly these bytes. Given several chunks, each is one write, and pauses may stand between."""
    chunks = [body] if isinstance(body, bytes | str) else body
    return Raw([chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks], status, content_type)


def spelled_out(step: object) -> Reply | Error | Raw:
    """The step that a shorthand stands for."""
    if isinstance(step, Reply | Error | Raw):
        return step
    if isinstance(step, Pause):
        raise TypeError('a pause is not a turn; put it in one, as in [pause(1), "Hello."]')
    if isinstance(step, list | tuple):
        return reply(*step)
    block = _block(step)
    if isinstance(block, dict) and block["type"] == "message":
        return Reply(block.pop("content"), block)
    return Reply([block])


def _block(block: object) -> JSON | Call | Pause:
    if isinstance(block, Call | Pause):
        return block
    if isinstance(block, str):
        return text_block(block)
    if (isinstance(block, dict) and "type" in block) or hasattr(block, "model_dump"):
        copy: JSON = plain(block)
        return copy
    raise TypeError(
        f"{block!r:.200} cannot be part of a turn; use text, call(), raw_call(), thinking(), pause() "
        'or an API block: a dict with a "type"'
    )
