"""Tools added or withdrawn in mid-run. The model hears of it in a system message, so the cached prefix stands."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..tools.tool import Tool, as_tool
from ..wire.json import JSON
from .facts import Said, ToolsChanged

if TYPE_CHECKING:
    from .driver import Driver

BY_REFERENCE = ("bedrock", "mantle", "vertex")
"""The platforms where an added tool must be declared in `tools`. Deferred, it stays out of the prefix."""


def add(driver: "Driver", functions: Iterable[Any]) -> None:
    state, by_message = driver.state, driver.plan.prefix.traits.system_role
    for tool in [as_tool(function) for function in functions]:
        declared = next((each for each in state.tools if each.get("name") == tool.name), None)
        if declared and {**declared, "defer_loading": None} != {**tool.definition, "defer_loading": None}:
            raise UsageError(f"The run already has another tool named {tool.name!r}; give this one a new name.")
        driver.calls.tools = {**driver.calls.tools, tool.name: tool}
        if declared and not declared.get("defer_loading") and tool.name not in state.withdrawn:
            continue
        if not by_message:  # Such a model binds no thinking to its tools, so this costs one cache miss at most.
            driver.record(ToolsChanged(tool.name, True, declare=None if declared else tool.definition))
            driver.record(Said(f"The tool {tool.name} is now available."))
        elif declared or driver.plan.transport.platform in BY_REFERENCE:
            deferred = None if declared else tool.definition | {"defer_loading": True}
            driver.record(ToolsChanged(tool.name, True, _block("tool_addition", tool.name), deferred))
        else:
            inline = {"type": "tool_definition", "definition": tool.definition}
            driver.record(ToolsChanged(tool.name, True, {"type": "tool_addition", "tool": inline}))


def remove(driver: "Driver", tools: Iterable[Any]) -> None:
    for tool in tools:
        name = tool if isinstance(tool, str) else tool.name if isinstance(tool, Tool) else as_tool(tool).name
        if name in driver.state.withdrawn:
            continue
        if name not in driver.calls.tools:
            raise UsageError(f"The run has no tool named {name!r} to remove.")
        driver.calls.tools = {key: each for key, each in driver.calls.tools.items() if key != name}
        if driver.plan.prefix.traits.system_role:
            driver.record(ToolsChanged(name, False, _block("tool_removal", name)))
        else:
            driver.record(ToolsChanged(name, False))
            driver.record(Said(f"The tool {name} is no longer available. Do not call it."))


def _block(kind: str, name: str) -> JSON:
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}
