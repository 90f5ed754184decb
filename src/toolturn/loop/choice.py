"""`tool_choice`, held to here as well as asked for: most new models refuse forcing, and some servers ignore it."""

from collections.abc import Mapping
from typing import Any, Literal

from ..errors import DefinitionError
from ..tools.tool import Tool
from ..wire.json import JSON

ToolChoice = Literal["auto", "any", "none"] | Tool[..., Any] | Mapping[str, Any]

_SERIAL = "disable_parallel_tool_use"


def parse(choice: Any, tools: Mapping[str, Tool[..., Any]], definitions: list[JSON]) -> JSON | None:
    """The API's dict for what the user gave."""
    if choice is None:
        return None
    given = choice
    if isinstance(choice, str):
        choice = {"type": choice}
    elif callable(choice):
        choice = {"type": "tool", "name": choice.name if isinstance(choice, Tool) else getattr(choice, "__name__", "")}
    if not isinstance(choice, Mapping) or choice.get("type") not in ("auto", "any", "none", "tool"):
        raise DefinitionError(f'tool_choice must be "auto", "any", "none", a Tool or the API\'s dict, not {given!r}.')
    parsed = dict(choice)
    if parsed["type"] == "none":
        parsed.pop(_SERIAL, None)
    if parsed["type"] == "any" and not definitions:
        raise DefinitionError('tool_choice is "any", but the agent has no tools; add one.')
    if parsed["type"] == "tool":
        name = parsed.get("name")
        parsed["name"] = next((tool.name for tool in tools.values() if name == tool.source_name), name)
        if not any(definition.get("name") == parsed["name"] for definition in definitions):
            raise DefinitionError(f"tool_choice names {name!r}, which is not among the agent's tools; add it.")
    return parsed


def relaxed(choice: JSON) -> JSON:
    """The choice without its forcing."""
    if choice["type"] in ("auto", "none"):
        return choice
    return {"type": "auto"} | ({_SERIAL: choice[_SERIAL]} if _SERIAL in choice else {})


def in_words(choice: JSON) -> str:
    which = f"the {choice['name']} tool" if choice["type"] == "tool" else "one of the tools"
    return f"You must call {which} now, before you answer."


def bars(choice: JSON | None, forcing: bool, name: str, allowed_before: int) -> str | None:
    """Why a call to `name` may not run, if it may not."""
    if choice is None:
        return None
    if choice["type"] == "none":
        return "tools may not be used now. Answer without them."
    if forcing and choice["type"] == "tool" and name != choice["name"]:
        return f"only {choice['name']} may be called in this turn."
    if allowed_before and choice.get(_SERIAL):
        return "only one call may be made at a time. Make it again if you still need it."
    return None


def met(choice: JSON, names: list[str]) -> bool:
    return choice["name"] in names if choice["type"] == "tool" else bool(names)
