"""What may stand in `tools=`, with the remedy for what people put there by mistake."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..errors import DefinitionError
from ..wire.json import JSON, plain
from .tool import Tools, as_tool

ToolLike = Callable[..., Any] | Mapping[str, Any]


def collect(entries: Iterable[ToolLike]) -> tuple[Tools, list[JSON]]:
    """The tools that run here, by name, and the definitions of all, server tools too."""
    tools: Tools = {}
    definitions: list[JSON] = []
    entries = () if entries is None else entries
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        raise DefinitionError(f"tools must be a list, not a {type(entries).__name__}; put it in brackets.")
    for entry in entries:
        if isinstance(entry, Mapping):
            if entry.get("type") in (None, "custom", "function"):
                raise DefinitionError(
                    f"The definition of {entry.get('name', 'a tool')!r} has no function to run; "
                    "use Tool.from_definition(definition, handler). A plain dict is for the API's server tools."
                )
            definitions.append(plain(dict(entry)))
        elif isinstance(entry, list | tuple):
            raise DefinitionError("tools holds a list within the list; unpack it, as in tools=[*some, other].")
        elif type(entry).__module__.startswith("anthropic."):
            raise DefinitionError(
                "That is a tool of the SDK's runner. Pass the plain function, or use toolturn's @tool."
            )
        elif not callable(entry) and hasattr(entry, "as_tool"):
            raise DefinitionError("An agent needs a name to be a tool; pass agent.as_tool(name, description).")
        else:
            tool = as_tool(entry)
            if tool.name in tools:
                raise DefinitionError(f"Two tools are named {tool.name!r}; rename one with with_options(name=...).")
            tools[tool.name] = tool
            definitions.append(tool.definition)
    return tools, definitions


def refuse_any(problems: list[Any]) -> None:
    if problems:
        raise DefinitionError("The API would refuse these tools:\n" + "\n".join(f"- {p}" for p in problems[:10]))
