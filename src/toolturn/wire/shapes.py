"""The types of the fields in a reply that are read later. A wrong one makes its event a malformed one."""

from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from .json import JSON

_Count = Annotated[int, Meta(ge=0)] | None


class _Lifetimes(Struct):
    ephemeral_1h_input_tokens: _Count = None


class _ServerUse(Struct):
    web_search_requests: _Count = None


class _Usage(Struct):
    input_tokens: _Count = None
    output_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    cache_read_input_tokens: _Count = None
    cache_creation: _Lifetimes | None = None
    server_tool_use: _ServerUse | None = None
    iterations: "list[_Usage] | None" = None
    model: str | None = None
    service_tier: str | None = None
    speed: str | None = None


class _Resumption(Struct):
    token: str | None = None


class _Details(Struct):
    category: str | None = None
    resumption: _Resumption | None = None


class _Container(Struct):
    id: str | None = None


class _Whole(Struct):
    stop_reason: str
    stop_details: _Details | None = None
    container: _Container | None = None


class _Block(Struct):
    type: str
    tool_use_id: str = ""


class _Call(_Block, kw_only=True):
    id: str
    name: str
    toolset_name: str | None = None
    caller: _Block | None = None


def checked_usage(usage: Any) -> JSON:
    """Without its nulls."""
    convert(usage := usage or {}, _Usage)
    return {key: value for key, value in usage.items() if value is not None}


def check_block(block: JSON) -> None:
    convert(block, _Call if block["type"].endswith("tool_use") else _Block)


def check_whole(message: JSON) -> None:
    convert(message, _Whole)
