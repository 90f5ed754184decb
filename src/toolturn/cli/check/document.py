"""What a file holds: tools, messages or a request, in whichever library's form."""

from typing import Any

from ... import jsonfile
from ...errors import DefinitionError, ToolturnError, UsageError
from ...tools.tool import as_tool
from ...wire.json import JSON, nests_deeper, plain
from ..target import load
from .review import Entry, read_entry

MAX_DEPTH = 200


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def entries_of(body: JSON) -> list[Entry]:
    return [read_entry(index, item) for index, item in enumerate(listed(body.get("tools")))]


def read_json(file: str) -> Any:
    if nests_deeper(document := jsonfile.document(file), MAX_DEPTH):
        raise UsageError(f"{file}: it nests deeper than {MAX_DEPTH} levels; check that it is the right file.")
    return document


def load_tools(target: str) -> tuple[JSON, Any]:
    try:
        agent, tools, _ = load(target)
        return {"tools": [as_tool(tool) if callable(tool) else _as_json(tool) for tool in tools]}, agent
    except (UsageError, DefinitionError) as error:
        if isinstance(error, DefinitionError) or isinstance(error.__context__, DefinitionError):
            raise ToolturnError(str(error)) from None  # A finding, with the exit code of one.
        raise


def _as_json(tool: Any) -> Any:
    try:
        return plain(tool)
    except TypeError as error:
        raise DefinitionError(f"One of the tools is neither a function nor a definition: {error}.") from None


def body_of(document: Any, file: str) -> JSON:
    """The file as a request, or as the part of one that it is."""
    match document:
        case {"messages": _} | {"tools": list()}:
            return document  # type: ignore[no-any-return]
        case {"result": {"tools": list(tools)}}:
            return {"tools": tools}
        case {"functions": list(items)}:
            return _functions(items)
        case [*items] if any(isinstance(item, dict) and "role" in item for item in items):
            return {"messages": items}
        case [*items] if any(isinstance(item, dict) and item.keys() & {"name", "type", "function"} for item in items):
            openai = any(isinstance(item, dict) and "parameters" in item for item in items)
            return _functions(items) if openai else {"tools": items}
        case dict() if document.keys() & {"input_schema", "inputSchema", "parameters", "function"}:
            return {"tools": [document]}
    raise UsageError(f'{file} holds no tools and no messages. Give a list of either, or a request with "messages".')


def _functions(items: list[Any]) -> JSON:
    """In OpenAI's older form, a function that takes nothing may have no `parameters`, and so no sign of its form."""
    signs = {"type", "function", "input_schema", "inputSchema", "parameters"}
    return {"tools": [f | {"parameters": {}} if isinstance(f, dict) and not signs & f.keys() else f for f in items]}
